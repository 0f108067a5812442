"""An example agent that is a plain tool-calling loop on the `openai` SDK. Train it with:

megatron-rl train configs/agent.yaml
"""

import json

from arithmetic import calculate
from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}}
DESCRIPTION = "Add, subtract or multiply two whole numbers."
FUNCTION = {"name": "calculate", "description": DESCRIPTION, "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def solve(base_url: str, model: str, prompt: str) -> None:
    """Let the model answer one question in up to three turns, with a calculator as its tool.

    The agent returns no reward, so the config's reward functions grade the episode.

    Args:
        base_url: The OpenAI-compatible endpoint that the trainer serves for this episode.
        model: The model name to put in requests.
        prompt: The question, from the column `prompt` of a row of the data.
    """
    messages = [{"role": "user", "content": prompt}]
    with OpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(3):
            completion = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return
            messages.append(reply)
            for call in reply.tool_calls:
                result = calculate(json.loads(call.function.arguments).get("expression"))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
