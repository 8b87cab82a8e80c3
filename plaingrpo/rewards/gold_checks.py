"""Before training: can a built-in reward be earned on this data's own answers?"""

import re

from plaingrpo import UserError, rewards
from plaingrpo.console import excerpt
from plaingrpo.data.data import Data
from plaingrpo.data.rows import errors_at
from plaingrpo.rewards.answers import UNCLEAR_LIST, gold_text, golds
from plaingrpo.rewards.arguments import JUDGES, gold_of
from plaingrpo.rewards.functions import Function

_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2,} ")
_WORDS_IN_A_SENTENCE = 6
_LIST_OF_TEXTS = re.compile(r"""\[ *(['"]).*\1 *\]""")

_EUROPEAN_NUMBER = re.compile(r"-?\d+(?:\.\d{3})*(?:,\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:\.\d{3})+),(?:\d{1,2}|\d{4,})|-?0,\d+")


def check_golds(function: Function, data: Data, is_all_text: bool) -> None:
    """`is_all_text` holds for CSV, where a spreadsheet may have written numbers in its own way."""
    if function not in JUDGES:
        return
    rows_of: dict[str, list[int]] = {}  # Many rows have the same gold.
    for problem in data:
        with errors_at(f"{data.name}, row {problem.number}"):
            if function is rewards.countdown:
                rewards.countdown([""], [problem.row.get("nums")], [problem.row.get("target")])
            else:
                for text in golds(gold_of(problem)):
                    rows_of.setdefault(text, []).append(problem.number)
    if not rows_of or function is rewards.exact:
        return

    def about(text: str) -> str:
        return f"{data.name}, row {rows_of[text][0]}: the answer {excerpt(text)}"

    first = next(iter(rows_of))
    commas = [text for text in rows_of if _DECIMAL_COMMA.fullmatch(text.strip())]
    if is_all_text and commas and all(_EUROPEAN_NUMBER.fullmatch(text.strip()) for text in rows_of):
        raise UserError(
            f"{about(commas[0])} seems to have a decimal comma. Write decimals with a point, and lists with "
            "a space after each comma."
        )
    if is_all_text and all(map(_LIST_OF_TEXTS.fullmatch, rows_of)):
        raise UserError(f"{about(first)} {UNCLEAR_LIST}.")
    if all(function([""], [text], finish_reasons=["stop"]) == [None] for text in rows_of):
        raise UserError(
            f"{about(first)} is of no use to this reward, nor is any other. Set another --reward."
        )
    sentences = list(filter(_is_sentence, rows_of))
    if sum(len(rows_of[text]) for text in sentences) > sum(map(len, rows_of.values())) / 2:
        raise UserError(
            f"{about(sentences[0])} is a sentence, as most are, and a reply would have to match it word for "
            "word. If you mean that, use --reward exact. Otherwise set --answer_column, or a --reward."
        )


def _is_sentence(gold: str) -> bool:
    """A worked solution is none, if it ends in a short answer."""
    return _has_many_words(gold) and _has_many_words(gold_text(gold))


def _has_many_words(text: str) -> bool:
    return len(_WORD.findall(text)) >= _WORDS_IN_A_SENTENCE
