"""Reads all of a plain text as one answer: a number with its unit, or else text."""

import re
from fractions import Fraction
from typing import NamedTuple

from plaingrpo.rewards.units import CHANGES_VALUE, UNIT, Unit, is_measure, unit_of


class Answer(NamedTuple):
    value: Fraction | str  # a number, or text in one spelling
    unit: Unit = ()
    name: str = ""  # the x of "x = 5"


_WITH_COMMAS = r"[1-9]\d{0,2}(?:,\d{3})+"  # 1,200
_WITH_SPACES = r"[1-9]\d{0,2}(?: \d{3})+(?![,./]\d)"  # 1 200
_DECIMAL = rf"(?:{_WITH_COMMAS}|{_WITH_SPACES}|\d+)(?!\d)(?:\.\d+)?|(?<![\w.])\.\d+"
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)\]}])-)?"  # a minus behind a letter, a digit or a bracket is not a sign
    r"(?:(?P<whole>\d+) (?=\d+/\d))?"  # the 3 of 3 1/4
    rf"(?P<top>(?:{_DECIMAL})(?:[eE][-+]?\d+)?)"
    rf"(?: ?/ ?(?P<bottom>-?(?:{_DECIMAL})))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
# Larger numbers are too costly to write out, and stay text.
_LONGEST_NUMBER = 400  # characters
_HUGE_EXPONENT = re.compile(r"[eE][-+]?\d{4}")

_NAMED = re.compile(r"([a-zA-Z](?:_\{\w+\})?) ?= ?([^=]+)")  # x = 7
_WORKED_OUT = re.compile(r"[-+*/()\d. ]+= ?([^=]+)")  # 3 + 4 = 7
_REMARK = re.compile(r"(?<=\d) ?\(([a-z][a-z /]+)\)$")  # 12 (pens)
_QUOTED = re.compile(r"""["'“](.*?)\.?["'”]""")
FORMULA_SIGN = re.compile(r"[\\^_+*/=<>]")


def value_of(number: re.Match[str]) -> Fraction | None:
    """The value of a match of NUMBER, if it has one."""
    if len(number[0]) > _LONGEST_NUMBER or _HUGE_EXPONENT.search(number[0]):
        return None
    whole = _fraction(number["whole"] or "0")
    top = _fraction(number["top"])
    bottom = _fraction(number["bottom"] or "1")
    if bottom == 0:
        return None
    value = (whole + top / bottom) * _SCALES.get(number["scale"], 1)
    return -value if number["sign"] else value


def _fraction(digits: str) -> Fraction:
    return Fraction(digits.replace(",", "").replace(" ", ""))


def parse(text: str) -> Answer:
    """All of a plain text as one answer."""
    text = text.lstrip(" \n*").rstrip(" \n").removesuffix("**")  # bold may begin before the answer does
    text = text.strip().removesuffix(".").strip()
    name = ""
    named = _NAMED.fullmatch(text)
    worked_out = _WORKED_OUT.fullmatch(text)
    if named:
        name = named[1]
        text = named[2]
    elif worked_out:
        text = worked_out[1]
    answer = _as_number(text) or Answer(_as_text(text))
    return answer._replace(name=name)


def _as_number(text: str) -> Answer | None:
    text = re.sub(r"^\(([^(),]*)\)$", r"\1", text)  # (7)
    text = re.sub(r"^\+|(?<=^-) ", "", text)  # +7 and - 7
    text = _REMARK.sub(_remark_as_unit, text).strip()
    number = NUMBER.match(text)
    if number is None:
        return None
    value = value_of(number)
    rest = text[number.end() :]
    if value is None or not UNIT.fullmatch(rest) or CHANGES_VALUE.search(rest):
        return None
    return Answer(value, unit_of(rest))


def _remark_as_unit(remark: re.Match[str]) -> str:
    """A remark that only says what was counted is left out. "5 (km)" and "5 (squared)" say more."""
    words = remark[1]
    if len(words) <= 2 or CHANGES_VALUE.search(words) or any(map(is_measure, words.split())):
        return f" {words}"
    return ""


def _as_text(text: str) -> str:
    if not FORMULA_SIGN.search(text):
        text = _as_words(text)
    text = re.sub(r"\((\d+)\)!", r"\1!", text)  # `plain` may have put a factorial's number in brackets
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text)  # only a space between two digits counts


def _as_words(text: str) -> str:
    """Without quotes, an exclamation mark, capitals or an article. But n!, 5' and 5 MW stay as they are."""
    quoted = _QUOTED.fullmatch(text)
    if quoted:
        text = quoted[1]
    if re.search(r"[^\W\d]{2}", text.rstrip("!")[-2:]):
        text = text.rstrip("!")
    pieces = re.split(r"(\d ?[a-zA-Z]{1,2}\b)", text)  # every second one is a symbol behind a number
    pieces[::2] = [piece.casefold() for piece in pieces[::2]]
    text = "".join(pieces).removeprefix("the ")
    return re.sub(r"^\((\w)\)$", r"\1", text)  # (c)
