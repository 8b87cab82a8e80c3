"""Reads the logs, also while they are being written or after a crash."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from plaingrpo import Json, UserError
from plaingrpo.run_folder.run_file import read_run

_HEAD = re.compile(rb'\{"step": (?P<step>\d+), "mode": "(?P<mode>\w+)"')  # how we begin every line


# A later turn's keys, and the columns that hold the same for first turns.
_COLUMNS = {
    "ids": "completion_ids",
    "logps": "logps",
    "finish_reason": "finish_reasons",
    "token_advantages": "token_advantages",
}


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each whole line with its offset. The last line may still be unfinished."""
    if not path.exists():
        return
    with path.open("rb") as file:
        offset = 0
        for line in file:
            if line.endswith(b"\n") and line.strip():
                yield offset, line
            offset += len(line)


def _parse(path: Path, offset: int, line: bytes) -> Json:
    try:
        record = json.loads(line)
        return {"step": record["step"], "mode": record["mode"]} | dict(record)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged at byte {offset}: {error}") from error


def metrics(folder: Path, name: str = "metrics.jsonl") -> list[Json]:
    path = folder / name
    return [_parse(path, offset, line) for offset, line in _lines(path)]


def scored_since(folder: Path) -> int:
    """The first step whose scores are all from the run's present reward functions."""
    earlier = read_run(folder)["inputs"].get("earlier_functions")
    return earlier[-1]["until"] + 1 if earlier else 0


def comparable(folder: Path, name: str = "metrics.jsonl") -> list[Json]:
    """The records since the reward functions were last changed, since any metric may be a score."""
    since = scored_since(folder)
    return [record for record in metrics(folder, name) if record["step"] >= since]


def curves(folder: Path) -> list[Json]:
    """The records, with each update's own numbers in place of their means where the run has logged them."""
    updates = {record["step"]: record for record in comparable(folder, "updates.jsonl")}
    rest = [x for x in comparable(folder) if x["mode"] == "eval" or x["step"] not in updates]
    return rest + list(updates.values())


class Rollouts:
    """An index of rollouts.jsonl, which may be far too large to parse."""

    def __init__(self, folder: Path, mode: str) -> None:
        self._path = folder / "rollouts.jsonl"
        self.offsets: dict[int, list[int]] = {}  # of each step's lines
        for offset, line in _lines(self._path):
            step, its_mode = self._step_and_mode(offset, line)
            if its_mode == mode:
                self.offsets.setdefault(step, []).append(offset)

    def _step_and_mode(self, offset: int, line: bytes) -> tuple[int, str]:
        head = _HEAD.match(line)
        if head:
            return int(head["step"]), head["mode"].decode()
        record = _parse(self._path, offset, line)
        return int(record["step"]), record["mode"]

    def groups(self, step: int) -> Iterator[Json]:
        """A step's lines."""
        with self._path.open("rb") as file:
            for offset in self.offsets[step]:
                file.seek(offset)
                yield _parse(self._path, offset, file.readline())


def turns_of(group: Json, n: int) -> list[Json]:
    """The turns of a group's rollout n, all in one shape, and each with its whole `prompt_ids`.

    The first is stored in the group's columns. A later one's prompt is the turn before it and then its
    `message_ids`. It holds its own `prompt_ids` only in format 1, or if the program built them another way.
    """
    turns: list[Json] = [{"prompt_ids": group.get("prompt_ids")}]
    turns[0] |= {key: group[column][n] for key, column in _COLUMNS.items() if group.get(column)}
    later = group["later_turns"][n] if group.get("later_turns") else None
    for turn in later or []:
        before = turns[-1]
        prompt = turn.get("prompt_ids") or before["prompt_ids"] + before["ids"] + turn["message_ids"]
        turns.append(turn | {"prompt_ids": prompt})
    return turns
