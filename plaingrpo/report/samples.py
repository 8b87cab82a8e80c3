"""The sampled groups that a report shows: a few from early, from the middle and from late in the run."""

import math
import statistics
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from plaingrpo import Json, UserError
from plaingrpo.console import fold_repeats
from plaingrpo.run_folder import log_files

# These bound the page's size, however long the run.
_GROUPS_READ = 64  # of a step
_GROUPS_SHOWN = 2
_COMPLETIONS = 8  # of a group
_TOKENS = 600  # of a completion, with its later turns
_MESSAGE_TOKENS = 30  # what an environment's message counts as

_BROKEN = "\ufffd"  # what a part of a character decodes to
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Piece(NamedTuple):
    """A token, or several that hold parts of one character."""

    text: str
    probability: float | None  # a replay may not know it
    advantage: float | None  # only if each token has its own


def samples_of(folder: Path) -> dict[str, list[Json]]:
    """The groups under each heading: from training, or from evaluation if the run has not trained."""
    rollouts = log_files.Rollouts(folder, "train")
    if not rollouts.offsets:
        rollouts = log_files.Rollouts(folder, "eval")
    steps = sorted(rollouts.offsets)
    if not steps:
        return {}

    tokenizer = _tokenizer(folder / "tokenizer.json")
    labels = {steps[len(steps) // 2]: "Middle", steps[-1]: "Late", steps[0]: "Early"}  # the last name wins
    samples = {}
    for step, label in sorted(labels.items()):
        groups = sorted(islice(rollouts.groups(step), _GROUPS_READ), key=_teaches_nothing)[:_GROUPS_SHOWN]
        for group in groups:
            group["prompt"] = fold_repeats(group["prompt"]) or str(group["prompt_ids"])
            group["shown"] = [_shown(turns, tokenizer) for turns in _rollouts(group)[:_COMPLETIONS]]
        samples[label] = groups
    return samples


def _tokenizer(file: Path) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(file)) if file.exists() else None
    except Exception as error:  # the library raises the base class
        raise UserError(
            f"{file} is damaged ({error}): copy the model's there, or delete it to see ids"
        ) from error


def _rollouts(group: Json) -> list[list[Json]]:
    return [log_files.turns_of(group, n) for n in range(len(group["completion_ids"]))]


def _teaches_nothing(group: Json) -> bool:
    """Advantages for each token may have a mean of 0, and still teach."""
    per_token = [turn.get("token_advantages", []) for turns in _rollouts(group) for turn in turns]
    return not any(map(any, [group["advantages"], *per_token]))


def _shown(turns: list[Json], tokenizer: Tokenizer | None) -> list[Json]:
    """The turns that there is room for, each with its `pieces`. The last one may be `shortened`."""
    shown = []
    room = _TOKENS
    for turn in turns:
        pieces = _pieces(turn, max(0, room), tokenizer)
        room -= len(turn["ids"])
        shown.append(turn | {"pieces": pieces, "shortened": room < 0})
        if room < 0:
            break
        room -= _MESSAGE_TOKENS
    return shown


def _pieces(turn: Json, room: int, tokenizer: Tokenizer | None) -> list[Piece]:
    """The first `room` tokens of a turn."""
    ids = turn["ids"][:room]
    logps = turn.get("logps")
    advantages = turn.get("token_advantages")
    pieces = []
    previous = 0  # where the piece before this one starts
    start = 0
    for end in range(1, len(ids) + 1):
        text = _text(ids[previous:start], ids[start:end], tokenizer) if tokenizer else ""
        may_go_on = end < len(ids) and end - start < _LONGEST_CHARACTER
        if text.endswith(_BROKEN) and may_go_on:
            continue
        probability = math.exp(min(0.0, sum(logps[start:end]))) if logps else None
        advantage = statistics.fmean(advantages[start:end]) if advantages else None
        pieces.append(Piece(text or f"[{ids[start]}]", probability, advantage))
        previous = start
        start = end
    return pieces


def _text(before: list[int], ids: list[int], tokenizer: Tokenizer) -> str:
    """The ids are decoded behind the piece before them, which keeps their leading space."""
    joined: str = tokenizer.decode(before + ids, skip_special_tokens=False)
    return joined.removeprefix(tokenizer.decode(before, skip_special_tokens=False))
