"""Reads an answer that stands among other words: the last number, the last words, or an option's letter."""

import re
import unicodedata

from plaingrpo.rewards.finding import DOUBT
from plaingrpo.rewards.units import CHANGES_VALUE, CURRENCIES, SMALL_WORDS, UNIT, is_measure, unit_of
from plaingrpo.rewards.values import FORMULA_SIGN, NUMBER, Answer, parse, value_of

_CONTEXT = 120  # characters on each side of a number that are looked at

# Each of these, at the end of what comes before a number, makes it part of something larger, or a hedge.
_BEFORE = [
    r"[\^_{/<>≤≥≠±∛∜] ?",  # 10^7
    r"[<>!]= ?",  # x >= 7
    r"\S ?[-+*] ?",  # x - 7
    r"\\(?!approx)[a-z]+ ?\(? ?",  # \sin 7
    r"[a-zA-Z](?:\( ?)?",  # H7 and f(7
    r"\d[,;]? {0,2}",  # 6, 7
    r"\d[.:] ?",  # 10:7
    r"(?:\b(?:not|than|least|most|minus|root of|sqrt|power of)|n't)\W*",
    r"\b(?:sin|cos|tan|log|ln|exp|root|twice|half of|divided by|above|below|under) ",
    rf"\d[^\d\n.]{{0,60}}{DOUBT}[^\d\n.]{{0,30}}",  # 6 cats, or maybe 7
    r"\d%?,? (?:and|to|out of|times|plus|x) ",  # 6 to 7
    r"\d,? and [a-z] ?= ?",  # x = 6 and x = 7
    r"\d,? (?:with a )?remainder (?:of )?",  # 6 remainder 7
    r"\d (?:hours?|minutes?|feet|foot) (?:and )?",  # 2 hours and 7 minutes
    r"(?:\d%?,?|\b[b-z]|\bpi) over ",
]
_JOINED_BEFORE = re.compile(f"(?:{'|'.join(_BEFORE)})$")
_CURRENCY = re.compile(f" (?:{'|'.join(CURRENCIES.values())})")

# So does each of these at the start of what follows it, where that is no unit.
_AFTER = [
    r" ?[\^_\\±]",  # 7^2
    r" ?[-+*/] ?(?:[(\\]|[a-z]\b)",  # 7 + x
    r"[a-zA-Z(}]",  # 7x
    r" [b-z]\b(?!\.[a-z])",  # 7 x
    r" a(?! \w)\b",  # 7 a, but not 7 a day
    r" [BDEGHKMO-UXYZ]\b",  # a variable or a scale, as in 7 M. The other capitals are units, or "I"
    r"\+|\)!|!\S*\d",  # 7+ and (7)!
    r" ?[万亿千百]",  # Chinese scales
]
_JOINED_AFTER = re.compile("|".join(_AFTER))
_ENDLESS = ("...", "…")  # behind a decimal
_AND_A_FRACTION = re.compile(r"(?: \w+)? and (?:a|one|two|three) (?:half|third|quarter|fourth)")
_WORDS = re.compile(r"(?: ?[%°])?(?:[ (-]{0,2}[^\W\d_]+(?:_[23])?(?:/\w+)?)*+")

_SENTENCE_BREAK = re.compile(r"[.!?]\s|\n\s*\n")
_WORD_START = re.compile(r"(?<![^\s:])\S")
_WORD_BEFORE = re.compile(r"(?<![\\\w])([^\W\d]+) $")
# With one of these before them, a sentence's last words are a hedge, a denial or the end of a list.
_NOT_ASSERTED = re.compile(
    rf"(?i){DOUBT}|(?:not|n['’]t|\bnever|\bthan)\b|(?:,|\b(?:and|but|nor?))(?: an?| the)? $"
)

