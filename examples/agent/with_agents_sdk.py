"""An example agent that is written with the OpenAI Agents SDK. Train it with:

megatron-rl train configs/agent.yaml rollout.agent=examples/agent/with_agents_sdk.py:solve
"""

import agents
from arithmetic import calculate

AGENT = agents.Agent("solver", tools=[agents.function_tool(calculate)])


async def solve(base_url: str, model: str, prompt: str) -> float | None:
    """Let the model answer one question in up to three turns, with a calculator as its tool.

    Args:
        base_url: The OpenAI-compatible endpoint that the trainer serves for this episode.
        model: The model name to put in requests.
        prompt: The question, from the column `prompt` of a row of the data.

    Returns:
        A reward of 0 if the model runs out of turns or makes an invalid call. Otherwise None,
        which leaves the grading to the config's reward functions.
    """
    provider = agents.OpenAIProvider(base_url=base_url, api_key="unused")
    config = agents.RunConfig(model=model, model_provider=provider)
    try:
        await agents.Runner.run(AGENT, prompt, max_turns=3, run_config=config)
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
        return 0.0  # the model's own mistakes are scored, so that it learns from them
