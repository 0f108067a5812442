"""Reading the many ways in which models and data sets write a number, with or without a unit."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

SCALES = {
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
# Each pattern matches the spellings of one unit. Any other word after a number is a mere label.
UNITS = (
    *("mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "km|kilomet(?:er|re)s?"),
    *("m|met(?:er|re)s?", "inch(?:es)?", "ft|foot|feet", "yd|yards?", "mi|miles?"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?"),
    *("m[lL]|millilit(?:er|re)s?", "L|lit(?:er|re)s?", "cents?", "dollars?"),
    *("s|sec|seconds?", "min|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?"),
)
FUNCTIONS = "sqrt|pi|sin|cos|tan|cot|log|ln|exp"
# A longer answer is only compared as text, since parsing it could take minutes.
LONGEST_FORMULA = 1000

# A decimal counts as a rounded value only if it has this many places and significant digits.
_ROUNDED_PLACES = 6
_ROUNDED_DIGITS = 4
# The relative error that a float gathers in a few operations, as in 0.1 + 0.2.
_FLOAT_ERROR = Fraction(1, 10**14)

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SYMBOLS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "·": r"\cdot ",
    "π": r"\pi ",
    "≈": r"\approx ",
    "∞": r"\infty ",
    "\N{UNION}": r"\cup ",
    "°": r"^\circ ",
    "~": " ",
    "½": " 1/2",
    "⅓": " 1/3",
    "⅔": " 2/3",
    "¼": " 1/4",
    "¾": " 3/4",
}
# These are applied in order. None of them changes what a formula means.
_REWRITES = (
    (r"(?<!\\)\\[()\[\]]|\\?[$€£¥₹]|\\(?:left|right|displaystyle)(?![a-zA-Z])", ""),
    (r"(?<=\\\\)\[[\d.]+(?:pt|mm|em|ex)\]|\\(?:text)?color\{\w+\}", ""),
    (r"(?:\\text)?\{,\}|,\\!\s*", ","),
    (r"(?<!\\)\\(?:[,;:! ]|q?quad)", " "),
    (r"\\[cdt]frac", r"\\frac"),
    (r"(?:^|(?<=\{))(\w+) ?\\over\b ?(\w+)(?=\}|$)", r"\\frac{\1}{\2}"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\degree", r"^\\circ "),
    (r"(?<=[a-z]{2}) squared\b", "^2"),
    (r"(?<=[a-z]{2}) cubed\b", "^3"),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"\\?%|\bper ?cent\b", r"\\%"),
    (r"\bnegative\s+", "-"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\s+", " "),
)
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|underline)"
    r" ?\{((?:[^{}]|\{[^{}]*\})*)\}"
)

_DIGITS = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d*)?|\.\d+)"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?:(?P<mantissa>{_DECIMAL})\ ?(?:\\times|\\cdot|[*x])\ ?)?
        10\ ?\^\ ?[{{(]?(?P<power>[-+]?\d{{1,3}})[}})]?
      | (?:(?P<whole>\d+)\ )?(?P<numerator>{_DIGITS})\.?\ ?[/:]\ ?(?P<denominator>-?{_DIGITS})
      | (?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}}))?
    )(?:\ (?P<scale>{"|".join(SCALES)}))?(?P<percent>\ ?\\%)?""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\frac ?(?:\{ ?(-?[\d,]+) ?\}|(\d)) ?(?:\{ ?(-?[\d,]+) ?\}|(\d))")
# These words change the value before them, so they are never dropped as a label.
_NO_LABEL = rf"(?:{FUNCTIONS}|{'|'.join(SCALES)}|or|and|not|squared|cubed|factorial)\b"
# One word of a label. A Greek or a lone small letter is a variable, unless it is a common unit.
_WORD = (
    rf"(?!{_NO_LABEL})(?:p\.m|(?![b-z]\b(?<![mgsh]))[^\W\d_\u0370-\u03ff]++)(?:['.-][a-z]+)*+\.?"
    r"(?: ?\^ ?\{?-?\d\}?)?"
)
_DEGREES = r"\^ ?\{? ?\\circ ?\}?"
# What may touch a number: an ordinal's ending, a metric unit, or a word in a script without spaces.
_SUFFIX = r"(?:st|nd|rd|th|[mck]?m|k?g)\b(?:\^\{?\d\}?)?|[^\W\x00-\u03ff]+"
# All that may follow a number without changing its value, once fonts are removed.
_LABEL = re.compile(
    rf"(?: ?{_DEGREES}|{_SUFFIX}| ?\\Omega| ?\\mu(?= ))?"
    rf"(?:(?:[ /]+| ?\\cdot +|(?<=s) and (?=[a-z]+s\b)){_WORD})*+ ?"
)
# Words may introduce a number, as in "Total: 18", or remark on it, as in "90 minutes (1.5 hours)".
_INTRODUCTION = r"^(?:[a-zA-Z' ]+(?::| is| are)|USD|Rs\.?) "
_REMARK = r" \((?:[a-zA-Z][a-z .]{3,}|(?:or )?[\d.]+ ?(?:[a-z]{3}[a-z ]*|\\%))\)$"
# A label within a formula, which can be told from a variable only by being set as text.
_TEXT_LABEL = re.compile(
    rf"(?<=[\w}})]) ?\\(?:text|mbox|mathrm) ?\{{ ?(?=[^{{}}]{{2}}|m)(?:{_WORD}[ /]?)+\}}"
    r"(?:\^\{?-?\d\}?)?"
)


class Number(NamedTuple):
    """A number as somebody wrote it."""

    value: Fraction
    """The value, without regard to a percent sign."""
    rounding_error: Fraction = Fraction(0)
    """How far the true value may be from it. This is 0 unless it is a long decimal."""
    is_percentage: bool = False
    is_reduced: bool = True
    """False for a fraction that still has a division to carry out, such as 36/2."""


def normalize(formula: str) -> str:
    """Remove what is only typography: math delimiters, spacing, currency signs and emphasis."""
    formula = formula.translate(str.maketrans(_SYMBOLS))
    formula = re.sub(
        "[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", formula
    )
    for pattern, replacement in _REWRITES:
        formula = re.sub(pattern, replacement, formula)
    return formula.lstrip(" *_").rstrip(" *_.,;")


def without_fonts(formula: str) -> str:
    r"""Replace `\text{...}`, `\mathbf{...}` and the like by what they hold."""
    for _ in range(2):  # They are often nested once, as in \textbf{\text{...}}.
        formula = _FONT.sub(r" \1 ", formula)
    return " ".join(formula.split())


def without_labels(formula: str) -> str:
    r"""Remove the units and labels that are set as text, as in `2\pi \text{ cm}^2`."""
    formula = _TEXT_LABEL.sub("", formula)
    return re.sub(rf"(?: (?:(?!{_NO_LABEL})[a-z]{{4,}}|[cmk]m|kg|ft)(?:\^\d)?)++\Z", "", formula)


def have_different_units(first: str, second: str) -> bool:
    """Return whether two numbers both name a unit that we know, or its power, and disagree."""
    found = zip(_units_and_powers(first), _units_and_powers(second), strict=True)
    return any(in_first and in_second and in_first != in_second for in_first, in_second in found)


def read_number(formula: str, bare_letters_are_units: bool = True) -> Number | None:
    """Read a normalized formula that is one number, or return None if it is anything else.

    A number is a whole number, a decimal, a fraction, a ratio, a mixed number or in scientific
    notation. A percent sign, a word such as `million`, and a unit or a label may follow it.

    Args:
        formula: The text to read.
        bare_letters_are_units: Whether `5 m` is five metres. If False, `m` is a variable unless
            it is set as text.
    """
    text = re.sub(f"{_INTRODUCTION}|{_REMARK}", "", without_fonts(formula))
    if re.fullmatch(r"[(\[{][^,]*[)\]}]", text):
        text = text[1:-1].strip()
    text = _LATEX_FRACTION.sub(_with_a_slash, text)
    text = " ".join(text.split()).replace("- -", "")
    number = _NUMBER.match(text)
    if number is None or not _LABEL.fullmatch(text, number.end()):
        return None
    if not bare_letters_are_units and re.search(r"(?<![a-zA-Z])[a-zA-Z](\^.*)?\Z", formula):
        return None
    return _value_of(number)


def _with_a_slash(fraction: re.Match[str]) -> str:
    numerator, denominator = filter(None, fraction.groups())
    return f" {numerator}/{denominator}"


def _value_of(number: re.Match[str]) -> Number | None:
    rounding_error = Fraction(0)
    is_reduced = True
    if number["numerator"]:
        numerator = int(_without_separators(number["numerator"]))
        denominator = int(_without_separators(number["denominator"]))
        if not denominator:
            return None
        value = int(number["whole"] or 0) + Fraction(numerator, denominator)
        is_reduced = math.gcd(numerator, denominator) == 1 and abs(denominator) > 1
    else:
        decimal = _without_separators(number["decimal"] or number["mantissa"] or "1")
        exponent = int(number["exponent"] or number["power"] or 0)
        value = Fraction(decimal) * Fraction(10) ** exponent
        places = len(decimal.partition(".")[2]) - exponent
        digits = len(decimal.replace(".", "").lstrip("0"))
        if places >= _ROUNDED_PLACES and digits >= _ROUNDED_DIGITS:
            rounding_error = max(Fraction(1, 2 * 10**places), value * _FLOAT_ERROR)
    value *= SCALES.get(number["scale"], 1) * (-1 if number["sign"] == "-" else 1)
    return Number(value, rounding_error, bool(number["percent"]), is_reduced)


def _without_separators(digits: str) -> str:
    return digits.replace(",", "").replace(" ", "")


def _units_and_powers(formula: str) -> tuple[set[str], set[str]]:
    text = without_fonts(formula)
    words = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]+", text)
    units = {unit for unit in UNITS for word in words if re.fullmatch(unit, word)}
    return units, set(re.findall(r"[a-zA-Z] ?\^ ?\{?-?([23])", text))
