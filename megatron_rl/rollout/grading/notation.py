"""Parse the many ways in which models and data sets write a number, with or without a unit."""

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
# Each pattern matches the spellings of one unit. Any other word after a number, as in "18 eggs",
# is called a label here. Labels are ignored when answers are compared, but units must agree.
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
# A float can gather this much relative error in a few operations, as in 0.1 + 0.2.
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
      | (?:(?P<integer>\d+)\ )?(?P<numerator>{_DIGITS})\.?\ ?[/:]\ ?(?P<denominator>-?{_DIGITS})
      | (?P<decimal>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}}))?
    )(?:\ (?P<scale>{"|".join(SCALES)}))?(?P<percent>\ ?\\%)?""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\frac ?(?:\{ ?(-?[\d,]+) ?\}|(\d)) ?(?:\{ ?(-?[\d,]+) ?\}|(\d))")
# These words change the value before them, so they are never dropped as a label.
_NO_LABEL = rf"(?:{FUNCTIONS}|{'|'.join(SCALES)}|or|and|not|squared|cubed|factorial)\b"
# This matches one word of a label. A Greek letter or a single lowercase letter is a variable and
# does not match, unless it is a common unit.
_WORD = (
    rf"(?!{_NO_LABEL})(?:p\.m|(?![b-z]\b(?<![mgsh]))[^\W\d_\u0370-\u03ff]++)(?:['.-][a-z]+)*+\.?"
    r"(?: ?\^ ?\{?-?\d\}?)?"
)
_DEGREES = r"\^ ?\{? ?\\circ ?\}?"
# A suffix may follow a number without a space: an ordinal's ending, a metric unit, or a word in a
# script that has no spaces.
_SUFFIX = r"(?:st|nd|rd|th|[mck]?m|k?g)\b(?:\^\{?\d\}?)?|[^\W\x00-\u03ff]+"
# This matches all that may follow a number without changing its value, once fonts are removed.
_LABEL = re.compile(
    rf"(?: ?{_DEGREES}|{_SUFFIX}| ?\\Omega| ?\\mu(?= ))?"
    rf"(?:(?:[ /]+| ?\\cdot +|(?<=s) and (?=[a-z]+s\b)){_WORD})*+ ?"
)
# Words may introduce a number, as in "Total: 18", or remark on it, as in "90 minutes (1.5 hours)".
_INTRODUCTION = r"^(?:[a-zA-Z' ]+(?::| is| are)|USD|Rs\.?) "
_REMARK = r" \((?:[a-zA-Z][a-z .]{3,}|(?:or )?[\d.]+ ?(?:[a-z]{3}[a-z ]*|\\%))\)$"
# Within a formula, a label can be told from a variable only because it is set as text.
_TEXT_LABEL = re.compile(
    rf"(?<=[\w}})]) ?\\(?:text|mbox|mathrm) ?\{{ ?(?=[^{{}}]{{2}}|m)(?:{_WORD}[ /]?)+\}}"
    r"(?:\^\{?-?\d\}?)?"
)


class Number(NamedTuple):
    """A parsed number, with the facts about its notation that matter for grading."""

    value: Fraction
    """The value ignores any percent sign, so it is 25 for "25%"."""
    rounding_error: Fraction = Fraction(0)
    """The true value may differ from `value` by this much. It is 0 except for long decimals."""
    is_percentage: bool = False
    """This is True if a percent sign follows the number."""
    is_reduced: bool = True
    """This is False for a fraction that can still be simplified, such as 36/2."""


def normalize(formula: str) -> str:
    """Return a formula without its typography: math delimiters, currency signs and emphasis.

    Spacing is made uniform, and Unicode symbols such as π become their LaTeX commands.
    """
    formula = formula.translate(str.maketrans(_SYMBOLS))
    formula = re.sub(
        "[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", formula
    )
    for pattern, replacement in _REWRITES:
        formula = re.sub(pattern, replacement, formula)
    return formula.lstrip(" *_").rstrip(" *_.,;")


def without_fonts(formula: str) -> str:
    r"""Replace `\text{...}`, `\mathbf{...}` and other font commands by their content."""
    for _ in range(2):  # They are often nested once, as in \textbf{\text{...}}.
        formula = _FONT.sub(r" \1 ", formula)
    return " ".join(formula.split())


def without_labels(formula: str) -> str:
    r"""Remove units and descriptive words from a formula, so `2\pi \text{ cm}^2` gives `2\pi`."""
    formula = _TEXT_LABEL.sub("", formula)
    return re.sub(rf"(?: (?:(?!{_NO_LABEL})[a-z]{{4,}}|[cmk]m|kg|ft)(?:\^\d)?)++\Z", "", formula)


def have_different_units(first: str, second: str) -> bool:
    """Return whether two answers both name a known unit, or a power of one, and these differ.

    For example, "5 cm" and "5 m" differ, and so do "5 cm^2" and "5 cm^3". "5" and "5 cm" do not.
    """
    found = zip(_units_and_powers(first), _units_and_powers(second), strict=True)
    return any(in_first and in_second and in_first != in_second for in_first, in_second in found)


def read_number(formula: str, bare_letters_are_units: bool = True) -> Number | None:
    """Parse a formula that consists of one number, or return None if it is anything else.

    The number may be an integer, a decimal, a fraction, a ratio, a mixed number, or in scientific
    notation. A percent sign, a word such as `million`, and a unit or a label may follow it.

    Args:
        formula: The text, as `normalize` returns it.
        bare_letters_are_units: Whether `5 m` means five metres. If False, `m` is a variable unless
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
    """Build the `Number` for a match of `_NUMBER`. A zero denominator gives None."""
    rounding_error = Fraction(0)
    is_reduced = True
    if number["numerator"]:
        numerator = int(_without_separators(number["numerator"]))
        denominator = int(_without_separators(number["denominator"]))
        if not denominator:
            return None
        value = int(number["integer"] or 0) + Fraction(numerator, denominator)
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
    """Return the known units that a formula names, and the powers (2 or 3) on its letters."""
    text = without_fonts(formula)
    words = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]+", text)
    units = {unit for unit in UNITS for word in words if re.fullmatch(unit, word)}
    return units, set(re.findall(r"[a-zA-Z] ?\^ ?\{?-?([23])", text))
