"""The rewards that a config can name without a file.

Each of them pays for a response's final answer, and only for that. Reasoning is never an answer,
so a response that ends inside its reasoning gets 0 from all of them.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from megatron_rl.rollout.grading.comparison import formula_of, is_right, spellings_of
from megatron_rl.rollout.grading.final_answer import final_answers
from megatron_rl.rollout.grading.formulas import math_verify
from megatron_rl.rollout.grading.reasoning import end_of_reasoning
from megatron_rl.sources.prompt_rows import kind_of_answer


class Boundaries(NamedTuple):
    """How a response began and ended, which its text alone does not show."""

    starts_in_reasoning: bool = False
    """The prompt has opened the reasoning, as the templates of many reasoning models do."""
    is_truncated: bool = False
    """The limit on its length ended it."""


class _Response(NamedTuple):
    """A response that has come to the end of its reasoning, if it has any."""

    text: str
    answer_start: int
    is_truncated: bool

    @property
    def after_reasoning(self) -> str:
        return self.text[self.answer_start :].lstrip() if self.answer_start else self.text


def exact_match(
    completions: list[Any], answer: list[Any], boundaries: Sequence[Boundaries] = ()
) -> list[float | None]:
    """Give 1 if the text after the reasoning is the `answer`, apart from white space around it."""

    def grade(response: _Response, row: int) -> bool:
        return response.after_reasoning.strip() in spellings_of(answer[row])

    return _scores(completions, boundaries, answer, grade)


def regex(
    completions: list[Any],
    pattern: str,
    answer: list[Any] | None = None,
    boundaries: Sequence[Boundaries] = (),
) -> list[float | None]:
    """Give 1 if the response matches the pattern.

    If the pattern has a group, the last text that it captures must be the `answer`, and must
    stand after the reasoning. The rest of the pattern may match the reasoning too.
    """
    compiled = re.compile(pattern, re.DOTALL)
    if not compiled.groups:
        return _scores(
            completions, boundaries, None, lambda response, _: bool(compiled.search(response.text))
        )
    keys = answer or [None] * len(completions)

    def grade(response: _Response, row: int) -> bool:
        # Each search can miss what the other finds: a pattern may be anchored with `^`, or may
        # mention the marks of the reasoning.
        captured = _last_capture(compiled, response.after_reasoning, 0)
        captured = captured or _last_capture(compiled, response.text, response.answer_start)
        return captured.strip() in spellings_of(keys[row])

    return _scores(completions, boundaries, keys, grade)


def math(
    completions: list[Any],
    answer: list[Any],
    prompts: Sequence[Any] = (),
    boundaries: Sequence[Boundaries] = (),
) -> list[float | None]:
    """Give 1 if the response's final answer has the value of `answer`, and is worked out."""
    math_verify()
    keys = [None if kind_of_answer(key) == "empty" else formula_of(key) for key in answer]

    def grade(response: _Response, row: int) -> bool:
        question = _question(prompts[row]) if prompts else ""
        answers = final_answers(response.after_reasoning, response.is_truncated, question)
        return is_right(answers, str(keys[row]), question)

    return _scores(completions, boundaries, keys, grade)


BUILT_IN: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, regex, math)}


def _scores(
    completions: list[Any],
    boundaries: Sequence[Boundaries],
    keys: Sequence[Any] | None,
    grade: Callable[[_Response, int], bool],
) -> list[float | None]:
    """Grade each response that has left its reasoning. A row with an empty key gets None."""
    scores: list[float | None] = []
    for row, completion in enumerate(completions):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        starts_in_reasoning, is_truncated = boundaries[row] if boundaries else Boundaries()
        answer_start = end_of_reasoning(text, starts_in_reasoning)
        if keys is not None and kind_of_answer(keys[row]) == "empty":
            scores.append(None)
        elif answer_start is None:
            scores.append(0.0)
        else:
            scores.append(float(grade(_Response(text, answer_start, is_truncated), row)))
    return scores


def _last_capture(pattern: re.Pattern[str], text: str, start: int) -> str:
    """Return the first group of the last match that is not empty and lies after `start`."""
    for match in list(pattern.finditer(text))[-1:]:
        for group in range(1, pattern.groups + 1):
            if match[group] and match.start(group) >= start:
                return match[group]
    return ""


def _question(prompt: Any) -> str:
    """Return the text of a string prompt, or of the user's last message in a chat."""
    if isinstance(prompt, str):
        return prompt
    contents = [message.get("content") for message in prompt if message.get("role") == "user"]
    content = contents[-1] if contents else None
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
