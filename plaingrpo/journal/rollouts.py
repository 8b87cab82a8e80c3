"""Writes rollouts.jsonl: a line for each group. plaingrpo/run_folder/ reads it."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from plaingrpo import Json
from plaingrpo.collate import Batch, Completion, Rollout, groups_of, per_token
from plaingrpo.data.data import Data
from plaingrpo.run_folder import disk, json_values


class _Advantages(NamedTuple):
    """The advantages of one rollout."""

    mean: float | None
    of_tokens: list[list[float]]  # for each turn; empty unless the batch has them by token


def write_rollouts(folder: Path, head: Json, rollouts: list[Rollout], batch: Batch, data: Data) -> None:
    """Each line starts with `head`."""
    advantages = _advantages(rollouts, batch)
    lines = []
    for group in groups_of(rollouts):
        line = head | _line(group, [next(advantages) for _ in group], data)
        for picture in data[group[0].row].pictures:  # copied, so that a replay needs no data file
            name = f"images/{picture.name}"
            line.setdefault("images", []).append(name)
            if not (folder / name).exists():
                disk.write(folder / name, picture.content())
        lines.append(line)
    disk.append(folder / "rollouts.jsonl", lines)


def _advantages(rollouts: list[Rollout], batch: Batch) -> Iterator[_Advantages]:
    """Where they are [N, T], a rollout's own number is the mean over its trained tokens."""
    if batch.advantages.dim() == 1:
        for advantage in batch.advantages[batch.is_last_step].tolist():
            yield _Advantages(json_values.finite(advantage), [])
        return
    values = per_token(batch.advantages.detach(), batch.loss_mask, "advantages")
    start = 0
    for rollout in rollouts:
        turns = slice(start, start + len(rollout.turns))
        mean = values[turns].sum() / batch.loss_mask[turns].sum().clamp(min=1)
        of_tokens = [x[: len(turn.ids)] for x, turn in zip(values[turns], rollout.turns, strict=True)]
        yield _Advantages(json_values.finite(mean), json_values.finite(of_tokens))
        start = turns.stop


def _line(group: list[Rollout], advantages: list[_Advantages], data: Data) -> Json:
    first = [rollout.turns[0] for rollout in group]
    line: Json = {
        "row": group[0].row,
        "prompt": data.chat.decode(first[0].prompt_ids, special=True),
        "completions": [data.chat.decode(turn.ids) for turn in first],
        "rewards": [rollout.reward for rollout in group],
        "scores": [rollout.scores for rollout in group],
        "advantages": [x.mean for x in advantages],
        "finish_reasons": [turn.finish_reason for turn in first],
        "prompt_ids": first[0].prompt_ids,
        "completion_ids": [turn.ids for turn in first],
        "logps": [turn.logps for turn in first],
    }
    if advantages[0].of_tokens:
        line["token_advantages"] = [x.of_tokens[0] for x in advantages]
    if any(len(rollout.turns) > 1 for rollout in group):
        line["later_turns"] = [_later_turns(r, x, data) for r, x in zip(group, advantages, strict=True)]
    if any(rollout.extra for rollout in group):
        line["extra"] = [rollout.extra for rollout in group]
    return line


def _later_turns(rollout: Rollout, advantages: _Advantages, data: Data) -> list[Json]:
    turns = []
    for n, (before, turn) in enumerate(pairwise(rollout.turns), 1):
        stored = {
            "message": "\n".join(reply["content"] for reply in before.replies),
            "completion": data.chat.decode(turn.ids),
            **_prompt(before, turn),
            "ids": turn.ids,
            "logps": turn.logps,
            "finish_reason": turn.finish_reason,
        }
        if advantages.of_tokens:
            stored["token_advantages"] = advantages.of_tokens[n]
        turns.append(stored)
    return turns


def _prompt(before: Completion, turn: Completion) -> Json:
    """Only the ids that were added, or an episode would take the square of its turns to store."""
    history = before.prompt_ids + before.ids
    if turn.prompt_ids[: len(history)] == history:
        return {"message_ids": turn.prompt_ids[len(history) :]}
    return {"prompt_ids": turn.prompt_ids}
