# This recipe teaches SmolLM2-135M three tasks at once, one of them with a tool. It takes a few
# minutes on a laptop's CPU.
output_dir: runs/mix
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
rewards: [exact_match]
tasks:
  destinations:
    weight: 2
    data: {path: "builtin:destinations", eval_path: "builtin:destinations"}
  reviews:
    weight: 2
    data:
      path: examples/mix/reviews.jsonl
      eval_path: examples/mix/held_out_reviews.jsonl
      system_prompt: Answer with one word.
    rewards: [examples/mix/reviews.py:names_the_label]
  calculator:
    weight: 1
    data:
      path: examples/agent/questions.jsonl
      eval_path: examples/agent/held_out.jsonl
    rollout:
      tools: [examples/agent/arithmetic.py:calculate]
      max_turns: 2
      max_new_tokens: 40
data:
  chat_template_kwargs:
    # SmolLM2's own template ignores tools. If a task has some, this one lists them, and shows an
    # example call.
    chat_template: |-
      {% if tools %}
      <|im_start|>system
      Call a tool, then answer with its result. Tools:
      {% for tool in tools %}
      {{ tool.function.name }}: {{ tool.function.description }}
      {% endfor %}<|im_end|>
      {% endif %}
      {% set call = {"function": {"name": "calculate", "arguments": {"expression": "23 * 41"}}} %}
      {% set example = [
        {"role": "user", "content": "What is 23 times 41?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "943"},
        {"role": "assistant", "content": "943"},
      ] %}
      {% for message in (example if tools else []) + messages %}
      <|im_start|>{{ message.role }}
      {{ message.content }}
      {%- for call in message.tool_calls or [] %}
      <tool_call>{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}</tool_call>
      {%- endfor %}<|im_end|>
      {% endfor %}
      {% if add_generation_prompt %}
      <|im_start|>assistant
      {% endif %}
rollout:
  groups_per_step: 8
  group_size: 8
  max_new_tokens: 8
  temperature: 0.8
optimizer:
  lr: 1.0e-5
train:
  steps: 16
checkpoint:
  every: 0
