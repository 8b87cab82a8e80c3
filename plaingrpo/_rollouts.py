"""The record of one attempt at a prompt: as an object, as a training batch, and in rollouts.jsonl."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from plaingrpo import UserError
from plaingrpo._chat import Chat
from plaingrpo._console import count, say
from plaingrpo._data import Data, Loader
from plaingrpo._files import read_rows
from plaingrpo.collate import Batch
from plaingrpo.sampler import Completion


@dataclass
class Rollout:
    row: int  # of the data
    index: int  # within its group
    turns: list[Completion] = field(default_factory=list)  # one, unless it is an episode
    messages: list[dict[str, Any]] = field(default_factory=list)  # the turns as text, and the replies to them
    reward: float | None = None  # the weighted sum of the scores
    scores: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from a reward's log_metric
    extra: dict[str, Any] = field(default_factory=dict)  # from a reward's log_extra


def groups_of(rollouts: list[Rollout]) -> list[list[Rollout]]:
    return [list(group) for _, group in groupby(rollouts, lambda rollout: rollout.row)]


def to_batch(rollouts: list[Rollout], data: Data, mask_truncated: bool) -> Batch:
    """A row for each turn. Advantages and weights are yet to be worked out."""
    rows = [(rollout, turn) for rollout in rollouts for turn in rollout.turns]
    N, T = len(rows), max(len(turn.ids) for _, turn in rows)
    data.keep_pixels(rollout.row for rollout in rollouts)
    images = [data.pixels(rollout.row) for rollout, _ in rows]
    last = [turn is rollout.turns[-1] for rollout, turn in rows]
    trained = [
        [0 if mask_truncated and turn.finish_reason == "length" else len(turn.ids)] for _, turn in rows
    ]
    rewards = [
        r.reward if end and r.reward is not None else math.nan for (r, _), end in zip(rows, last, strict=True)
    ]
    return Batch(
        prompt_ids=[turn.prompt_ids for _, turn in rows],
        completion_ids=[turn.ids for _, turn in rows],
        pixel_values=[pixels for pixels, _ in images],
        image_grid_thw=[grid for _, grid in images],
        loss_mask=torch.arange(T) < torch.tensor(trained),
        sampler_logps=torch.tensor(
            [turn.logps + [math.nan] * (T - len(turn.logps)) for _, turn in rows], dtype=torch.float64
        ),
        old_logps=torch.full((N, T), math.nan, dtype=torch.float64),
        ref_logps=torch.full((N, T), math.nan, dtype=torch.float64),
        is_last_step=torch.tensor(last),
        rewards=torch.tensor(rewards, dtype=torch.float64),
        advantages=torch.zeros(N, dtype=torch.float64),
        weights=torch.zeros(N, dtype=torch.float64),
        uids=[str(rollout.row) for rollout, _ in rows],
        trajectory_ids=[f"{rollout.row}.{rollout.index}" for rollout, _ in rows],
    )


def to_lines(rollouts: list[Rollout], batch: Batch, data: Data, chat: Chat) -> Iterator[dict[str, Any]]:
    """A line of rollouts.jsonl for each group."""
    advantages = iter(batch.advantages[batch.is_last_step].tolist())
    for group in groups_of(rollouts):
        row, first = group[0].row, [rollout.turns[0] for rollout in group]
        line: dict[str, Any] = {
            "row": row,
            "prompt": chat.decode(first[0].prompt_ids, special=True),
            "completions": [rollout.messages[0]["content"] for rollout in group],
            "rewards": [rollout.reward for rollout in group],
            "advantages": [next(advantages) for _ in group],
            "finish_reasons": [turn.finish_reason for turn in first],
            "prompt_ids": first[0].prompt_ids,
            "completion_ids": [turn.ids for turn in first],
            "logps": [turn.logps for turn in first],
        }
        if data.pictures[row]:
            line["images"] = [f"images/{picture.name}" for picture in data.pictures[row]]
        if any(len(rollout.turns) > 1 for rollout in group):
            line["later_turns"] = [
                [
                    {"message": message["content"], "completion": reply["content"]} | vars(turn)
                    for turn, message, reply in zip(
                        r.turns[1:], r.messages[1::2], r.messages[2::2], strict=True
                    )
                ]
                for r in group
            ]
        if any(rollout.extra for rollout in group):
            line["extra"] = [rollout.extra for rollout in group]
        yield line


def read_replay(path: Path, loader: Loader) -> tuple[Data, int | None]:
    """The training groups of a rollouts file, and the prompts in an epoch of its run, if it says."""
    data, chat, epoch_size = Data(str(path), loader.processor), loader.chat, None
    has_chat = chat.template is not None and "tokenizer.json" in chat.source.files
    ended = chat.stop_ids(has_chat) | {chat.token_id("pad_token")}  # TRL's test, for files that do not say

    def ids(value: Any, name: str) -> list[int]:
        size = loader.model.vocab_size
        if (
            not isinstance(value, list)
            or not value
            or any(type(x) is not int or not 0 <= x < size for x in value)
        ):
            raise UserError(f"{name} must hold one or more token ids below {size}, not {value!r:.60}")
        return value

    def turn(prompt_ids: Any, completion_ids: Any, logps: Any, reason: Any) -> Completion:
        new = ids(completion_ids, "each list in completion_ids")
        if logps and (len(logps) != len(new) or any(type(x) not in (int, float) for x in logps)):
            raise UserError("logps must hold a number for each token of the completion")
        if reason not in (None, "stop", "stop_string", "length"):
            raise UserError(f"a finish reason is stop, stop_string or length, not {reason!r:.40}")
        return Completion(
            ids(prompt_ids, "prompt_ids"),
            new,
            logps or [],
            reason or ("stop" if new[-1] in ended else "length"),
        )

    def read_group(line: dict[str, Any]) -> list[Rollout]:
        G, group = loader.cfg.num_generations, list[Rollout]()
        columns = {name: line[name] for name in ("completion_ids", "rewards")}
        columns |= {name: line.get(name) or [None] * G for name in ("logps", "finish_reasons", "later_turns")}
        for name, column in columns.items():
            if len(column) != G:
                raise UserError(f"{name} has {len(column)} entries, but --num_generations is {G}")
        for new, reward, logps, reason, later in zip(*columns.values(), strict=True):
            if reward is not None and (not isinstance(reward, (int, float)) or math.isinf(reward)):
                raise UserError(f"a reward is a finite number or null, not {reward!r:.40}")
            rollout = Rollout(
                len(data), len(group), [turn(line["prompt_ids"], new, logps, reason)], reward=reward
            )
            rollout.messages.append({"role": "assistant", "content": chat.decode(new)})
            for t in later or []:
                rollout.turns.append(turn(t["prompt_ids"], t["ids"], t.get("logps"), t.get("finish_reason")))
                rollout.messages.append({"role": "user", "content": t.get("message", "")})
                rollout.messages.append({"role": "assistant", "content": chat.decode(t["ids"])})
            group.append(rollout)
        return group

    for number, line in read_rows(path, ()):
        if line.get("mode") == "eval":
            continue
        try:
            data.recorded.append(read_group(line))
            data.pictures.append(loader.pictures(line.get("images", []), path.parent))
            epoch_size = int(line["epoch_size"]) if "epoch_size" in line else epoch_size
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}, line {number}: this is not a group to replay: {cause}") from error
        data.ids.append(line["prompt_ids"])
    if not data:
        raise UserError(f"{path} holds no training groups")
    say(f"Replaying {count(len(data), 'group')} from {path}.")
    return data, epoch_size