_PRAISE = r"(?:correct|right|answer|best|most (?:likely|accurate|appropriate)|only (?:correct|right))"
_LETTER = re.compile(rf"(?s)(?i:option |choice )?\(?([A-J])(?:\)|[.:] | - | is (?:the )?{_PRAISE}|\.?$)(.*)")
_ANOTHER_LETTER = re.compile(
    r"(?:\b(?:or|and|is) |[,/] ?)\(?[A-J]\b"  # or D
    r"|(?<![\w ])\(?[A-J][.):]"  # D) on a line of its own
    r"| \(?[A-J][):]| [A-J]\. "  # or within the line
)


def last_number(text: str) -> Answer | None:
    """The last number in plain prose, unless it is part of something larger or one of several."""
    numbers = [number for number in NUMBER.finditer(text) if not _is_power_of_unit(text, number.start())]
    if not numbers:
        return None
    number = numbers[-1]
    value = value_of(number)
    before = text[: number.start()][-_CONTEXT:].rpartition("\n")[2]
    after = text[number.end() :].partition("\n")[0]
    if value is None or _JOINED_BEFORE.search(_CURRENCY.sub("", before)) or _is_changed_by(after):
        return None
    if "." in number[0] and after.startswith(_ENDLESS):
        return None
    return Answer(value, unit_of(_start_of(after, _WORDS)))


def _is_power_of_unit(text: str, start: int) -> bool:
    """The 2 of cm_2."""
    return bool(re.fullmatch("[a-z]_", text[start - 2 : start]))


def _start_of(text: str, pattern: re.Pattern[str]) -> str:
    match = pattern.match(text)
    return match[0] if match else ""


def _is_changed_by(after: str) -> bool:
    """Whether what follows a number may make another value of it. What we cannot read, may."""
    next_words = after.partition(". ")[0].split()[:2]
    if CHANGES_VALUE.search(" ".join(next_words)) or _AND_A_FRACTION.match(after):
        return True
    if _start_of(after, UNIT):
        return False
    return bool(_JOINED_AFTER.match(after)) or _begins_with_unknown_sign(after.lstrip(" "))


def _begins_with_unknown_sign(text: str) -> bool:
    """A Greek letter, a sign such as ∞, ⅓ or ‰, or two letters that are no word and no unit, such as xy."""
    if re.match(r"[a-z]{2}\b", text):
        return text[:2] not in SMALL_WORDS and text[:2] != "sq" and not is_measure(text[:2])
    if not text or text[0].isascii() or text[0] in "→⇒≈":
        return False
    is_mathematical = unicodedata.category(text[0]) in ("Sm", "No")
    return is_mathematical or text[0] in "‰‱" or "GREEK" in unicodedata.name(text[0], "")


def ends_on(text: str, gold: str) -> bool:
    """Whether plain prose ends on these words, unless they are part of a longer name or one of several."""
    if FORMULA_SIGN.search(gold):  # In prose, it is unclear where a formula begins.
        return False
    for word in _WORD_START.finditer(text, max(0, len(text) - _CONTEXT)):
        ending = text[word.start() :]
        if parse(ending).value == gold:
            before = _SENTENCE_BREAK.split(text[: word.start()][-_CONTEXT:])[-1]
            return not _NOT_ASSERTED.search(before) and _stands_alone(before, ending, len(gold) == 1)
    return False


def _stands_alone(before: str, ending: str, is_letter: bool) -> bool:
    """The York of "New York" does not, nor the C of "vitamin C". `before` is the rest of the sentence."""
    previous = _WORD_BEFORE.search(before)
    if previous is None:
        return before.rstrip()[-1:] in ("", ":")
    word = previous[1]
    if word.casefold() in {*SMALL_WORDS, "in", "s", "option"}:  # The s is that of "it's".
        return True
    return not is_letter and not (word[0].isupper() and ending[0].isupper())


def option_letter(text: str) -> str | None:
    """The one option that a text picks, as in "(B)", "B: a fox" or "option B is right". In lower case."""
    found = _LETTER.match(text)
    if found is None or any(found[1] not in mention for mention in _ANOTHER_LETTER.findall(found[2])):
        return None
    return found[1].casefold()
