"""Find the final answer in the part of a response that follows its reasoning.

The final answer is the last one that the text states: in a box, between `<answer>` tags, or after a
label such as `Answer:`. If the text states none, its last value is taken. A value is a number or a
formula. An earlier answer never counts, even if the last one cannot be parsed.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.rollout.grading.notation import FUNCTIONS, SCALES, UNITS
from megatron_rl.rollout.grading.restatements import as_one_answer


def _nested(opening: str, inside: str, closing: str, depth: int) -> str:
    """Return a regular expression for brackets that may nest up to `depth` levels deep."""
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
# This pattern is compiled on first use, since compiling it here would slow the start of every run.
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
# GSM8K's calculator annotations and list bullets are removed, or they would be read as arithmetic.
_NOISE = re.compile(r"<<[^<>\n]*+>>|^ *+[-*] ", re.MULTILINE)
# "B) 18" is read as "(B) 18", so that the letter and its number are one value.
_LETTER_OF_A_CHOICE = re.compile(r"(?:(?<=: )|(?<=is )|(?<=or ))([A-J])[).](?= \$?\d)")
_SENTENCE_END = re.compile(r"[.!?]\**\s|\n")
_ALTERNATIVE = r"(?:or|maybe|perhaps|possibly|alternatively)\b"
# Filler is text between two values that has no meaning: punctuation, spacing and math delimiters.
_FILLER = r"(?:[\s,.;*$()]|\\[()\[\]]|\\q?quad|\\text\{|\}|(?<=\n)- )*+"
_JOINING_WORDS = re.compile(rf"{_FILLER}(?:(?:{_ALTERNATIVE}|and\b){_FILLER})++", re.IGNORECASE)
_CONSEQUENCE = re.compile(r"\b(?:so|thus|therefore|hence|which gives|giving)\b")
_SUPPOSITION = re.compile(r"\b[Ii]f\b[^.!?\n]*\Z")
_PREPOSITION = re.compile(r"\b(?:in|for|from|after|over|during|at|on|by|to)(?: [a-z]+)? \Z")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# One word, such as a unit or a noun, may come between a sentence's last value and its end.
_CLOSING_WORD = re.compile(r"(?: [a-zA-Z]+)?[ *)]*(?:[.!?\n]|\Z)")
_NEGATION = re.compile(r"(?:\bnot|n't|cannot|\bthan)(?: be| equal(?: to)?)?[ *]+\Z")


class _Span(NamedTuple):
    """A piece of a response, such as a value or a box's content, with its range in the text."""

    text: str
    start: int
    end: int


def final_answers(text: str, is_truncated: bool = False, question: str = "") -> list[str]:
    """Return a response's final answer, or all of them if it ends by giving several together.

    Several answers may be the parts of one, as in "2 and 3", or a hedge, as in "17 or 18".

    Args:
        text: A response, without its reasoning.
        is_truncated: Whether the response was cut off at the limit on its length. Then only an
            answer that it finished stating counts, since any other value may be an intermediate
            result.
        question: The prompt's text. It is used to tell the answer from a given number in a closing
            sentence such as "It takes 18 minutes to fill 3 tanks".

    Returns:
        The answers as they were written. The list is empty if there is none, and an empty string
        stands for an answer that was begun and not finished.
    """
    boxes = list(_boxes(text))
    tags = [_Span(match[1], *match.span()) for match in _TAGS.finditer(text)]
    end_of_markup = max((span.end for span in boxes + tags), default=0)
    tail = _LETTER_OF_A_CHOICE.sub(r"(\1)", _NOISE.sub("", text[end_of_markup:]))
    values = _values(tail)
    # The answer is the first of these that exists: a labelled value after the last box or tag, that
    # box or tag itself, and the text's last value.
    if stated := _last_stated(tail, values, is_truncated, follows_an_answer=end_of_markup > 0):
        follows_a_box = boxes and boxes[-1].end == end_of_markup
        restated = follows_a_box and as_one_answer(boxes[-1].text, stated[0], text)
        return _merge_restatement([restated or stated[0], *stated[1:]], text)
    if tags and tags[-1].end == end_of_markup:
        tagged = [tag.text for tag in _last_cluster(tags, text)]
        return [answer for inner in tagged for answer in final_answers(inner, question=question)]
    if boxes:
        # A hedge may go on outside the box, as in "\boxed{17} or maybe 18".
        hedges = _joined_from(_Span("", 0, 0), values, tail)[1:]
        is_hedged = hedges and re.search(_ALTERNATIVE, tail[: hedges[0].start], re.IGNORECASE)
        return _merge_restatement(
            boxed_answers(text) + [span.text for span in hedges if is_hedged], text
        )
    if len(values) == 1 and values[0].text == tail.strip(" \n."):
        return [values[0].text]
    return [] if is_truncated else _merge_restatement(_last_unstated(tail, values, question), text)


