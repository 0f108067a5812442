"""The built-in rewards, as Python functions with the signature of TRL's reward functions.

Pass them to `megatron_rl.train`, where they work as they do in a config, or call them to try a
reward on responses of your own.

Example:
    from megatron_rl import rewards

    rewards.math(completions=["The answer is 1/2."], answer=["0.5"])  # This returns [1.0].
    helpful = rewards.judge(url="http://localhost:8000/v1", model="grader", prompt="rubric.txt")
    megatron_rl.train(config, rewards=[rewards.math, {helpful: {"weight": 0.5}}])
"""

import functools
import os
from typing import Any

from megatron_rl.config.model_rewards import BuiltInReward, JudgeOptions, RewardModelOptions
from megatron_rl.data.messages import as_messages
from megatron_rl.rollout.builtin_rewards import exact_match, math, regex
from megatron_rl.rollout.judging.judge import Judge
from megatron_rl.rollout.judging.server import JudgeServer
from megatron_rl.rollout.reward_host import TRANSCRIPTS
from megatron_rl.rollout.reward_model import RewardModel
from megatron_rl.runtime.errors import warn_once
from megatron_rl.runtime.event_loop import run_concurrently

__all__ = ["exact_match", "judge", "math", "regex", "reward_model"]


def judge(url: str, model: str, prompt: str | os.PathLike[str], **options: Any) -> "_JudgeReward":
    """Return an `async` reward function that has a model grade each response by a rubric.

    The function returns a reward from 0 to 1 for each response, or None if the verdict cannot be
    read. It raises a `RunError` if the server gives no reply.

    Args:
        url: The base URL of an OpenAI-compatible server.
        model: The name under which the server knows the judge's model.
        prompt: The path of the rubric, a text file with placeholders such as `{response}`.
        options: Any of `scale`, `api_key_env`, `request`, `concurrency`, `retries` and `timeout`,
            which `docs/judges.md` describes.

    Example:
        polite = judge("http://localhost:8000/v1", "grader", "rubric.txt", scale=(1, 5))
        asyncio.run(polite(prompts=["Hello"], completions=["Go away."]))
    """
    return _JudgeReward(JudgeOptions, {"url": url, "model": model, "prompt": prompt} | options)


def reward_model(path: str | os.PathLike[str], **options: Any) -> "_ClassifierReward":
    """Return a reward function that gives each response the logit of a sequence classifier.

    The model is loaded when the function is first called.

    Args:
        path: The classifier's folder, or its name on the Hugging Face Hub.
        options: Any of `device`, `dtype`, `label`, `max_length` and `add_special_tokens`, which
            `docs/judges.md` describes.

    Example:
        score = reward_model("Skywork/Skywork-Reward-V2-Qwen3-0.6B")
        question = [{"role": "user", "content": "What is 2 + 2?"}]
        score(prompts=[question], completions=[[{"role": "assistant", "content": "4"}]])
    """
    return _ClassifierReward(RewardModelOptions, {"path": path} | options)


class _JudgeReward(BuiltInReward):
    @functools.cached_property
    def _judge(self) -> Judge:
        options = JudgeOptions(**self.options)
        return Judge(options, JudgeServer(options.concurrency))

    async def __call__(
        self, prompts: list[Any], completions: list[Any], **arguments: Any
    ) -> list[float | None]:
        columns = {name: cells for name, cells in arguments.items() if isinstance(cells, list)}
        self._judge.rubric.check(columns, "the arguments of this call")
        columns |= {"prompts": prompts, "completions": completions}
        columns.setdefault(TRANSCRIPTS, list(map(_transcript, prompts, completions)))
        rows = zip(*columns.values(), strict=True)
        episodes = [dict(zip(columns, row, strict=True)) for row in rows]
        verdicts = await run_concurrently(map(self._judge.grade, episodes))
        for problem in filter(None, (verdict.problem for verdict in verdicts)):
            warn_once("a judge's reply cannot be read, so its reward is None", problem)
        return [verdict.reward for verdict in verdicts]


class _ClassifierReward(BuiltInReward):
    @functools.cached_property
    def _model(self) -> RewardModel:
        return RewardModel(**self.options)

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        return self._model(prompts, completions)


def _transcript(prompt: Any, completion: Any) -> list[dict[str, Any]]:
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    return as_messages(prompt) + completion
