r"""Measure how often the `math` reward refuses a right answer, and how often it pays a wrong one.

    python tools/benchmarks/answer_sets.py gsm8k/test.jsonl math500/test.jsonl

Each file is JSON Lines with the key in `answer`, or in the last box of `solution`. Every distinct
key is written in each spelling below, and so are near misses of it. Each of those is then put in
each kind of response. A file of GSM8K's graded model solutions is graded as it is instead.
`--show` prints the mistakes.
"""

import argparse
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from megatron_rl.rollout.builtin_rewards import math

# `@` stands for the answer.
RESPONSES = (
    r"There are 7 steps. So the result is $\boxed{@}$.",
    "<think>Perhaps \\boxed{7777}.</think>\n\\[\n\\boxed{@}\n\\]",
    "There are 7 steps. <answer>@</answer>",
    "There are 7 steps. Answer: @",
    "There are 7 steps.\n\n**Final answer:** $@$",
    "There are 7 steps.\n#### @",
    r"After 7 steps, we arrive at \(@\).",
)
# The right answer is in these, and is not their final answer. `?` stands for a wrong one.
WRONG_RESPONSES = (
    r"It is $\boxed{?}$ or $\boxed{@}$.",
    r"It is $\boxed{@}$ or maybe $?$.",
    r"The answer is $@$ or $?$.",
    r"It is $\boxed{@}$. No, that is a mistake. The answer is $?$.",
    r"<think>It is $\boxed{@}$, but let me check",
    r"<|channel|>analysis<|message|>It is $\boxed{@}$, but let me check",
)
DECIMAL = re.compile(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?")
FRACTION = re.compile(r"(-?)\\d?frac\{(\d+)\}\{(\d+)\}")


class Case(NamedTuple):
    """A response, and whether it should be paid."""

    response: str
    key: str
    is_right: bool


def key_of(row: dict[str, Any]) -> str:
    """Return a row's answer, without the solution around it."""
    if "answer" in row:
        return str(row["answer"]).rpartition("####")[2].strip()
    text = row["solution"].rpartition(r"\boxed{")[2]
    depth = 1
    for index, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return text[:index].replace("$", "").strip()
    raise ValueError(f"the solution has no closed box: {row['solution'][-80:]!r}")


def number_in(key: str) -> Decimal | None:
    """Return the value of a key that is a whole number or a decimal."""
    text = re.sub(r",(\\! ?)?(?=\d{3})|\\\$", "", key)
    return Decimal(text) if DECIMAL.fullmatch(text) else None


def spellings_of_number(number: Decimal) -> Iterator[str]:
    """Yield the ways in which models write a number."""
    plain = format(number, "f")
    if not -5 < number.adjusted() < 10:
        mantissa, exponent = format(number.normalize(), "e").split("e")
        plain = rf"{mantissa} \times 10^{{{int(exponent)}}}"
        yield f"{mantissa}e{int(exponent)}"
    else:
        grouped = format(number, ",f")
        yield from (grouped, grouped.replace(",", "{,}"), grouped.replace(",", r"\,"))
        yield plain + ("0" if "." in plain else ".00")
        yield re.sub(r"^0\.", ".", plain)
        yield rf"\${grouped}"
        yield rf"{plain}\%"
    yield from (plain, f"x = {plain}", rf"{plain} \text{{ units}}", rf"\mathbf{{{plain}}}")


def right_answers(key: str) -> Iterator[str]:
    """Yield spellings of the key."""
    yield key
    if (number := number_in(key)) is not None:
        yield from spellings_of_number(number)
        return
    yield key.replace(r"\frac", r"\dfrac")
    yield key.replace(r"\left", "").replace(r"\right", "")
    yield re.sub(r"\^\{?\\circ\}?| ?\\(text|mbox)\{ [a-z]+\}(\^2)?$", "", key)
    yield re.sub(r" ?([-+=]) ?", r"\1", key)
    if fraction := FRACTION.fullmatch(key):
        sign, numerator, denominator = fraction.groups()
        yield f"{sign}{numerator}/{denominator}"
        yield rf"\frac{{{sign}{numerator}}}{{{denominator}}}"
        yield f"{sign}{int(numerator) / int(denominator):.10g}"


def near_misses(key: str) -> Iterator[str]:
    """Yield wrong answers that are close to the key, and arithmetic that is not worked out."""
    if (number := number_in(key)) is not None:
        last_place = Decimal(1).scaleb(int(number.as_tuple().exponent))
        yield from spellings_of_number(number + last_place)
        plain = format(number, "f")
        if number:
            yield from (format(wrong, "f") for wrong in (-number, number * 10, number / 10))
            yield from (f"{plain} million", rf"{plain}\pi", f"{plain}t")
        if -5 < number.adjusted() < 10:
            yield from (f"{number - 3:f}+3", rf"\frac{{{number * 2:f}}}{{2}}")
        return
    for digits in list(re.finditer(r"\d+", key))[-1:]:
        yield f"{key[: digits.start()]}{int(digits[0]) + 1}{key[digits.end() :]}"
    if "+" in key:
        yield key.replace("+", "-", 1)
    if fraction := FRACTION.fullmatch(key):
        sign, numerator, denominator = fraction.groups()
        yield rf"{sign}\frac{{{denominator}}}{{{numerator}}}"
        yield rf"{sign}\frac{{{int(numerator) - 1}+1}}{{{denominator}}}"


def cases_of(rows: list[dict[str, Any]]) -> Iterator[Case]:
    """Yield the responses to grade for a file's rows."""
    if "ground_truth" in rows[0]:
        for row in rows:
            key = row["ground_truth"].rpartition("A:")[2].strip()
            for graded in (value for value in row.values() if isinstance(value, dict)):
                yield Case(graded["solution"], key, graded["is_correct"])
        return
    for key in dict.fromkeys(map(key_of, rows)):
        for is_right, answers in ((True, right_answers(key)), (False, near_misses(key))):
            for answer in dict.fromkeys(answers):
                for response in RESPONSES:
                    yield Case(response.replace("@", answer), key, is_right)
        for response in WRONG_RESPONSES:
            yield Case(response.replace("?", "7777").replace("@", key), key, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--show", action="store_true", help="print each mistake")
    arguments = parser.parse_args()
    for path in arguments.files:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        graded: Counter[bool] = Counter()
        mistakes: Counter[bool] = Counter()
        started = time.process_time()
        for case in cases_of(rows):
            graded[case.is_right] += 1
            if math([case.response], [case.key]) != [case.is_right]:
                mistakes[case.is_right] += 1
                if arguments.show:
                    print("refused" if case.is_right else "paid", case[:2])
        print(
            f"{path}: {len(rows)} rows, "
            f"refused {mistakes[True]} of {graded[True]} right responses, "
            f"paid {mistakes[False]} of {graded[False]} wrong ones, "
            f"in {time.process_time() - started:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
