"""LaTeX, Markdown and Unicode have many ways to write the same thing. `plain` picks one.

A model may repeat anything, thousands of times. So no pattern in this folder looks far ahead from each of
many places: a search stops at the next place where the same pattern could start.
"""

import re
import unicodedata

from plaingrpo.rewards.units import ABBREVIATIONS, CURRENCIES

_SIGNS = {"\u2212": "-", "–": "-", "\u2011": "-", "×": "*", "·": "*", "÷": "/", "π": "\\pi ", "√": "\\sqrt "}
_FRACTIONS = {"½": " 1/2", "¼": " 1/4", "¾": " 3/4"}
_SPACES = {"\xa0": " ", "\u202f": " ", "\u2009": " "}
_EXPONENTS = {digit: f"^{n}" for n, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
_CHARACTERS = str.maketrans(_SIGNS | _FRACTIONS | _SPACES | _EXPONENTS)

_AMOUNT = r"([\d,.]*\d)(?![,.]?\d|/| [a-z]+illion| thousand)"
_TEXT_STYLE = r"\\(?:text(?:bf|rm|it|sf|tt)?|math(?:bf|rm|it)|mbox|operatorname)"
_ARGUMENT = r"\s*(?:\{([^{}]*)\}|(\w))"  # of a LaTeX command: {ab}, or one character
_LENGTH = rf"\b[a-z]{{3,}}|(?<![a-z])(?:{ABBREVIATIONS})|(?<=\d )m|(?<=\d  )m"

# Each is a pattern and its replacement. They apply in this order.
_NUMBERS = [
    (r"<<[^<>=\n]*=[^<>\n]*>>", ""),  # GSM8K's calculator notes, such as <<3+4=7>>
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3})", ","),  # 1{,}200 is 1,200
    (r"(?<!\d)(\d++)!(?=[$.,]|\\[)\]]| [a-z])", r"(\1)!"),  # this ! ends no sentence, so it is a factorial
]
_MONEY = [(rf"{re.escape(sign)} ?{_AMOUNT}(?: {name})?", rf"\1 {name}") for sign, name in CURRENCIES.items()]
_MONEY += [(rf"(?<=\d) ?{re.escape(sign)}", f" {name}") for sign, name in CURRENCIES.items()]
# A bare $ before a number is money, unless a later one on its line may close a formula.
_MONEY += [(rf"(?<![^\s(*-])\${_AMOUNT}(?: dollars)?(?![^\s.,)*])(?![^$\n]*\$)", r"\1 dollars")]
_STYLES = [
    (r"(?<!\\)\\(?:left|right|displaystyle)\b", ""),
    (r"(?<!\\)\\[!()\[\]]|\\?\$|[`€£]", ""),  # what opens and closes a formula, and money's other signs
    (r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~", " "),  # LaTeX's spaces
    (r"\^\s*(?:\\circ|\{\\circ\})|\\degree", "°"),
    (rf"{_TEXT_STYLE}\s*\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}", r" \1"),  # \text{a} is a
    (r"(?<![\w)*])(\*{1,2}|__)(?=[^\s*])((?:(?!__)[^*\n])+?)(?<=\S)\1(?![\w(*])", r"\2"),  # **a** is a
]
_FORMULAS = [
    (r"\\[dt]frac", r"\\frac"),
    (r"\\(?:times|cdot)\b", "*"),
    (r"\\%| per ?cent\b", "%"),
    (r"([\^_]|\\sqrt)\s*\{(-?\d+|\w)\}", r"\1{\2}"),  # x^ {2} is x^{2}
    (r"([\^_]|\\sqrt)\s*(-?\d+|[a-zA-Z])", r"\1{\2}"),  # and so is x^2
    (rf"\\frac{_ARGUMENT}{_ARGUMENT}", r"\\frac{\1\2}{\3\4}"),  # \frac12 is \frac{1}{2}
    (r"(?<=\d) ?(?=\\frac\{\d+\}\{\d+\})", " "),  # a mixed number has a space before its fraction
    (r"\\frac\{(-?[\d.]+)\}\{(-?[\d.]+)\}(?!\s*[\^_])", r"\1/\2"),  # \frac{1}{2} is 1/2
    (r"(?<=\d) ?[*x] ?10\^\{(-?\d+)\}", r"e\1"),  # 4 * 10^{5} is 4e5
    (rf"({_LENGTH})\^\{{([23])\}}", r"\1_\2"),  # cm^{2} is a unit, cm_2, and no power of the number
    (r"\b[Nn]egative (?=\d)", "-"),
    (r"[ \t]+", " "),
    (r"(?<=\d) ?([ap])\.m\.?", r" \1m"),  # 9 p.m. is 9 pm
]
_REWRITES = _NUMBERS + _MONEY + _STYLES + _FORMULAS


def plain(text: str) -> str:
    text = unicodedata.normalize("NFC", text).translate(_CHARACTERS)  # macOS stores accents apart
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()
