"""Finding where a response's reasoning ends. Nothing inside reasoning is an answer."""

import re

# For each way to mark reasoning: the pattern that opens it, and the one that closes it.
_MARKS = (
    (r"<think>", r"</think>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    # gpt-oss writes in channels, and only the one named `final` is addressed to the user.
    (
        r"<\|channel\|>(?!final)(?:\w+<\|message\|>)?",
        r"<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>",
    ),
)
_OPENING = "|".join(opening for opening, _ in _MARKS)
_CLOSING = "|".join(closing for _, closing in _MARKS)
_MARK = re.compile(f"(?P<closing>{_CLOSING})|{_OPENING}")
_OPENING_AT_THE_END = re.compile(rf"(?:{_OPENING})\s*\Z")


def end_of_reasoning(response: str, starts_in_reasoning: bool = False) -> int | None:
    """Return the index at which the text for the user begins, or None if there is no such text.

    A response with no reasoning gives 0. One that ends inside its reasoning gives None.
    """
    end = None if starts_in_reasoning else 0
    for mark in _MARK.finditer(response):
        end = mark.end() if mark["closing"] else None
    return end


def opens_reasoning(prompt_end: str, prefill: str = "") -> bool:
    """Return whether the response to a prompt starts inside reasoning.

    Only the very end of the prompt counts, because an instruction may mention `<think>` too.

    Args:
        prompt_end: The text of the prompt's last tokens, as the model saw them.
        prefill: The start of the assistant's message, if the prompt has one for the model to
            continue.
    """
    return bool(_OPENING_AT_THE_END.search(prompt_end)) or end_of_reasoning(prefill) is None
