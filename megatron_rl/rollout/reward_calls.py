"""Score one step with one reward function, and retry the calls that fail.

A call that raises may have met one bad response, so it is retried with fewer responses until that
one is isolated. A call that is merely slow is never split below a group, since a function may
compare the responses within a group.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from megatron_rl.rollout.reward_function import Response, RewardFunction
from megatron_rl.rollout.reward_host import Score
from megatron_rl.runtime.errors import CallFailed, CallTimedOut
from megatron_rl.runtime.worker import Worker

log = logging.getLogger(__name__)

# After this many different groups or responses have timed out with no success in between, the
# function counts as stuck, and is not called again in this step.
TIMEOUTS_TO_GIVE_UP = 3
# A call with several groups may take `hook_timeout` plus this many times its expected duration.
SLOWDOWN_ALLOWED = 2


@dataclass
class _Slot:
    """One response, and what the function has made of it so far."""

    response: Response
    score: Score | None = None
    error: str | None = None
    was_retried: bool = False


class StepCalls:
    """The calls of one reward function for one training step, or for one held-out set.

    Args:
        function: The reward function.
        state: What the function gets as `trainer_state`.
        held_out: Whether the responses are from an evaluation.
    """

    def __init__(self, function: RewardFunction, state: SimpleNamespace, held_out: bool) -> None:
        self.function = function
        self._state = state
        self._held_out = held_out
        self._split = "eval" if held_out else "train"
        self._groups: dict[int, list[_Slot]] = {}
        self._successes = 0
        self._known_good_call: tuple[list[Any], Any, int, float] | None = None
        self._timeouts_in_a_row: list[CallTimedOut] = []
        self._logged_remedies: set[str] = set()
        self._logged_error = ""

    async def score_group(self, position: int, responses: Sequence[Response], seed: int) -> None:
        """Score one group by itself. `finish` returns the scores.

        Args:
            position: Identifies the group within the step.
            responses: The group's responses.
            seed: The seed for the global random generators during the call.
        """
        group = [_Slot(response) for response in responses]
        self._groups[position] = group
        await self._score_single_group(group, seed, may_repeat=True)

    async def score_step(self, groups: dict[int, list[Response]], seed: int) -> None:
        """Score all of a step's groups in one call, if possible. `finish` returns the scores.

        Args:
            groups: The responses of each group, by the group's position.
            seed: The seed for the global random generators during the call.
        """
        for position, responses in groups.items():
            self._groups[position] = [_Slot(response) for response in responses]
        pending = [self._groups[position] for position in groups]
        if len(pending) == 1:
            await self._score_single_group(pending[0], seed, may_repeat=True)
            return

        paces = self.function.seconds_per_response
        known_pace = paces.get(self._split, paces.get("train"))
        timeout = self._timeout_at(known_pace or 0.0, pending)
        failure = await self._try_all_groups(pending, seed, timeout)
        if failure is None:
            return
        self._note_retry(failure, _flatten(pending), "is called again with all of them")
        if isinstance(failure, CallTimedOut):
            # One group shows whether the function is stuck or just slow, and gives its pace.
            probed_pace = await self._probe(pending, seed)
            pending = [group for group in pending if group[0].error is None]
            if not pending:
                return
            # One group overstates the duration of a function that scores concurrently. If a whole
            # step has been measured, a call that hangs must not get a far longer limit for that.
            longest = np.inf if known_pace is None else SLOWDOWN_ALLOWED * timeout
            timeout = max(timeout, min(self._timeout_at(probed_pace, pending), longest))
        failure = await self._try_all_groups(pending, seed, timeout)
        if failure is None:
            return
        remedy = "is now called for one group at a time, which changes scores that compare groups"
        self._note_retry(failure, _flatten(pending), remedy)
        pace = await self._score_group_by_group(pending, seed)
        if pace is not None and isinstance(failure, CallTimedOut):
            # No group is stuck, so the function was only slower than expected. Scores must not
            # depend on timing, so it gets the whole step after all, with enough time.
            await self._try_all_groups(pending, seed, self._timeout_at(pace, pending))

    def finish(self) -> dict[int, list[Score]]:
        """Warn of the step's failures, and return each group's scores by the group's position.

        Raises:
            RunError: If the function fails on every response. See `FailureTracker.record`.
        """
        groups = dict(sorted(self._groups.items()))
        slots = _flatten(list(groups.values()))
        if not slots:
            return {}
        if count := sum(slot.score.not_finite for slot in slots if slot.score):
            log.warning(
                f"the reward `{self.function.name}` gave NaN or infinity to {count} of "
                f"{len(slots)} responses. NaN counts as None, and infinity leaves the response "
                "unscored"
            )
        errors = [slot.error for slot in slots if slot.error is not None]
        prompts = {str(slot.response.arguments["prompts"]) for slot in slots}
        self.function.failures.record(errors, len(slots), len(prompts), self._held_out)
        return {position: list(map(_final_score, group)) for position, group in groups.items()}

    def _timeout_at(self, seconds_per_response: float, groups: list[list[_Slot]]) -> float:
        """Return the time limit of one call with all these groups, for a function of this pace."""
        expected_seconds = seconds_per_response * sum(map(len, groups))
        return self.function.group_timeout + round(SLOWDOWN_ALLOWED * expected_seconds, 1)

    async def _try_all_groups(
        self, groups: list[list[_Slot]], seed: int, timeout: float
    ) -> CallFailed | None:
        """Make one call with all the groups, and record its pace. Return the failure, if any."""
        slots = _flatten(groups)
        try:
            seconds = await self._call(slots, seed, timeout, counts_timeout=False)
        except CallFailed as failure:
            return failure
        self.function.seconds_per_response[self._split] = seconds / len(slots)
        return None

    async def _probe(self, groups: list[list[_Slot]], seed: int) -> float:
        """Try single groups until one is scored, and return its seconds per response, or else 0.

        Groups that time out are marked as failed. The scores of the probe are not kept.
        """
        for index in _shuffled_indices(len(groups)):
            group = groups[index]
            try:
                seconds = await self._call([_Slot(slot.response) for slot in group], seed)
            except CallTimedOut as failure:
                _mark_failed(group, failure)
            except CallFailed:
                continue  # The later calls isolate the response that raises.
            else:
                return seconds / len(group)
        return 0.0

    async def _score_group_by_group(self, groups: list[list[_Slot]], seed: int) -> float | None:
        """Score the groups in turn. If no call failed, return the seconds per response."""
        seconds = [
            await self._score_single_group(groups[index], seed + index)
            for index in _shuffled_indices(len(groups))
        ]
        if None in seconds:
            return None
        return sum(filter(None, seconds)) / sum(map(len, groups))

    async def _score_single_group(
        self, group: list[_Slot], seed: int, may_repeat: bool = False
    ) -> float | None:
        """Score a group, or mark it as failed. If one call scored it all, return its seconds."""
        try:
            return await self._call(group, seed)
        except CallFailed as first_failure:
            failure = first_failure
        if may_repeat:
            self._note_retry(failure, group, "is called again with all of them")
            try:
                return await self._call(group, seed, counts_timeout=False)
            except CallFailed as second_failure:
                failure = second_failure
        if isinstance(failure, CallTimedOut):
            _mark_failed(group, failure)
            return None
        remedy = "is now called for one at a time, which changes scores that depend on the batch"
        self._note_retry(failure, group, remedy)
        for index, slot in enumerate(group):
            try:
                await self._call([slot], seed + index)
            except CallFailed as response_failure:
                _mark_failed([slot], response_failure)
        return None

    async def _call(
        self,
        slots: list[_Slot],
        seed: int,
        timeout: float | None = None,
        counts_timeout: bool = True,
    ) -> float:
        """Make one call, store its scores in the slots, and return the seconds that it took.

        Args:
            slots: The responses to score.
            seed: The seed for the global random generators during the call.
            timeout: The limit in seconds. The default is the limit for one group.
            counts_timeout: Whether a timeout counts towards `TIMEOUTS_TO_GIVE_UP`.
        """
        responses = [slot.response for slot in slots]
        timeout = timeout or self.function.group_timeout
        if self._known_good_call is None:
            self._raise_if_stuck()
        async with self.function.pool.borrow() as worker:
            await self._check_for_life(worker)  # Other calls may have timed out during the wait.
            self._raise_if_stuck()
            earlier_successes = self._successes
            try:
                result = await self.function.call(worker, responses, self._state, seed, timeout)
            except CallTimedOut as failure:
                # If another call succeeded meanwhile, the fault lies with these responses.
                if counts_timeout and self._successes == earlier_successes:
                    self._timeouts_in_a_row.append(failure)
                raise
        self._successes += 1
        self._known_good_call = (responses, self._state, seed, timeout)
        self._timeouts_in_a_row.clear()
        for slot, score in zip(slots, result.scores, strict=True):
            slot.score = score
        return result.seconds

    async def _check_for_life(self, worker: Worker) -> None:
        """Find out whether a reward function that has timed out several times in a row still works.

        It is given responses that it scored earlier, and the timeouts are forgotten if it succeeds.
        Otherwise a few groups that hang the function would cost all later groups their rewards.

        A function that takes environments is trusted without that call, since the earlier
        responses' instances may have been released, and the call might change them a second time.
        """
        if self._known_good_call and len(self._timeouts_in_a_row) >= TIMEOUTS_TO_GIVE_UP:
            try:
                if not self.function.takes_environments:
                    await self.function.call(worker, *self._known_good_call)
            except CallFailed:
                self._known_good_call = None
                raise
            self._timeouts_in_a_row.clear()

    def _raise_if_stuck(self) -> None:
        if len(self._timeouts_in_a_row) >= TIMEOUTS_TO_GIVE_UP:
            raise CallTimedOut(str(self._timeouts_in_a_row[0]))

    def _note_retry(self, failure: CallFailed, slots: list[_Slot], remedy: str) -> None:
        """Mark the slots as retried, and log a warning the first time that a remedy is used."""
        for slot in slots:
            slot.was_retried = True
        if remedy in self._logged_remedies:
            return
        self._logged_remedies.add(remedy)
        cause = ". The error is the same" if str(failure) == self._logged_error else f":\n{failure}"
        self._logged_error = str(failure)
        log.warning(
            f"the reward `{self.function.name}` failed on a call with {len(slots)} responses, "
            f"and {remedy}{cause}"
        )


def _flatten(groups: list[list[_Slot]]) -> list[_Slot]:
    return [slot for group in groups for slot in group]


def _shuffled_indices(count: int) -> list[int]:
    """Return a fixed shuffle, so that adjacent bad rows do not look like a stuck function."""
    return np.random.default_rng(0).permutation(count).tolist()


def _mark_failed(slots: list[_Slot], failure: CallFailed) -> None:
    for slot in slots:
        slot.error = str(failure)


def _final_score(slot: _Slot) -> Score:
    score = slot.score or Score(failed=True)
    score.retried = slot.was_retried
    return score
