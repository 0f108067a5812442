"""An agent on the OpenAI Agents SDK.

megatron-rl train configs/agent.yaml rollout.agent=examples/agent/with_agents_sdk.py:solve
"""

import agents
from arithmetic import calculate
from openai import AsyncOpenAI

TOOLS = [agents.function_tool(calculate)]


async def solve(base_url: str, model: str, prompt: str) -> float | None:
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        policy = agents.OpenAIChatCompletionsModel(model, client)
        agent = agents.Agent("solver", model=policy, tools=TOOLS)
        try:
            await agents.Runner.run(agent, prompt, max_turns=3)
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            return 0.0  # the model's own mistakes are scored, so that it learns from them
