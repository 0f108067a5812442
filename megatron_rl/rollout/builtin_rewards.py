"""The rewards that a config can name without a file."""

import functools
import re
from collections.abc import Callable
from typing import Any

from megatron_rl.runtime.errors import import_extra


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the response is the `answer` column, apart from white space around it."""
    return _graded(completions, answer, lambda text, right: text.strip() == right)


def regex(
    completions: list[Any], pattern: str, answer: list[Any] | None = None
) -> list[float | None]:
    """1 if the response has a match. With a group, the last match's must be the `answer`."""
    compiled = re.compile(pattern, re.DOTALL)
    if not compiled.groups or answer is None:
        return [float(bool(compiled.search(_text(each)))) for each in completions]

    def last_match_is(text: str, right: str) -> bool:
        return [(match[1] or "").strip() for match in compiled.finditer(text)][-1:] == [right]

    return _graded(completions, answer, last_match_is)


def math(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the response's final answer equals `answer`, or what follows its `####` as in GSM8K."""
    library = math_verify()

    def is_equal(text: str, right: str) -> bool | None:
        gold = library.parse(f"${right.rpartition('####')[2].strip().strip('$')}$")
        return library.verify(gold, library.parse(text)) if gold else None

    return _graded(completions, answer, is_equal)


math_verify = functools.partial(import_extra, "math_verify", "math", "the `math` reward")

BUILT_IN: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, regex, math)}


def _graded(
    completions: list[Any], answers: list[Any], is_right: Callable[[str, str], bool | None]
) -> list[float | None]:
    """A row with no answer is not graded. 4, 4.0 and "4" are the same answer."""
    scores = []
    for completion, answer in zip(completions, answers, strict=True):
        right = int(answer) if isinstance(answer, float) and answer.is_integer() else answer
        verdict = None if right is None else is_right(_text(completion), str(right).strip())
        scores.append(None if verdict is None else float(verdict))
    return scores


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
