"""The rewards that a config can name without a file."""

import functools
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from megatron_rl.data.prompt_rows import kind_of_answer
from megatron_rl.runtime.errors import import_extra

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_TAGGED_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_ANSWER_LINE = re.compile(r"^[^\w\n]*(?:Answer:|####)(.*)", re.MULTILINE)
_PROSE = re.compile(r"\$|(?<![\\\w{])[a-zA-Z]{2,}")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(\.\d+)?[eE][-+]?\d{1,3}(?![\w.])")
# math-verify reads letters as a product, which would make `east` equal to `seat`.
_WORDS = re.compile(r"no|[a-z][a-z ]{2,}", re.IGNORECASE)
# math-verify's own. It counts from the point, so a small number needs more.
_DECIMALS_COMPARED = 6


def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the response is the `answer` column, apart from white space around it."""
    return _graded(completions, answer, lambda text, right: text.strip() == right)


def regex(
    completions: list[Any], pattern: str, answer: list[Any] | None = None
) -> list[float | None]:
    """1 if the response has a match. With a group, the last match's must be the `answer`."""
    compiled = re.compile(pattern, re.DOTALL)
    if not compiled.groups:
        return [float(bool(compiled.search(_text(each)))) for each in completions]

    def last_match_is(text: str, right: str) -> bool:
        found = [next(filter(None, match.groups()), "") for match in compiled.finditer(text)]
        return bool(found) and found[-1].strip() == right

    return _graded(completions, answer or [None] * len(completions), last_match_is)


def math(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the response's final answer equals `answer`, or what follows its `####` as in GSM8K."""
    math_verify()
    return _graded(completions, answer, _is_equal)


math_verify = functools.partial(import_extra, "math_verify", "math", "the `math` reward")

BUILT_IN: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, regex, math)}


def is_formula(answer: str) -> bool:
    """Whether `math` can compare it by its value, and not just by its spelling."""
    return not all(isinstance(each, str) for each in _parse_gold(_gold_text(answer)))


def _graded(
    completions: list[Any], answers: list[Any], is_right: Callable[[str, str], bool | None]
) -> list[float | None]:
    """A row with an empty answer is not graded."""
    scores = []
    for completion, answer in zip(completions, answers, strict=True):
        is_empty = kind_of_answer(answer) == "empty"
        verdict = None if is_empty else is_right(_text(completion), _written(answer))
        scores.append(None if verdict is None else float(verdict))
    return scores


def _written(answer: Any) -> str:
    """4, 4.0 and "4" are the same answer, and 0.00002 is not written as 2e-05."""
    return _in_full(repr(answer)) if isinstance(answer, float) else str(answer).strip()


def _in_full(number: str) -> str:
    return format(Decimal(number), "f").removesuffix(".0")


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _is_equal(response: str, answer: str) -> bool | None:
    library, right = math_verify(), _gold_text(answer)
    if not (gold := _parse_gold(right)):
        return None
    final, decimals = _final_answer(response), _DECIMALS_COMPARED
    if _NUMBER.fullmatch(right):
        final = _SCIENTIFIC.sub(lambda number: _in_full(number[0]), final)
        zeros, written = -Decimal(right).adjusted() - 1, len(right.partition(".")[2])
        decimals = max(decimals, min(decimals + zeros, written))
    boxed_first = [library.LatexExtractionConfig(boxed_match_priority=0)]
    given = library.parse(final, [*boxed_first, library.ExprExtractionConfig()])
    if _WORDS.fullmatch(right):
        said = given[-1] if given and isinstance(given[-1], str) else final
        return _letters(said) == _letters(right)
    return library.verify(gold, given, float_rounding=decimals)


def _gold_text(answer: str) -> str:
    right = answer.rpartition("####")[2].strip()
    right = right if "\\boxed" in right else right.strip("$").strip()
    return _in_full(right) if _NUMBER.fullmatch(right) else right  # or its e would be Euler's


@functools.lru_cache(maxsize=4096)
def _parse_gold(right: str) -> list[Any]:
    return math_verify().parse(right if "\\boxed" in right else _boxed(right)) if right else []


def _final_answer(response: str) -> str:
    """Reasoning is no answer. One that is stated as such is read whole, with or without `$`."""
    response = response.rpartition("</think>")[2].partition("<think>")[0]
    if "\\boxed" in response:
        return response
    if tagged := _TAGGED_ANSWER.findall(response):
        last = tagged[-1].strip()
        return last if _PROSE.search(last) else _boxed(last)
    # A line of words may be a heading, or only the start of the reasoning.
    last = "".join(_ANSWER_LINE.findall(response)[-1:]).strip(" *.")
    return _boxed(last) if last and not _PROSE.search(last) else response


def _boxed(formula: str) -> str:
    return "\\boxed{" + formula + "}"


def _letters(text: str) -> str:
    return re.sub(r"\\\w+|\W", "", text).casefold()
