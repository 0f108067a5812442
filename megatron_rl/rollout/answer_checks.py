"""Check a data set's reference answers against the rewards that read them, before training."""

import logging
import re
import time
from typing import Any

from megatron_rl.rollout import builtin_rewards
from megatron_rl.rollout.grading.comparison import can_compare_by_value
from megatron_rl.rollout.grading.formulas import import_math_verify
from megatron_rl.rollout.reward_host import RewardHost
from megatron_rl.runtime.errors import UserError
from megatron_rl.sources.prompt_rows import GoldAnswers

log = logging.getLogger(__name__)

# The `math` reward spends at most this long on trying to parse a data set's answers.
SECONDS_TO_TRY_ANSWERS = 5


def check_answers_for_built_in(
    host: RewardHost, answers: GoldAnswers | None, origin: str, share: float
) -> None:
    """Check that a built-in reward can grade responses against the `answer` column.

    This runs in the reward's worker, because parsing a formula can hang.

    Args:
        host: Holds the built-in reward with its options.
        answers: A summary of the `answer` column, or None if the data has no such column.
        origin: Names the data set in messages.
        share: The share of `SECONDS_TO_TRY_ANSWERS` that this data set gets. Tasks divide it.

    Raises:
        UserError: If the column is missing, is empty in every row, or holds lists or objects.
    """
    is_regex = host.function.func is builtin_rewards.regex
    if is_regex and not _has_capture_group(host.function.keywords.get("pattern")):
        return
    if answers is None or not answers.kinds["plain"] + answers.kinds["nested"]:
        problem = "no such column" if answers is None else "only empty ones"
        hint = ". To check only the format, write the group as (?:...)" if is_regex else ""
        raise UserError(
            f"the reward `{host.name}` compares with the column `answer`, "
            f"and {origin} has {problem}{hint}"
        )
    if answers.kinds["nested"]:
        raise UserError(
            f"{answers.first['nested']}: `answer` is a list or an object, as in "
            f"{answers.kinds['nested']} rows, and the reward `{host.name}` needs "
            "one string or number"
        )
    warn_of_empty_answers(answers, "answer", f"so the reward `{host.name}` does not grade them")
    if host.function.func is builtin_rewards.math:
        _warn_of_unparsable_answers(answers, host.name, share * SECONDS_TO_TRY_ANSWERS)


def warn_of_empty_answers(answers: GoldAnswers, column: str, consequence: str) -> None:
    """Log a warning if a column of reference answers is empty in some rows.

    Args:
        answers: A summary of the column.
        column: The column's name.
        consequence: The clause that ends the warning, and says which reward is affected.
    """
    if count := answers.kinds["empty"]:
        log.warning(
            f"{count} of {answers.kinds.total()} rows have an empty `{column}`, {consequence} "
            f"(first: {answers.first['empty']})"
        )


def _warn_of_unparsable_answers(answers: GoldAnswers, name: str, seconds: float) -> None:
    # This raises if the `math` extra is missing, and keeps the import off the clock.
    import_math_verify()
    stop_time = time.monotonic() + seconds
    tried = 0
    unparsable = []
    for answer in answers.examples:
        if time.monotonic() >= stop_time:
            break
        tried += 1
        if not can_compare_by_value(answer):
            unparsable.append(answer)
    if unparsable:
        log.warning(
            f"the reward `{name}` cannot read {len(unparsable)} of {tried} answers "
            f"as mathematics, so only an exact string match will be rewarded "
            f"(first: {unparsable[0]!r:.80} in {answers.examples[unparsable[0]]})"
        )


def _has_capture_group(pattern: Any) -> bool:
    try:
        return re.compile(pattern).groups > 0
    except (re.error, TypeError) as error:
        raise UserError(
            f"the reward `regex` cannot use the pattern {pattern!r}: {error}"
        ) from error