def boxed_answers(text: str) -> list[str]:
    r"""Return the content of a text's last `\boxed{}`, and of any boxes given together with it.

    For example, `\boxed{2} and \boxed{3}` gives both, in that order.
    """
    return [box.text for box in _last_cluster(list(_boxes(text)), text)]


def formulas_in(text: str) -> list[str]:
    """Return every number and formula in a text."""
    return [value.text for value in _values(text)]


def _merge_restatement(answers: list[str], text: str) -> list[str]:
    """Merge two answers into one if the second only restates the first."""
    restated = len(answers) == 2 and as_one_answer(answers[0], answers[1], text)
    return [restated] if restated else answers


def _boxes(text: str) -> Iterator[_Span]:
    """Yield the outermost boxes that are not empty. An unclosed box is yielded with no text."""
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


def _last_cluster(spans: list[_Span], text: str) -> list[_Span]:
    """Return the last box or tag, preceded by the earlier ones that are given together with it.

    Two are given together if they are in the same clause, or if only punctuation or a word such as
    "or" stands between them.
    """
    first = len(spans) - 1
    while first > 0:
        gap = text[spans[first - 1].end : spans[first].start]
        is_joined = re.fullmatch(_FILLER, gap) or _JOINING_WORDS.fullmatch(gap)
        if (_SENTENCE_END.search(gap) or _CONSEQUENCE.search(gap)) and not is_joined:
            break
        first -= 1
    return spans[first:]


def _values(text: str) -> list[_Span]:
    """Return each number and formula in a text, with its position."""
    matches = re.finditer(_VALUE_OR_WORD, text)
    values = [_Span(match[0], *match.span()) for match in matches if match["value"]]
    return [value for value in values if re.search(r"[\w½⅓⅔¼¾∞]", value.text)]


def _last_stated(
    text: str, values: list[_Span], is_truncated: bool, follows_an_answer: bool
) -> list[str]:
    """Return the values that directly follow the last label, such as `Answer:`, that has any.

    Args:
        text: The part of the response after its last box or tag.
        values: The values in that text.
        is_truncated: Whether the response was cut off at the limit on its length.
        follows_an_answer: Whether a box or tag comes before this text.
    """
    index_at = {value.start: index for index, value in enumerate(values)}
    for label in reversed(list(_LABEL.finditer(text))):
        if (index := index_at.get(label.end())) is None:
            continue
        if follows_an_answer and _SUPPOSITION.search(text, label.start() - 200, label.start()):
            continue  # "If she ate 4, the answer is 16" does not replace an earlier answer.
        stated = _joined_from(values[index], values[index + 1 :], text)
        if is_truncated and not _SENTENCE_END.search(text, stated[-1].end):
            return [""]  # This answer replaces any earlier one, but it is unfinished.
        has_other_answer = follows_an_answer or stated[-1] != values[-1]
        if has_other_answer and _starts_the_working(label, stated[0]):
            return []
        return [span.text for span in stated]
    return []


def _starts_the_working(label: re.Match[str], value: _Span) -> bool:
    """Return whether a label opens the solution's steps, and does not state its result.

    Examples are "Answer: 16 - 3 = 13" and the heading "#### 1. Add".
    """
    line = label.string[value.start :].partition("\n")[0]
    is_heading = label[0].startswith("#") and re.match(r"\w+[.):] +\**[a-zA-Z]", line)
    is_calculation = re.match(r"[$(]*\d[^=]*=", value.text)
    is_sentence = re.match(rf"[a-zA-Z] +(?!{_REASON})[a-zA-Z]{{2}}", line)
    return bool(is_heading or is_calculation or is_sentence)


def _last_unstated(text: str, values: list[_Span], question: str) -> list[str]:
    """Return the final answer of a text that has no box, tag or labelled value.

    That is its last value that is not negated, with any that are listed together with it. If there
    is no such value, it is the words after the last label, or else the whole text.
    """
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
    while len(asserted) > 1 and _repeats_the_question(asserted[-1], asserted[-2], text, given):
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


def _repeats_the_question(value: _Span, previous: _Span, text: str, given: set[str]) -> bool:
    """Return whether a value only repeats a given number, as 3 does in "18 eggs in 3 days".

    `given` holds the numbers in the question, and `previous` is the value before this one.
    """
    gap = text[previous.end : value.start]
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
