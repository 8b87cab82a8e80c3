"""The sampled groups that a report shows: a few from early, from the middle and from late in the run."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from plaingrpo import UserError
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


class Turn(NamedTuple):
    message: str | None  # from the environment, before this turn
    pieces: list[Piece]
    is_cut_off: bool


@dataclass
class Completion:
    reward: float | None
    advantage: float
    turns: list[Turn] = field(default_factory=list)
    is_shortened: bool = False


class Group(NamedTuple):
    prompt: str
    size: int
    completions: list[Completion]


class Moment(NamedTuple):
    label: str
    step: int
    groups: list[Group]


class Samples(NamedTuple):
    split: str
    moments: list[Moment]
    is_per_token: bool = False  # of the advantages


def samples_of(folder: Path) -> Samples:
    """From training, or from evaluation if the run has not trained."""
    split = "training"
    rollouts = log_files.Rollouts(folder, "train")
    if not rollouts.offsets:
        split = "evaluation"
        rollouts = log_files.Rollouts(folder, "eval")
    steps = sorted(rollouts.offsets)
    if not steps:
        return Samples(split, [])

    tokenizer = _tokenizer(folder / "tokenizer.json")
    labels = {steps[len(steps) // 2]: "Middle", steps[-1]: "Late", steps[0]: "Early"}  # the last name wins
    moments = []
    is_per_token = False
    for step, label in sorted(labels.items()):
        lines = sorted(islice(rollouts.groups(step), _GROUPS_READ), key=_teaches_nothing)
        moments.append(Moment(label, step, [_group(line, tokenizer) for line in lines[:_GROUPS_SHOWN]]))
        is_per_token |= any("token_advantages" in line for line in lines)
    return Samples(split, moments, is_per_token)


def _tokenizer(file: Path) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(file)) if file.exists() else None
    except Exception as error:  # the library raises the base class
        raise UserError(
            f"{file} is damaged ({error}): copy the model's there, or delete it to see ids"
        ) from error


def _teaches_nothing(line: dict[str, Any]) -> bool:
    per_token = list(line.get("token_advantages", []))  # these may have a mean of 0, and still teach
    for turns in line.get("later_turns", []):
        per_token += [turn.get("token_advantages", []) for turn in turns]
    return not any(line["advantages"]) and not any(map(any, per_token))


def _group(line: dict[str, Any], tokenizer: Tokenizer | None) -> Group:
    size = len(line["rewards"])
    prompt = fold_repeats(line["prompt"]) or str(line["prompt_ids"])
    return Group(prompt, size, [_completion(line, n, tokenizer) for n in range(min(size, _COMPLETIONS))])


def _completion(line: dict[str, Any], n: int, tokenizer: Tokenizer | None) -> Completion:
    first = {
        "ids": line["completion_ids"][n],
        "logps": line["logps"][n],
        "finish_reason": line["finish_reasons"][n],
    }
    if "token_advantages" in line:
        first["token_advantages"] = line["token_advantages"][n]
    later = line["later_turns"][n] if "later_turns" in line else []
    completion = Completion(line["rewards"][n], line["advantages"][n])
    room = _TOKENS
    for turn in [first, *later]:
        if "message" in turn:
            room = max(0, room - _MESSAGE_TOKENS)
        pieces = _pieces(turn, room, tokenizer)
        room -= len(turn["ids"])
        completion.is_shortened = room < 0
        is_cut_off = turn["finish_reason"] == "length" and not completion.is_shortened
        completion.turns.append(Turn(turn.get("message"), pieces, is_cut_off))
        if completion.is_shortened:
            break
    return completion


def _pieces(turn: dict[str, Any], room: int, tokenizer: Tokenizer | None) -> list[Piece]:
    """The first `room` tokens of a turn."""
    ids = turn["ids"][:room]
    logps = turn["logps"]
    advantages = turn.get("token_advantages")
    pieces = []
    start = 0
    for end in range(1, len(ids) + 1):
        text = _text(ids, start, end, tokenizer) if tokenizer else ""
        may_go_on = end < len(ids) and end - start < _LONGEST_CHARACTER
        if text.endswith(_BROKEN) and may_go_on:
            continue
        probability = math.exp(min(0.0, sum(logps[start:end]))) if logps else None
        advantage = statistics.fmean(advantages[start:end]) if advantages else None
        pieces.append(Piece(text or f"[{ids[start]}]", probability, advantage))
        start = end
    return pieces


def _text(ids: list[int], start: int, end: int, tokenizer: Tokenizer) -> str:
    """The text of ids[start:end]. It is decoded behind the token before it, which keeps its leading space."""
    previous = ids[max(0, start - 1) : start]
    before: str = tokenizer.decode(previous, skip_special_tokens=False)
    if _BROKEN in before:
        return str(tokenizer.decode(ids[start:end], skip_special_tokens=False))
    joined: str = tokenizer.decode(previous + ids[start:end], skip_special_tokens=False)
    return joined.removeprefix(before)
