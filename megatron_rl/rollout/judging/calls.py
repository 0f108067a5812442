"""Use judges as the rewards of a run.

A judge only waits for its server, and runs none of the user's code. So it needs no worker
processes: its requests are coroutines on the event loop that plays the episodes.
"""

import contextlib
from collections.abc import Sequence
from urllib.parse import urlsplit

import numpy as np

from megatron_rl.config import RolloutConfig
from megatron_rl.config.model_rewards import JudgeOptions
from megatron_rl.rollout.answer_checks import warn_of_empty_answers
from megatron_rl.rollout.judging.judge import Judge
from megatron_rl.rollout.judging.rubric import STANDARD_PLACEHOLDERS
from megatron_rl.rollout.judging.server import JudgeServer, api_key
from megatron_rl.rollout.reward_function import Response
from megatron_rl.rollout.reward_host import TRANSCRIPTS, Score
from megatron_rl.runtime.errors import CallFailed, UserError, warn_once
from megatron_rl.runtime.event_loop import EventLoop, run_concurrently
from megatron_rl.runtime.hooks import FailureTracker
from megatron_rl.sources.prompt_rows import PromptRows


def judge_servers(judges: Sequence[JudgeOptions]) -> dict[str, JudgeServer]:
    """Return a server for each URL of a run's judges. Each takes its judges' lowest `concurrency`.

    Raises:
        UserError: A key is missing, or would go to a server that the config did not name it for.
    """
    with_keys = [options for options in judges if api_key(options)]
    for options in with_keys:
        servers = {
            urlsplit(other.url)[:2]
            for other in with_keys
            if other.api_key_env == options.api_key_env
        }
        if len(servers) > 1 and not options.names_key:
            raise UserError(
                f"{options.api_key_env} is set, and the judges are on {len(servers)} servers, so "
                f"it may not be meant for {options.url}. Give each judge the option `api_key_env`: "
                "the variable that holds its server's key, or null for no key"
            )
    return {
        url: JudgeServer(min(options.concurrency for options in judges if options.url == url))
        for url in {options.url for options in judges}
    }


class JudgeFunction:
    """One task's judge, which takes the place of a `RewardFunction`.

    Args:
        name: The reward's name in metrics and messages.
        judge: The rubric and the server.
        weight: The factor of the judge's scores in this task.
        task: The task's name, for messages.
    """

    per_group = True
    takes_environments = False

    def __init__(self, name: str, judge: Judge, weight: float, task: str) -> None:
        self.name = name
        self.judge = judge
        self.weight = weight
        self.failures = FailureTracker(f"the reward `{name}`", "response", task)

    def check(self, rows: PromptRows, origin: str, share: float, rollout: RolloutConfig) -> None:
        """Raise a `UserError` if the rubric does not fit a data set, or the server does not work.

        The arguments are those of `RewardFunction.check`.
        """
        judge = self.judge
        judge.rubric.check(rows.columns, origin)
        for placeholder in STANDARD_PLACEHOLDERS:
            if placeholder in judge.rubric.names and placeholder in rows.columns:
                warn_once(
                    f"in the rubric {judge.options.prompt}, {{{placeholder}}} comes from the "
                    "episode. To show the judge the data's column of that name, rename the column",
                    origin,
                )
        for column in judge.gold_columns:
            if column in rows.gold:
                consequence = f"so the reward `{self.name}` does not grade them"
                warn_of_empty_answers(rows.gold[column], column, consequence)
        with contextlib.closing(EventLoop()) as loop:
            checked = loop.start(judge.server.check, judge.options)
            loop.wait(checked)
            checked.result()


class JudgeCalls:
    """A judge's requests for one training step or held-out set, in the place of `StepCalls`.

    Args:
        function: The judge.
        held_out: Whether the responses are from an evaluation.
    """

    def __init__(self, function: JudgeFunction, held_out: bool) -> None:
        self.function = function
        self._held_out = held_out
        self._groups: dict[int, list[tuple[Score, str | None]]] = {}
        """Each response has its score, and the reason if it has none."""

    async def score_group(self, position: int, responses: Sequence[Response], seed: int) -> None:
        """Judge all of a group's responses concurrently. `finish` returns the scores."""
        self._groups[position] = await run_concurrently(map(self._score, responses))

    def finish(self) -> dict[int, list[Score]]:
        """Warn of the responses that got no score, and return each group's scores by position.

        Raises:
            RunError: If the judge fails on every response. See `FailureTracker.record`.
        """
        scores = {
            position: [score for score, _ in group] for position, group in self._groups.items()
        }
        errors = [error for group in self._groups.values() for _, error in group if error]
        # A response for which the judge was not asked says nothing about whether the judge works.
        asked = [
            sum(score.failed or bool(score.extra) for score in group) for group in scores.values()
        ]
        if any(asked):
            prompts = sum(map(bool, asked))
            self.function.failures.record(errors, sum(asked), prompts, self._held_out)
        return scores

    async def _score(self, response: Response) -> tuple[Score, str | None]:
        name = self.function.name
        messages, is_parsed = response.conversation
        episode = response.arguments | {"completions": response.as_sampled, TRANSCRIPTS: messages}
        starts_in_reasoning = response.boundaries.starts_in_reasoning
        try:
            verdict = await self.function.judge.grade(episode, starts_in_reasoning, is_parsed)
        except CallFailed as failure:
            return Score(failed=True), str(failure)
        score = Score(parts={name: np.nan if verdict.reward is None else verdict.reward})
        if verdict.reply is not None:
            score.extra[f"{name}_reply"] = verdict.reply
        if verdict.problem is not None:
            # Leaving only this term out of the sum would act as the judge's lowest score.
            score.failed = True
            score.extra["verdict_unreadable"] = True
        return score, verdict.problem
