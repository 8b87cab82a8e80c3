"""Held out means held out: a question that is evaluated is not trained on, by any route."""

import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

from plaingrpo import UserError
from plaingrpo.console import count, say
from plaingrpo.data.data import Data, Problem


class HeldOut:
    """The evaluated questions. `problem in held_out` says whether a problem asks one of them."""

    def __init__(self, held: list[Data], train: Data) -> None:
        held = [data for data in held if data.is_held_out]
        self.prompts = {problem.key() for data in held for problem in data}
        self._questions = {text for data in held for problem in data for text in _texts(problem)}
        for data in [*held, train] if held else []:
            self._questions -= _shared_texts(data, self._questions)

    def __contains__(self, problem: Problem) -> bool:
        if not self.prompts:
            return False
        return problem.key() in self.prompts or not self._questions.isdisjoint(_texts(problem))


def say_left_out(name: str, before: int, after: int) -> None:
    """Say how many rows of `name` were left out for their questions, and refuse if that was all of them."""
    if before and not after:
        raise UserError(
            f"every question of {name} is held out for evaluation, so none is left to train on. Evaluate on "
            "other questions. To score the training rows, give one file as --train_file and --eval_file."
        )
    if after < before:
        say(f"Left out {count(before - after, 'row')} of {name} whose question is evaluated.")


def _texts(problem: Problem) -> set[str]:
    """What the user says, whatever its spacing and letter case, with the pictures that it is about."""
    pictures = [picture.name for picture in problem.pictures]
    words = (unicodedata.normalize("NFC", text).casefold().split() for text in problem.asked)
    return {" ".join(pictures + said) for said in words if said}


def _shared_texts(problems: Iterable[Problem], among: set[str]) -> set[str]:
    """Texts that different problems share, such as a worked example or "Are you sure?", are no question.

    Two problems differ if their prompts do, and so does their answer or what else the user says.
    """
    shared = set()
    first: dict[str, Problem] = {}
    for problem in problems:
        for text in _texts(problem) & among:
            other = first.setdefault(text, problem)
            asks_the_same = other.answer == problem.answer and _texts(other) == _texts(problem)
            if other.key() != problem.key() and not asks_the_same:
                shared.add(text)
    return shared


def hold_out(data: Data, amount: float, seed: int, by_text: bool) -> tuple[Data, Data]:
    """Training and evaluation rows. Rows with the same prompt go to the same side.

    The choice follows the prompts' ids, or `by_text` the prompts before the chat template.
    """
    keys = [problem.key() for problem in data]
    if by_text:
        texts = {}  # one for each key, since different prompts may give the same ids
        for key, problem in zip(keys, data, strict=True):
            texts[key] = ascii((problem.prompt, [picture.name for picture in problem.pictures])).encode()
        keys = [texts[key] for key in keys]
    lots = [hashlib.sha256(b"%d " % seed + key).digest()[:8] for key in keys]
    wanted = max(1, round(amount * len(data))) if amount < 1 else int(amount)
    last_held = sorted(lots)[min(wanted, len(lots)) - 1]
    kept = [problem for problem, lot in zip(data, lots, strict=True) if lot > last_held]
    held = [problem for problem, lot in zip(data, lots, strict=True) if lot <= last_held]
    if not kept:
        raise UserError(f"--eval_holdout {amount:g} leaves none of the {len(data)} rows to train on")
    say(f"Held out {count(len(held), 'row')} for evaluation.")
    return replace(data, problems=kept), replace(data, problems=held)
