"""Finding the final answer in the text that a response addresses to the user.

The final answer is the last one that the text states: in a box, between `<answer>` tags, or after
a label such as `Answer:`. A text that states none has answered with its last value. An earlier
answer never counts, even if the last one cannot be read.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.rollout.grading.notation import FUNCTIONS, SCALES, UNITS
from megatron_rl.rollout.grading.restatements import as_one_answer


def _nested(opening: str, inside: str, closing: str, depth: int) -> str:
    """Return a pattern for brackets that nest to this depth."""
    inner = f"|{_nested(opening, inside, closing, depth - 1)}" if depth > 1 else ""
    return f"{opening}(?:{inside}{inner})*+{closing}"


# A value in prose is either LaTeX between delimiters, or a run of symbols up to the next word.
_DELIMITED = (
    r"\\\((?:(?!\\[()]).)*+\\\)|\\\[(?:(?!\\[\[\]]).)*+\\\]|\$\$[^$]++\$\$"
    # Two prices on a line, as in "$5 and $6", are not a formula.
    r"|\$(?![\d\s.][^$\n]*?(?<![\\\w{])[a-zA-Z]{3,}\b(?! ?\}))(?:\\\$|[^$\n])++\$(?!\.?\d)"
)
_ENGLISH_WORD = rf"(?!{FUNCTIONS})[a-zA-Z]{{3}}"
_REASON = r"(?:because|since)\b"
_SYMBOL = (
    # A command, a digit, or what goes on from a digit, as in 1,000 and 3:45 and 2xy.
    r"\\[a-zA-Z]++|\\[^a-zA-Z()\[\]\n]|\d|\.(?=[\d/])|(?<=\d)(?:,(?=\d|\\!)|:(?=\d)|[a-zA-Z]++)"
    # A function's name, a sign, or a single letter that is not an English word.
    rf"|(?:{FUNCTIONS})\b|negative(?= \d)|(?<=\d )(?i:[ap]\.?m)\b"
    rf"|(?![aAI] (?!{_REASON})[\w$])[a-zA-Z](?![a-zA-Z'\u2019])"
    # An operator, and not Markdown's emphasis, a hyphen, an arrow or a tag.
    r"|(?<!\*)\*(?!\*)|(?<=\d)\*\*(?=\d)|(?<!_)_(?!_)"
    rf"|(?<![a-zA-Z]{{2}})-(?![a-zA-Z]{{2}}|>| {_ENGLISH_WORD})|/(?!{_ENGLISH_WORD})"
    r"|=(?!>)|!=|[<>](?=[= \d])"
    r"|[+^%&$€£¥₹°·÷√π∞≈≠≤≥±⁰¹²³⁴⁵⁶⁷⁸⁹⁻½⅓⅔¼¾\u00d7\u2212\u2013\u222a]"
)
_BRACES = _nested(r'\{(?!")', r"[^{}\n]", r"\}", depth=6)
_BRACKETS = _nested(r"[(\[]", f"{_SYMBOL}|{_BRACES}|[ ,]", r"[)\]]", depth=3)
_PART = f"{_SYMBOL}|{_BRACES}|{_BRACKETS}"
# These words belong to a value only if they come after its start.
_WORD_IN_A_VALUE = (
    rf"(?:{'|'.join([*SCALES, *UNITS])}|percent|squared|cubed)\b"
    r"|(?:plus|minus|times|divided by|to)(?= \$?\d)"
)
# A bracket that follows a number and a space starts a remark, as in "18 (9 * 2)".
_SPACE = r"(?!(?<=\d) [(\[])[^\S\n]"
# This stays text until `re` first needs it, since compiling it would slow the start of every run.
_VALUE_OR_WORD = (
    rf"(?s)(?P<value>{_DELIMITED}|(?:{_PART})(?:{_PART}|{_SPACE}(?:{_PART}|{_WORD_IN_A_VALUE}))*+)"
    # A word is matched whole, so that no value starts inside it.
    r"|</?\w+>|[=-]>|[a-zA-Z][a-zA-Z'\u2019]*+\d*"
)

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| (?P<bare>[^\s$]+))|\\.|[{}]", re.DOTALL)
_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_LABEL = re.compile(
    r"(?:\b(?:answer|correct (?:option|choice))\b[*\"]*"
    r"(?: ?[:=\uff1a]| (?:is|would be|must be)\b:?)"
    r"|^[#* ]*+(?:final )?answer\**$|答案[是为:\uff1a]+|(?<!#)####(?!#))[\s*_`\"]*+"
    r"(?:(?:approximately|about|option|choice) \**)?",
    re.IGNORECASE | re.MULTILINE,
)
# GSM8K's calls of a calculator, and the bullets of lists, would be read as arithmetic.
_NOISE = re.compile(r"<<[^<>\n]*+>>|^ *+[-*] ", re.MULTILINE)
# "B) 18" is read as "(B) 18", so that the letter and its number are one value.
_LETTER_OF_A_CHOICE = re.compile(r"(?:(?<=: )|(?<=is )|(?<=or ))([A-J])[).](?= \$?\d)")
_SENTENCE_END = re.compile(r"[.!?]\**\s|\n")
_ALTERNATIVE = r"(?:or|maybe|perhaps|possibly|alternatively)\b"
# What may stand between two values and says nothing: punctuation, spacing and math delimiters.
_FILLER = r"(?:[\s,.;*$()]|\\[()\[\]]|\\q?quad|\\text\{|\}|(?<=\n)- )*+"
_JOINING_WORDS = re.compile(rf"{_FILLER}(?:(?:{_ALTERNATIVE}|and\b){_FILLER})++", re.IGNORECASE)
_CONSEQUENCE = re.compile(r"\b(?:so|thus|therefore|hence|which gives|giving)\b")
_SUPPOSITION = re.compile(r"\b[Ii]f\b[^.!?\n]*\Z")
_PREPOSITION = re.compile(r"\b(?:in|for|from|after|over|during|at|on|by|to)(?: [a-z]+)? \Z")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# What may follow the last value of a sentence: a unit or a noun.
_CLOSING_WORD = re.compile(r"(?: [a-zA-Z]+)?[ *)]*(?:[.!?\n]|\Z)")
_NEGATION = re.compile(r"(?:\bnot|n't|cannot|\bthan)(?: be| equal(?: to)?)?[ *]+\Z")


class _Span(NamedTuple):
    """A value or a box, and where it stands in the text."""

    text: str
    start: int
    end: int


def final_answers(text: str, is_truncated: bool = False, question: str = "") -> list[str]:
    """Return the final answer, or each of them if the text ends by giving several together.

    Several may be the parts of one answer, as in "2 and 3", or a hedge, as in "17 or 18".

    Args:
        text: A response, without its reasoning.
        is_truncated: Whether the limit on its length ended it. Only an answer that it has stated
            to the end counts then, since any other value may be a step on the way.
        question: The prompt's text, which tells a given number from the answer in a closing
            sentence such as "It takes 18 minutes to fill 3 tanks".
    """
    boxes = list(_boxes(text))
    tags = [_Span(match[1], *match.span()) for match in _TAGS.finditer(text)]
    end_of_marks = max((span.end for span in boxes + tags), default=0)
    rest = _LETTER_OF_A_CHOICE.sub(r"(\1)", _NOISE.sub("", text[end_of_marks:]))
    values = _values(rest)
    if stated := _last_stated(rest, values, is_truncated, follows_an_answer=end_of_marks > 0):
        follows_a_box = boxes and boxes[-1].end == end_of_marks
        restated = follows_a_box and as_one_answer(boxes[-1].text, stated[0], text)
        return _merged([restated or stated[0], *stated[1:]], text)
    if tags and tags[-1].end == end_of_marks:
        tagged = [tag.text for tag in _last_together(tags, text)]
        return [answer for inner in tagged for answer in final_answers(inner, question=question)]
    if boxes:
        # A hedge may go on outside the box, as in "\boxed{17} or maybe 18".
        hedges = _joined_from(_Span("", 0, 0), values, rest)[1:]
        is_hedged = hedges and re.search(_ALTERNATIVE, rest[: hedges[0].start], re.IGNORECASE)
        return _merged(boxed_answers(text) + [span.text for span in hedges if is_hedged], text)
    if len(values) == 1 and values[0].text == rest.strip(" \n."):
        return [values[0].text]
    return [] if is_truncated else _merged(_last_unstated(rest, values, question), text)


def boxed_answers(text: str) -> list[str]:
    """Return what the last box holds, after the boxes that are given together with it."""
    return [box.text for box in _last_together(list(_boxes(text)), text)]


def formulas_in(text: str) -> list[str]:
    """Return every number and formula in a text."""
    return [value.text for value in _values(text)]


def _merged(answers: list[str], text: str) -> list[str]:
    """Make one answer of two if the second only restates the first."""
    restated = len(answers) == 2 and as_one_answer(answers[0], answers[1], text)
    return [restated] if restated else answers


def _boxes(text: str) -> Iterator[_Span]:
    """Yield the outermost boxes that hold something. One that is never closed is yielded empty."""
    depth = 0
    opening = None
    for token in _BOX_OR_BRACE.finditer(text):
        if token["bare"]:
            if opening is None:
                yield _Span(token["bare"], *token.span())
        elif token[0].endswith("{") and token[0] != r"\{":
            if opening is None and token[0] != "{":
                opening = token
                depth = 0
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if opening is not None and not depth:
                content = re.sub(r"\\(?:boxed|fbox)", "", text[opening.end() : token.start()])
                if content.strip():
                    yield _Span(content, opening.start(), token.end())
                opening = None
    if opening is not None:
        yield _Span("", opening.start(), len(text))


def _last_together(spans: list[_Span], text: str) -> list[_Span]:
    """Return the last box or tag, after those in its clause or with only "or" between them."""
    first = len(spans) - 1
    while first > 0:
        gap = text[spans[first - 1].end : spans[first].start]
        is_joined = re.fullmatch(_FILLER, gap) or _JOINING_WORDS.fullmatch(gap)
        if (_SENTENCE_END.search(gap) or _CONSEQUENCE.search(gap)) and not is_joined:
            break
        first -= 1
    return spans[first:]


def _values(text: str) -> list[_Span]:
    matches = re.finditer(_VALUE_OR_WORD, text)
    values = [_Span(match[0], *match.span()) for match in matches if match["value"]]
    return [value for value in values if re.search(r"[\w½⅓⅔¼¾∞]", value.text)]


def _last_stated(
    text: str, values: list[_Span], is_truncated: bool, follows_an_answer: bool
) -> list[str]:
    """Return the values that come right after the last label that has any."""
    index_at = {value.start: index for index, value in enumerate(values)}
    for label in reversed(list(_LABEL.finditer(text))):
        if (index := index_at.get(label.end())) is None:
            continue
        if follows_an_answer and _SUPPOSITION.search(text, label.start() - 200, label.start()):
            continue  # "If she ate 4, the answer is 16" withdraws nothing.
        stated = _joined_from(values[index], values[index + 1 :], text)
        if is_truncated and not _SENTENCE_END.search(text, stated[-1].end):
            return [""]  # It has withdrawn any earlier answer, and not finished this one.
        has_other_answer = follows_an_answer or stated[-1] != values[-1]
        if has_other_answer and _is_a_step(label, stated[0]):
            return []
        return [span.text for span in stated]
    return []


def _is_a_step(label: re.Match[str], value: _Span) -> bool:
    """Return whether a label starts the working, as in "Answer: 16 - 3 = 13" or "#### 1. Add"."""
    line = label.string[value.start :].partition("\n")[0]
    is_heading = label[0].startswith("#") and re.match(r"\w+[.):] +\**[a-zA-Z]", line)
    is_calculation = re.match(r"[$(]*\d[^=]*=", value.text)
    is_sentence = re.match(rf"[a-zA-Z] +(?!{_REASON})[a-zA-Z]{{2}}", line)
    return bool(is_heading or is_calculation or is_sentence)


def _last_unstated(text: str, values: list[_Span], question: str) -> list[str]:
    """Return the last value that the text asserts, or its words if it has no value."""
    asserted = [
        value
        for value in values
        if re.search(r"[^a-zA-Z$\\() ]|\\[a-z]", value.text)
        and not _NEGATION.search(text, max(value.start - 24, 0), value.start)
    ]
    labels = list(_LABEL.finditer(text))
    if labels and (not asserted or asserted[-1].end <= labels[-1].start()):
        return [_SENTENCE_END.split(text[labels[-1].end() :], maxsplit=1)[0]]
    if not asserted:
        return [text]

    given = set(_NUMBER.findall(question))
    while len(asserted) > 1 and _is_a_circumstance(asserted[-1], asserted[-2], text, given):
        asserted.pop()
    last = len(asserted) - 1
    # In "He has **18** apples after 3 days", the emphasis says which value is the answer.
    for index in range(last, -1, -1):
        value = asserted[index]
        if index < last and _SENTENCE_END.search(text, value.end, asserted[index + 1].start):
            break
        if text.endswith(" **", 0, value.start):
            last = index
            break
    first = last
    while first > 0 and _are_joined(asserted[first - 1], asserted[first], text):
        first -= 1
    return [span.text for span in _joined_from(asserted[first], asserted[first + 1 :], text)]


def _is_a_circumstance(value: _Span, before: _Span, text: str, given: set[str]) -> bool:
    """Return whether a value only repeats the question, as 3 does in "18 eggs in 3 days"."""
    gap = text[before.end : value.start]
    numbers = _NUMBER.findall(value.text)
    is_given = len(numbers) == 1 and numbers[0] in given
    return is_given and bool(_PREPOSITION.search(gap)) and not _SENTENCE_END.search(gap)


def _joined_from(first: _Span, later: list[_Span], text: str) -> list[_Span]:
    """Return a value and those that follow it in a list."""
    joined = [first]
    for value in later:
        if not _are_joined(joined[-1], value, text):
            break
        joined.append(value)
    return joined


def _are_joined(first: _Span, second: _Span, text: str) -> bool:
    """Return whether two values are items of one list, as in "17, 18" or "17 eggs or 18 eggs"."""
    gap = text[first.end : second.start]
    next_word = re.compile(rf" (?!{_ALTERNATIVE}|and\b)[a-zA-Z]+").match(text, second.end)
    if next_word:
        gap = gap.removeprefix(next_word[0])
    if gap.strip(" *") in (",", ";"):
        return not next_word  # "In 2020, 18 people came" is no list.
    if not _JOINING_WORDS.fullmatch(gap):
        return False
    if not _SENTENCE_END.search(gap):
        return True
    # "Or maybe 18." is a hedge, and "Alternatively, 16 eggs bring..." starts another solution.
    return bool(
        re.search(_ALTERNATIVE, gap, re.IGNORECASE) and _CLOSING_WORD.match(text, second.end)
    )
