"""What may follow a number without changing it, and whether two such units are the same."""

import re
from itertools import takewhile

Unit = tuple[str, ...]  # its words, each in one spelling: "miles per hour north" is ("mi/h", "north")

# The short words that can be told from a product of variables, even right behind a number.
ABBREVIATIONS = "mm|cm|km|mg|kg|ml|mL|ft|in|yd|mi|lb|lbs|oz|hr|hrs|min|sec|mph|am|pm|AM|PM|USD|st|nd|rd|th"
_POWER_AND_RATE = r"(?:_[23])?(?:/\w+)?"  # `plain` writes cm² as cm_2
_ATTACHED_WORD = rf"(?:{ABBREVIATIONS}|[a-z]{{5,}}){_POWER_AND_RATE}\b"
_SEPARATE_WORD = rf" (?:[a-z]{{3,}}|{ABBREVIATIONS}|[mgsLh]){_POWER_AND_RATE}\b"
# (?>...) never tries a word in a second way, so a long row of words costs no more than its length.
UNIT = re.compile(rf"(?: ?(?:%|° ?[CF]?))?(?:{_ATTACHED_WORD})?(?>{_SEPARATE_WORD})*")

# Words that look like units, but make another number of the one before them, or hedge it.
_OPERATIONS = "or|not|plus|minus|squared|cubed|factorial|sqrt|root|divided|multiplied|times [b-z]"
_FUNCTIONS = "sin|cos|tan|log|ln|exp"
_CONSTANTS = "pi|tau|phi|alpha|beta|gamma|delta|theta|lambda|sigma|omega|epsilon|infinity"
SCALES = "dozen|tens|hundreds?|thousands?|lakhs?|crores?|[a-z]+illions?|permille"
_ORDINALS = "third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth"
_FRACTIONS = rf"half|halves|(?:{_ORDINALS})s?(?![ -]grade)|repeating|recurring"
_DECIMALS = "point (?:zero|one|two|three|four|five|six|seven|eight|nine)"
CHANGES_VALUE = re.compile(
    rf"(?i)\b(?:{_OPERATIONS}|{_FUNCTIONS}|{_CONSTANTS}|{SCALES}|{_FRACTIONS}|{_DECIMALS})\b"
)

_MEASURES = {
    "nm": "nanometer nanometre",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "dm": "decimeter decimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "ha": "hectare",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram kilo",
    "oz": "ounce",
    "lb": "pound",
    "ml": "mL cc milliliter millilitre",
    "L": "l liter litre",
    "ns": "nanosecond",
    "ms": "millisecond",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "yr": "year",
    "mi/h": "mph",
    "km/h": "kph kmph",
    "°": "deg degree",
    "C": "celsius",
    "F": "fahrenheit",
    "am": "AM",
    "pm": "PM",
}
_SYMBOL_OF = {name: symbol for symbol, names in _MEASURES.items() for name in [symbol, *names.split()]}
CURRENCIES = {"\\$": "dollars", "€": "euros", "£": "pounds", "¢": "cents"}

# In prose, a unit ends before any of these.
SMALL_WORDS = frozenset(
    "a an and are as at be because but by do each for from go he I if is it me my no of on since so that the "
    "then to up us was we were when which with altogether left more overall remaining total".split()
)
_IN_ALL = r"\bin (?:all|total|the|an?|each|this|that|his|her|its|their)\b"  # this "in" is no inch


def is_measure(word: str) -> bool:
    """Whether a word names a length, mass, volume, time or the like. Other units, such as "pens", count."""
    return word in _SYMBOL_OF or word.casefold().removesuffix("s") in _SYMBOL_OF


def unit_of(text: str) -> Unit:
    """The words that follow a number, as a unit."""
    text = re.sub(_IN_ALL, "altogether", text)
    text = re.sub(r"\b(?:square|sq) (\w+)", r"\1_2", text)
    text = re.sub(r"\bcubic (\w+)", r"\1_3", text)
    text = re.sub(r"(?<=\w) (?:per |an? (?=hour|minute|second))", "/", text)
    text = text.replace("USD", "dollars")
    words = re.findall(r"[%°]|[\w/]+", text)
    return tuple(re.sub(r"[^\W\d_]+", _one_spelling, word) for word in words)


def _one_spelling(match: re.Match[str]) -> str:
    word = match[0]
    if word in _SYMBOL_OF:
        return _SYMBOL_OF[word]
    if word.casefold() in SMALL_WORDS:
        return word.casefold()
    if len(word) <= 2:  # a symbol, in which case counts: Mm is not mm
        return word
    word = word.casefold()
    stem = re.sub("y$", "i", word.rstrip("es"))  # the same for a singular and its plural
    return _SYMBOL_OF.get(word.removesuffix("s")) or _SYMBOL_OF.get(word) or stem


def units_agree(given: Unit, wanted: Unit, in_prose: bool) -> bool:
    """A unit may be missing on one side, but may not differ. In prose, more words may follow it."""
    if given == wanted or not given or not wanted:
        return True
    if not in_prose:
        return False
    words = list(takewhile(lambda word: word not in SMALL_WORDS, given))[: len(wanted)]
    if words and wanted[-1] not in _MEASURES and "/" not in wanted[-1]:
        words[-1] = words[-1].partition("/")[0]  # 5 pens per day are still pens, but 5 m/s is no length
    return not words or tuple(words) == wanted
