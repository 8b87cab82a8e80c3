"""Whether two expressions are equal, by the library math-verify.

The library is generous: it rounds, and it drops what it cannot read. So it is shown only plain mathematics,
with exact numbers.
"""

import atexit
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from fractions import Fraction
from functools import cache
from threading import get_ident

from plaingrpo import UserError
from plaingrpo.rewards import algebra_process
from plaingrpo.rewards.spelling import plain
from plaingrpo.rewards.units import Unit, is_measure, units_agree
from plaingrpo.rewards.values import parse

_SECONDS = 5  # for reading and comparing two expressions

_MISREAD = [
    r"[^\w\s\\{}()\[\]+\-*/^=<>,.|!&≤≥≠∞±∪]",  # any other sign: 4:30 would be a ratio, and 9% would be 9
    r"(?<![\\a-zA-Z{])(?:[a-zA-Z]{4}|or\b|not\b)",  # a word would be a product of letters
    r"\d_",  # the base of 7_8 would be dropped
    r"\\[lc]?dots|\.\.\.|\\approx|\\overline",  # and so would these
]
_IS_MISREAD = re.compile("|".join(_MISREAD))
_STYLED_UNIT = r"\\(?:text|mathrm|mbox) ?\{[^{}]*\}(?:\^\{?[23]\}?)?"  # \text{ cm}^2
_LAST_UNIT = re.compile(rf"(?:{_STYLED_UNIT}|\^\{{?\\circ\}}?|°|\\?%| (?P<word>[a-z]{{2,}}))$")


def equal_expressions(gold: str, answer: str) -> bool:
    gold, gold_unit = _without_unit(gold)
    answer, answer_unit = _without_unit(answer)
    if not units_agree(answer_unit, gold_unit, in_prose=False) or ("%" in answer_unit) != ("%" in gold_unit):
        return False
    return _reads_faithfully(plain(gold), plain(answer)) and _ask(gold, answer)


def _ask(gold: str, answer: str) -> bool:
    """The library's verdict. If its process ends without one, it ran out of time, and the answer is wrong."""
    process = _process_of(os.getpid(), get_ident())
    assert process.stdin and process.stdout
    verdict = ""
    try:
        print(json.dumps([gold, answer, _SECONDS]), file=process.stdin, flush=True)
        verdict = process.stdout.readline()
    except OSError as error:
        raise UserError("the process that runs math-verify was ended from outside") from error
    finally:  # After Ctrl-C too, or the next question would get this one's verdict.
        if not verdict:
            _end(process)
            _process_of.cache_clear()
    return verdict == "True\n"


@cache
def _process_of(parent: int, thread: int) -> subprocess.Popen[str]:
    """Only a process can be stopped in the middle of a calculation. Two threads cannot share one."""
    command = [sys.executable, "-P", algebra_process.__file__]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, encoding="utf-8")
    atexit.register(_end, process)
    assert process.stdout
    if process.stdout.readline() != "True\n":
        raise UserError('math-verify does not work here. To see why, run: python -c "import math_verify"')
    return process


def _end(process: subprocess.Popen[str]) -> None:
    with suppress(OSError), process:  # It closes the pipes.
        process.kill()


def _without_unit(text: str) -> tuple[str, Unit]:
    """The expression, and the unit at its end."""
    whole = parse(plain(text))
    if whole.unit:  # a plain number with a unit
        return str(whole.value), whole.unit
    text = text.replace("\\$", "").replace("$", "").strip().removesuffix(".")
    last = _LAST_UNIT.search(text)
    if last is None or (last["word"] and not is_measure(last["word"])):
        return text, ()
    quantity = parse(plain(f"1 {last[0]}"))
    if quantity.value != 1:  # as in \text{ million}
        return text, ()
    return text[: last.start()], quantity.unit


def _reads_faithfully(gold: str, answer: str) -> bool:
    """Whether the library would see all that tells these plain texts apart."""
    if not gold or not answer or _IS_MISREAD.search(gold) or _IS_MISREAD.search(answer):
        return False
    parsed_gold = parse(gold)
    parsed_answer = parse(answer)
    if isinstance(parsed_gold.value, Fraction) and isinstance(parsed_answer.value, Fraction):
        return False  # numbers need no algebra

    gold_letters = _letters(gold)
    if any(letter.swapcase() in gold_letters for letter in _letters(answer) - gold_letters):
        return False  # it ignores case
    if "," in gold and "," in answer and (gold[0] in "([") != (answer[0] in "(["):
        return False  # it takes the pair (1, 2) for the list 1, 2
    if "=" in str(parsed_gold.value) and "=" not in answer:
        return False  # it takes 7 for x + y = 7
    return "=" not in str(parsed_answer.value) or "=" in gold  # and the other way round


def _letters(text: str) -> set[str]:
    return set(re.sub(r"\\[a-zA-Z]+", "", text))
