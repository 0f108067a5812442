"""An example agent that is a plain tool-calling loop on the `anthropic` SDK. Train it with:

megatron-rl train configs/agent.yaml rollout.agent=examples/agent/with_anthropic.py:solve
"""

from anthropic import Anthropic
from arithmetic import calculate

SCHEMA = {"type": "object", "properties": {"expression": {"type": "string"}}}
DESCRIPTION = "Add, subtract or multiply two whole numbers."
TOOLS = [{"name": "calculate", "description": DESCRIPTION, "input_schema": SCHEMA}]


def solve(base_url: str, model: str, prompt: str) -> None:
    """Let the model answer one question in up to three turns, with a calculator as its tool.

    The agent returns no reward, so the config's reward functions grade the episode.

    Args:
        base_url: The endpoint that the trainer serves for this episode.
        model: The model name to put in requests.
        prompt: The question, from the column `prompt` of a row of the data.
    """
    messages = [{"role": "user", "content": prompt}]
    with Anthropic(base_url=base_url, api_key="unused") as client:
        for _ in range(3):
            reply = client.messages.create(
                model=model, messages=messages, tools=TOOLS, max_tokens=1024
            )
            results = []
            for call in (block for block in reply.content if block.type == "tool_use"):
                result = calculate(call.input.get("expression"))
                results.append({"type": "tool_result", "tool_use_id": call.id, "content": result})
            if not results:
                return
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
