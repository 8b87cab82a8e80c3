"""What stands right beside a boxed number can change it: the minus of -\\boxed{5}, or a unit behind it."""

import re

from plaingrpo.rewards.spelling import plain
from plaingrpo.rewards.units import CURRENCIES, SCALES, is_measure
from plaingrpo.rewards.values import NUMBER

_CONTEXT = 60  # characters on each side of the box that are looked at

_FORMULA_BEFORE = re.compile(r"(?:[-/√]|\^\{?|\\sqrt\{?|\\[dt]?frac\{(?:[^{}]*\}\{)?)$")
_FORMULA_AFTER = re.compile(r"\\(?:sqrt|pi)\b|\^|[*/] ?[\d\\]")
_DENIAL = re.compile(r"is (?:wrong|incorrect|not (?:correct|right))\b")
_WORDS = re.compile(r"[%°]?[a-zA-Z /]*(?:_[23])?")  # `plain` writes cm² as cm_2
_BEGINS_A_UNIT = re.compile(rf"[%°]|(?:square|sq|cubic|{'|'.join(CURRENCIES.values())}|{SCALES})\b")


def with_surroundings(before: str, boxed: str, after: str) -> str:
    """A boxed number with its unit, or "" if it is part of a formula or denied. Else the box as it is."""
    if not NUMBER.fullmatch(plain(boxed)):
        return boxed
    rest_of_line = after[:_CONTEXT].partition("\n")[0]
    following = plain(f"1 {rest_of_line}").removeprefix("1").lstrip()  # `plain` knows units by their number
    if _FORMULA_BEFORE.search(before[-_CONTEXT:]) or _FORMULA_AFTER.match(following):
        return ""
    if _DENIAL.match(following):
        return ""
    words = _WORDS.match(following)
    if words and _is_unit(words[0]):
        return f"{boxed} {words[0].replace('_', '^')}"
    return boxed


def _is_unit(words: str) -> bool:
    """Whether they begin with a measure, a currency or a scale. Any other word may just be prose."""
    first = re.split(r"[ /_]", words)[0]
    return bool(_BEGINS_A_UNIT.match(words)) or (is_measure(first) and first != "in")
