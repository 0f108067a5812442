r"""Measure how often the `math` reward rejects a right answer, or accepts a wrong one.

    python tools/benchmarks/answer_sets.py gsm8k/test.jsonl math500/test.jsonl

Each file is JSON Lines. A row's reference answer is its `answer`, or the last \boxed{} of its
`solution`. The script writes every distinct reference in several equivalent spellings, and makes
wrong answers that are close to it. It then grades each of those inside several kinds of response.

A file of GSM8K's graded model solutions is used differently: its solutions are graded as they are,
and compared with its labels. `--show` prints every mistake.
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

# In these templates of responses, `@` stands for the final answer.
RESPONSES = (
    r"There are 7 steps. So the result is $\boxed{@}$.",
    "<think>Perhaps \\boxed{7777}.</think>\n\\[\n\\boxed{@}\n\\]",
    "There are 7 steps. <answer>@</answer>",
    "There are 7 steps. Answer: @",
    "There are 7 steps.\n\n**Final answer:** $@$",
    "There are 7 steps.\n#### @",
    r"After 7 steps, we arrive at \(@\).",
)
# These responses mention the right answer, `@`, but do not commit to it. `?` is a wrong answer.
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
    """A response, its reference answer, and whether the reward should accept the response."""

    response: str
    reference: str
    is_right: bool


def reference_answer(row: dict[str, Any]) -> str:
    """Return a data row's reference answer, without the worked solution around it."""
    if "answer" in row:
        return str(row["answer"]).rpartition("####")[2].strip()
    text = row["solution"].rpartition(r"\boxed{")[2]
    depth = 1
    for index, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return text[:index].replace("$", "").strip()
    raise ValueError(f"the solution has no closed box: {row['solution'][-80:]!r}")


def parse_number(reference: str) -> Decimal | None:
    """Return the value of a reference answer that is an integer or a decimal, or else None."""
    text = re.sub(r",(\\! ?)?(?=\d{3})|\\\$", "", reference)
    return Decimal(text) if DECIMAL.fullmatch(text) else None


def spellings_of_number(number: Decimal) -> Iterator[str]:
    """Yield equivalent ways to write a number, such as with commas, a unit or a dollar sign."""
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


def right_answers(reference: str) -> Iterator[str]:
    """Yield a reference answer, and other spellings of it that the reward should accept."""
    yield reference
    if (number := parse_number(reference)) is not None:
        yield from spellings_of_number(number)
        return
    yield reference.replace(r"\frac", r"\dfrac")
    yield reference.replace(r"\left", "").replace(r"\right", "")
    yield re.sub(r"\^\{?\\circ\}?| ?\\(text|mbox)\{ [a-z]+\}(\^2)?$", "", reference)
    yield re.sub(r" ?([-+=]) ?", r"\1", reference)
    if fraction := FRACTION.fullmatch(reference):
        sign, numerator, denominator = fraction.groups()
        yield f"{sign}{numerator}/{denominator}"
        yield rf"\frac{{{sign}{numerator}}}{{{denominator}}}"
        yield f"{sign}{int(numerator) / int(denominator):.10g}"


def near_misses(reference: str) -> Iterator[str]:
    """Yield answers that the reward should reject: near misses, and unevaluated arithmetic."""
    if (number := parse_number(reference)) is not None:
        last_place = Decimal(1).scaleb(int(number.as_tuple().exponent))
        yield from spellings_of_number(number + last_place)
        plain = format(number, "f")
        if number:
            yield from (format(wrong, "f") for wrong in (-number, number * 10, number / 10))
            yield from (f"{plain} million", rf"{plain}\pi", f"{plain}t")
        if -5 < number.adjusted() < 10:
            yield from (f"{number - 3:f}+3", rf"\frac{{{number * 2:f}}}{{2}}")
        return
    if numbers := list(re.finditer(r"\d+", reference)):
        digits = numbers[-1]
        yield reference[: digits.start()] + str(int(digits[0]) + 1) + reference[digits.end() :]
    if "+" in reference:
        yield reference.replace("+", "-", 1)
    if fraction := FRACTION.fullmatch(reference):
        sign, numerator, denominator = fraction.groups()
        yield rf"{sign}\frac{{{denominator}}}{{{numerator}}}"
        yield rf"{sign}\frac{{{int(numerator) - 1}+1}}{{{denominator}}}"


def make_cases(rows: list[dict[str, Any]]) -> Iterator[Case]:
    """Yield the responses to grade for a file's rows, each with the verdict that it should get."""
    if "ground_truth" in rows[0]:
        for row in rows:
            reference = row["ground_truth"].rpartition("A:")[2].strip()
            for graded in (value for value in row.values() if isinstance(value, dict)):
                yield Case(graded["solution"], reference, graded["is_correct"])
        return
    for reference in dict.fromkeys(map(reference_answer, rows)):
        for is_right, answers in (
            (True, right_answers(reference)),
            (False, near_misses(reference)),
        ):
            for answer in dict.fromkeys(answers):
                for response in RESPONSES:
                    yield Case(response.replace("@", answer), reference, is_right)
        for response in WRONG_RESPONSES:
            yield Case(response.replace("?", "7777").replace("@", reference), reference, False)


def main() -> None:
    """Grade the cases of each file on the command line, and print both counts of mistakes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--show", action="store_true", help="print each mistake")
    arguments = parser.parse_args()
    for path in arguments.files:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        graded: Counter[bool] = Counter()
        mistakes: Counter[bool] = Counter()
        started = time.process_time()
        for case in make_cases(rows):
            graded[case.is_right] += 1
            if math([case.response], [case.reference]) != [case.is_right]:
                mistakes[case.is_right] += 1
                if arguments.show:
                    print("rejected" if case.is_right else "accepted", case[:2])
        print(
            f"{path}: {len(rows)} rows, "
            f"rejected {mistakes[True]} of {graded[True]} right responses, "
            f"accepted {mistakes[False]} of {graded[False]} wrong ones, "
            f"in {time.process_time() - started:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
