"""An agent that uses one of four real clients, and records its calls in the form of chats.

Each client is given only the episode's URL. Worker processes import this module, so it must not
import torch.
"""

import asyncio
import json
import uuid
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}}
FUNCTION = {"name": "double", "description": "Doubles a number.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM = {"role": "system", "content": "Be brief."}


async def use_a_client(base_url, prompt, folder):
    """Play an episode with the client that `prompt` names, and save its calls in `folder`.

    Each call is saved as the `messages` and `tools` that the client meant the model to see, the
    `opening` that it forced, and the `reply` that it got.
    """
    calls = await CLIENTS[prompt](base_url, prompt)
    reward = calls[0]["reply"]["tool_calls"][0]["function"]["arguments"]["number"] / 100
    record = {"prompt": prompt, "calls": calls, "reward": reward}
    Path(folder, f"{uuid.uuid4()}.json").write_text(json.dumps(record))
    return reward


def reply(reasoning=None, content="", name=None, arguments=None):
    """Return an assistant message, which has a call if `name` is given."""
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    if name:
        message["tool_calls"] = [{"function": {"name": name, "arguments": arguments}}]
    return message


def call_and_answer(prompt, calling, answer, tools=TOOLS, opening=""):
    """Return the records of two calls: one that used `double`, and one that answered."""
    history = [SYSTEM, {"role": "user", "content": prompt}]
    number = calling["tool_calls"][0]["function"]["arguments"]["number"]
    following = [*history, calling, {"role": "tool", "content": str(2 * number)}]
    return [
        {"messages": history, "tools": tools, "opening": opening, "reply": calling},
        {"messages": following, "tools": tools, "opening": "", "reply": answer},
    ]


def replies_in(items):
    """Return the two replies that four output items of the Responses API stand for."""
    first_thought, call, second_thought, answer = items
    return (
        reply(first_thought.content[0].text, "", call.name, json.loads(call.arguments)),
        reply(second_thought.content[0].text, answer.content[0].text),
    )


async def with_openai(base_url, prompt):
    """Use the Responses API: first plainly, and then streamed and with `previous_response_id`."""
    from openai import AsyncOpenAI

    tools = [{"type": "function", **FUNCTION}]
    fixed = {"model": "policy", "instructions": SYSTEM["content"], "tools": tools}
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        first = await client.responses.create(input=prompt, **fixed)
        call = first.output[-1]
        output = str(2 * json.loads(call.arguments)["number"])
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        following = {"input": [result], "previous_response_id": first.id}
        async with client.responses.stream(**following, **fixed) as stream:
            second = await stream.get_final_response()
    return call_and_answer(prompt, *replies_in([*first.output, *second.output]))


async def with_anthropic(base_url, prompt):
    """Use the Messages API: first with a forced call, and then streamed and with thinking."""
    from anthropic import AsyncAnthropic

    tools = [{"name": "double", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    fixed = {"model": "policy", "system": SYSTEM["content"], "tools": tools, "max_tokens": 1000}
    messages = [{"role": "user", "content": prompt}]
    async with AsyncAnthropic(base_url=base_url, api_key="unused") as client:
        choice = {"type": "tool", "name": "double"}
        first = await client.messages.create(messages=messages, tool_choice=choice, **fixed)
        (call,) = first.content
        output = str(2 * call.input["number"])
        result = {"type": "tool_result", "tool_use_id": call.id, "content": output}
        messages.append({"role": "assistant", "content": first.content})
        messages.append({"role": "user", "content": [result]})
        adaptive = {"type": "adaptive"}
        async with client.messages.stream(messages=messages, thinking=adaptive, **fixed) as stream:
            thought, text = (await stream.get_final_message()).content
    calling = reply(name=call.name, arguments=call.input)
    opening = '<tool_call>\n{"name": "double", "arguments":'
    return call_and_answer(prompt, calling, reply(thought.thinking, text.text), opening=opening)


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


async def with_agents_sdk(base_url, prompt):
    """Run the OpenAI Agents SDK with its default API, model name and model settings."""
    import agents

    tool = agents.function_tool(double)
    agent = agents.Agent("solver", instructions=SYSTEM["content"], tools=[tool])
    provider = agents.OpenAIProvider(base_url=base_url, api_key="unused")
    config = agents.RunConfig(model_provider=provider)
    result = await agents.Runner.run(agent, prompt, run_config=config)
    items = [item for response in result.raw_responses for item in response.output]
    function = FUNCTION | {"description": tool.description, "parameters": tool.params_json_schema}
    tools = [{"type": "function", "function": function}]
    return call_and_answer(prompt, *replies_in(items), tools=tools)


async def with_smolagents(base_url, prompt):
    """Run smolagents' `ToolCallingAgent`, which sets `tool_choice` to `required` in each call."""
    import smolagents
    from smolagents import models

    model = smolagents.OpenAIModel("policy", api_base=base_url, api_key="unused")
    agent = smolagents.ToolCallingAgent([smolagents.tool(double)], model)
    await asyncio.to_thread(agent.run, prompt)
    tools = [models.get_tool_json_schema(tool) for tool in agent.tools_and_managed_agents]
    calls = []
    for step in agent.memory.steps[1:]:
        messages = models.get_clean_message_list(
            step.model_input_messages, models.tool_role_conversions, flatten_messages_as_text=True
        )
        (call,) = step.tool_calls
        calling = reply(name=call.name, arguments=call.arguments)
        calls.append(
            {"messages": messages, "tools": tools, "opening": "<tool_call>", "reply": calling}
        )
    return calls


CLIENTS = {
    "openai": with_openai,
    "anthropic": with_anthropic,
    "agents_sdk": with_agents_sdk,
    "smolagents": with_smolagents,
}
