# This recipe trains an agent, written with the openai SDK, to use a calculator tool. It takes a few
# minutes on a laptop's CPU.
output_dir: runs/agent
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/agent/questions.jsonl
  eval_path: examples/agent/held_out.jsonl
  chat_template_kwargs:
    # SmolLM2's own template ignores tools. This one lists them, and shows an example call.
    chat_template: |-
      <|im_start|>system
      Call a tool, then answer with its result. Tools:
      {% for tool in tools or [] %}
      {{ tool.function.name }}: {{ tool.function.description }}
      {% endfor %}<|im_end|>
      {% set call = {"function": {"name": "calculate", "arguments": {"expression": "23 * 41"}}} %}
      {% set example = [
        {"role": "user", "content": "What is 23 times 41?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "943"},
        {"role": "assistant", "content": "943"},
      ] %}
      {% for message in example + messages %}
      <|im_start|>{{ message.role }}
      {{ message.content }}
      {%- for call in message.tool_calls or [] %}
      <tool_call>{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}</tool_call>
      {%- endfor %}<|im_end|>
      {% endfor %}
      {% if add_generation_prompt %}
      <|im_start|>assistant
      {% endif %}
rewards: [exact_match]
rollout:
  agent: examples/agent/with_openai.py:solve
  groups_per_step: 4
  group_size: 8
  max_new_tokens: 40
  temperature: 0.8
optimizer:
  lr: 1.0e-5
train:
  steps: 8
checkpoint:
  every: 0
