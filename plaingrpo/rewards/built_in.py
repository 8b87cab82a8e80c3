"""The built-in rewards. Each follows TRL's convention, so your own reward can call them.

They take lists with an entry for each completion, and return a score for each: None if it has no answer
to check against. A completion is a string, or a list of messages of which the last is scored.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from plaingrpo import UserError
from plaingrpo.rewards.algebra import equal_expressions
from plaingrpo.rewards.answers import InOrder, gold_text, golds, parse_gold, same
from plaingrpo.rewards.countdown_rules import solves
from plaingrpo.rewards.finding import GAP, offered, thought_is_open

_Texts = Sequence[str] | None


def answer(
    completions: Sequence[Any],
    answer: Sequence[Any],
    prompt_texts: _Texts = None,
    finish_reasons: _Texts = None,
    **_: Any,
) -> list[float | None]:
    """The default: 1 if the final answer is the gold, in any usual spelling. It does no algebra."""
    return _score_each(_texts(completions, prompt_texts, finish_reasons), answer, _is_readable, _is_right)


def numeric(
    completions: Sequence[Any],
    answer: Sequence[Any],
    prompt_texts: _Texts = None,
    finish_reasons: _Texts = None,
    **_: Any,
) -> list[float | None]:
    """As `answer`, but None if the gold is not a number."""
    return _score_each(_texts(completions, prompt_texts, finish_reasons), answer, _is_number, _is_right)


def numeric_and_finished(
    completions: Sequence[Any],
    answer: Sequence[Any],
    finish_reasons: Sequence[str],
    prompt_texts: _Texts = None,
    **_: Any,
) -> list[float | None]:
    """As `numeric`, but 0 for a completion that was cut off, even after a marked answer."""
    pairs = zip(numeric(completions, answer, prompt_texts), finish_reasons, strict=True)
    return [0.0 if score and reason == "length" else score for score, reason in pairs]


def math(
    completions: Sequence[Any],
    answer: Sequence[Any],
    prompt_texts: _Texts = None,
    finish_reasons: _Texts = None,
    **_: Any,
) -> list[float | None]:
    """As `answer`, and also 1 for an equal expression, which the library math-verify decides."""
    if not find_spec("math_verify"):
        raise UserError("--reward math needs math-verify: pip install math-verify")
    return _score_each(_texts(completions, prompt_texts, finish_reasons), answer, _is_readable, _is_equal)


def exact(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion is the answer, apart from white space around them, whatever ended it."""
    return _score_each(_texts(completions), answer, bool, lambda text, gold: text.strip() == gold.strip())


def think_format(completions: Sequence[Any], prompt_texts: _Texts = None, **_: Any) -> list[float]:
    """1 for one <think>...</think> block at the start. The prompt may have opened it."""
    scores = []
    for text in _texts(completions, prompt_texts):
        opens_once = text.lstrip().startswith("<think>") and text.count("<think>") == 1
        scores.append(float(opens_once and "</think>" in text))
    return scores


def overlong(
    completion_ids: Sequence[Sequence[int]],
    max_completion_length: int,
    turn_lengths: Sequence[Sequence[int]] | None = None,
    **_: Any,
) -> list[float]:
    """DAPO's penalty: 0 up to four fifths of the length limit, then falling evenly to -1 at the limit.

    The limit is for each turn, so an episode gets the penalty of its longest.
    """
    lengths = map(max, turn_lengths) if turn_lengths else map(len, completion_ids)
    return [max(-1.0, min(0.0, 4 - 5 * length / max_completion_length)) for length in lengths]


def countdown(
    completions: Sequence[Any],
    nums: Sequence[Any],
    target: Sequence[Any],
    prompt_texts: _Texts = None,
    finish_reasons: _Texts = None,
    **_: Any,
) -> list[float]:
    """1 if the last equation reaches `target` with + - * /, using each of `nums` once. Nothing is run."""
    puzzles = zip(_texts(completions, prompt_texts, finish_reasons), nums, target, strict=True)
    return [float(solves(text, numbers, goal)) for text, numbers, goal in puzzles]


def _texts(
    completions: Sequence[Any], prompt_texts: _Texts = None, finish_reasons: _Texts = None
) -> list[str]:
    """Each one's text, with <think> in front if its prompt opened one, and a gap behind if it was cut off."""
    texts = []
    for n, completion in enumerate(completions):
        text = str(completion if isinstance(completion, str) else completion[-1]["content"])
        prompt = prompt_texts[n] if prompt_texts else ""
        text = f"<think>{text}" if thought_is_open(prompt) else text
        if finish_reasons and finish_reasons[n] == "length":
            text += GAP
        texts.append(text)
    return texts


def _score_each(
    texts: list[str],
    answers: Sequence[Any],
    is_usable: Callable[[str], bool],
    is_right: Callable[[str, str], bool],
) -> list[float | None]:
    """For each text, 1 if it is right by any of its usable golds, or None if it has none."""
    scores = []
    for text, answer in zip(texts, answers, strict=True):
        its_golds = list(filter(is_usable, golds(answer)))
        scores.append(float(any(is_right(text, gold) for gold in its_golds)) if its_golds else None)
    return scores


def _is_readable(gold: str) -> bool:
    """An empty box is not, for example."""
    return parse_gold(gold).value != ""


def _is_number(gold: str) -> bool:
    return isinstance(parse_gold(gold).value, Fraction)


def _is_right(reply: str, gold: str) -> bool:
    """A reply that offers several answers is right only if all of them are."""
    answers, in_prose = offered(reply)
    return all(same(text, in_prose, parse_gold(gold)) for text in answers)


def _is_equal(reply: str, gold: str) -> bool:
    if isinstance(gold, InOrder):
        return _is_right(reply, gold)
    answers, in_prose = offered(reply)
    unlike = [text for text in answers if not same(text, in_prose, parse_gold(gold))]
    return all(equal_expressions(gold_text(gold), text) for text in unlike)
