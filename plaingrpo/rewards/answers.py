"""Compares a final answer with a gold, as whole values. When in doubt, they differ."""

import json
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from plaingrpo import UserError
from plaingrpo.data.rows import Solution
from plaingrpo.rewards.finding import GAP, conclusion, marked, without_options
from plaingrpo.rewards.prose import ends_on, last_number, option_letter
from plaingrpo.rewards.spelling import plain
from plaingrpo.rewards.units import units_agree
from plaingrpo.rewards.values import Answer, parse

_GOLD_KEYS = ("target", "answer", "answers", "ground_truth", "text")
_PERCENT = ("%",)

UNCLEAR_LIST = (
    "is a list of texts, which could be one answer or several. If any one of them is right, name the column "
    "answers. If the reply must give them all, write them as one text, such as: a, b"
)


class InOrder(str):
    """The items of a list as text. Algebra would take them for a set."""


def golds(gold: Any, means_any: bool = False) -> list[str]:
    """The texts that are right for a row. A list means any of these only under the key "answers"."""
    if isinstance(gold, dict):
        for key in _GOLD_KEYS:
            if gold.get(key) is not None:
                return golds(gold[key], means_any or key == "answers")
    if isinstance(gold, (dict, bytes)):
        raise UserError(
            f"the answer {gold!r:.80} is not text, a number or a list of those: see --answer_column"
        )
    if not isinstance(gold, (list, tuple)):
        text = gold if isinstance(gold, str) else str(gold)  # A Solution stays one.
        return [text] if gold is not None and text.strip() else []
    has_texts = any(isinstance(item, (str, dict)) for item in gold)
    if means_any or len(gold) == 0 or (has_texts and len(gold) == 1):
        return [text for item in gold for text in golds(item)]
    if has_texts:
        raise UserError(f"the answer {gold!r:.80} {UNCLEAR_LIST}")
    whole = json.dumps(gold, default=str)
    return [InOrder(whole), InOrder(whole[1:-1])]


def gold_text(gold: str) -> str:
    """A gold's final answer. It is a worked solution only with a marker, or as prose in a solution column."""
    text = conclusion(gold)
    answers = marked(text).answers
    if len({parse(plain(answer)) for answer in answers}) == 1:
        return answers[0]
    if answers:
        return ", ".join(reversed(answers))  # several boxes, such as the roots of an equation
    words = re.findall(r"(?<![\\\w])[^\W\d]{2,} ", gold)
    number = last_number(plain(text)) if isinstance(gold, Solution) and len(words) >= 2 else None
    if number is None:
        return text
    return f"{number.value}%" if number.unit[:1] == _PERCENT else str(number.value)


@lru_cache(4096, typed=True)  # a group has one gold; `typed` tells a Solution from the same text
def parse_gold(gold: str) -> Answer:
    return parse(plain(gold_text(gold)))


def same(text: str, in_prose: bool, gold: Answer) -> bool:
    """Whether this final answer is the gold."""
    text = plain(text)
    prose = without_options(text)
    letter = option_letter(prose)
    if letter == gold.value:
        return True
    if GAP in text:  # The reply was cut off inside this answer, so 12 may be the start of 120.
        return False
    answer: Answer | None = parse(text)
    if in_prose and answer and isinstance(answer.value, str) and answer.value != gold.value:
        if isinstance(gold.value, str):
            picks_another = letter is not None and len(gold.value) == 1
            return not picks_another and ends_on(prose, gold.value)
        answer = last_number(prose)
    if answer is None or answer.value != gold.value:
        return False
    if answer.name and gold.name and answer.name != gold.name:
        return False
    return units_agree(answer.unit, gold.unit, in_prose) and not _percent_matters(answer, gold)


def _percent_matters(answer: Answer, gold: Answer) -> bool:
    """Golds often write 25 for 25%. But a bare number below 1 is a share: 0.25 is not 0.25%."""
    only_one_has_it = (answer.unit[:1] == _PERCENT) != (gold.unit[:1] == _PERCENT)
    return only_one_has_it and isinstance(gold.value, Fraction) and 0 < abs(gold.value) < 1
