"""The built-in reward functions, which a config can name without a file.

Each of them grades a response's final answer. Reasoning is never an answer, so a response that ends
inside its reasoning gets 0 from all of them. `docs/grading.md` has the rules in full.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from megatron_rl.data.answers import classify_answer
from megatron_rl.rollout.grading.comparison import accepted_spellings, is_correct, reference_formula
from megatron_rl.rollout.grading.final_answer import final_answers
from megatron_rl.rollout.grading.formulas import import_math_verify
from megatron_rl.rollout.grading.reasoning import end_of_reasoning


class Boundaries(NamedTuple):
    """The facts about how a response began and ended that its text alone does not show."""

    starts_in_reasoning: bool = False
    """This is True if the prompt opened the reasoning, as many reasoning models' templates do."""
    is_truncated: bool = False
    """This is True if the response was cut off at the limit on new tokens."""


class _Response(NamedTuple):
    """A response whose reasoning, if it has any, ends at the index `answer_start`."""

    text: str
    answer_start: int
    is_truncated: bool

    @property
    def after_reasoning(self) -> str:
        """Return the text that follows the reasoning."""
        return self.text[self.answer_start :].lstrip() if self.answer_start else self.text


def exact_match(
    completions: list[Any], answer: list[Any], boundaries: Sequence[Boundaries] = ()
) -> list[float | None]:
    """Reward a response whose text after the reasoning is exactly the reference answer.

    White space around the text is ignored.

    Args:
        completions: The responses, each a string or a list of messages whose last one is graded.
        answer: The reference answer for each response.
        boundaries: How each response began and ended. The trainer supplies this.

    Returns:
        1.0 or 0.0 for each response, or None where the reference answer is empty.

    Example:
        >>> exact_match(["<think>Easy.</think> Paris", "It is Paris"], ["Paris", "Paris"])
        [1.0, 0.0]
    """

    def grade(response: _Response, row: int) -> bool:
        return response.after_reasoning.strip() in accepted_spellings(answer[row])

    return _scores(completions, boundaries, answer, grade)


def regex(
    completions: list[Any],
    pattern: str,
    answer: list[Any] | None = None,
    boundaries: Sequence[Boundaries] = (),
) -> list[float | None]:
    """Reward a response that matches a regular expression.

    If the pattern has a capture group, then the text that it captures in the last match must be the
    reference answer, and must come after the reasoning. The remainder of the pattern may match
    inside the reasoning.

    Args:
        completions: The responses, each a string or a list of messages whose last one is graded.
        pattern: The regular expression, which is searched for anywhere in the response. In it, `.`
            also matches a line break.
        answer: The reference answer for each response. It is used only if the pattern has a group.
        boundaries: How each response began and ended. The trainer supplies this.

    Returns:
        1.0 or 0.0 for each response. If the pattern has a group, a response whose reference answer
        is empty gets None.

    Example:
        >>> regex(["<a>4</a>", "<a>5</a>", "4"], "<a>(.*?)</a>", [4, 4, 4])
        [1.0, 0.0, 0.0]
    """
    compiled = re.compile(pattern, re.DOTALL)
    if not compiled.groups:
        return _scores(
            completions, boundaries, None, lambda response, _: bool(compiled.search(response.text))
        )
    references = answer or [None] * len(completions)

    def grade(response: _Response, row: int) -> bool:
        # Each search can miss what the other finds: a pattern may be anchored with `^`, or may
        # mention the marks of the reasoning.
        captured = _last_capture(compiled, response.after_reasoning, 0)
        captured = captured or _last_capture(compiled, response.text, response.answer_start)
        return captured.strip() in accepted_spellings(references[row])

    return _scores(completions, boundaries, references, grade)


def math(
    completions: list[Any],
    answer: list[Any],
    prompts: Sequence[Any] = (),
    boundaries: Sequence[Boundaries] = (),
) -> list[float | None]:
    """Reward a response whose final answer has the reference's value, and is fully worked out.

    This needs the `math` extra, which installs math-verify.

    Args:
        completions: The responses, each a string or a list of messages whose last one is graded.
        answer: The reference for each response: a number, a formula, or a whole solution that ends
            in a box or in GSM8K's `####`.
        prompts: The prompt of each response. With it, a formula or a number that is only copied
            from the question is not taken for the answer.
        boundaries: How each response began and ended. The trainer supplies this.

    Returns:
        1.0 or 0.0 for each response, or None where the reference answer is empty.

    Example:
        >>> math(["So the answer is 1/2.", "The answer is 1 - 0.5"], [0.5, 0.5])
        [1.0, 0.0]
    """
    import_math_verify()
    references = [
        None if classify_answer(reference) == "empty" else reference_formula(reference)
        for reference in answer
    ]

    def grade(response: _Response, row: int) -> bool:
        question = _question(prompts[row]) if prompts else ""
        answers = final_answers(response.after_reasoning, response.is_truncated, question)
        return is_correct(answers, str(references[row]), question)

    return _scores(completions, boundaries, references, grade)


BUILT_IN: dict[str, Callable[..., Any]] = {
    reward.__name__: reward for reward in (exact_match, regex, math)
}


def _scores(
    completions: list[Any],
    boundaries: Sequence[Boundaries],
    references: Sequence[Any] | None,
    grade: Callable[[_Response, int], bool],
) -> list[float | None]:
    """Score each response by calling `grade` with it and its index.

    A response whose reference is empty gets None, and one that ends inside its reasoning gets 0.
    `references` is None for a reward that needs none.
    """
    scores: list[float | None] = []
    for row, completion in enumerate(completions):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        starts_in_reasoning, is_truncated = boundaries[row] if boundaries else Boundaries()
        answer_start = end_of_reasoning(text, starts_in_reasoning)
        if references is not None and classify_answer(references[row]) == "empty":
            scores.append(None)
        elif answer_start is None:
            scores.append(0.0)
        else:
            scores.append(float(grade(_Response(text, answer_start, is_truncated), row)))
    return scores


def _last_capture(pattern: re.Pattern[str], text: str, start: int) -> str:
    """Return what the pattern's last match captures at or after the index `start`, or "".

    If the pattern has several groups, the first such capture that is not empty is returned.
    """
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
