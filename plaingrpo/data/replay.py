"""Reads the groups of a rollouts.jsonl, to train on them in place of samples."""

import hashlib
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.messages import Messages
from plaingrpo.chat.tool_calls import as_message
from plaingrpo.collate import Completion, Rollout
from plaingrpo.config import Config
from plaingrpo.console import count, excerpt, say
from plaingrpo.data.data import Data, Problem
from plaingrpo.data.files import read_rows
from plaingrpo.data.held_out import HeldOut
from plaingrpo.data.loader import Loader
from plaingrpo.data.rows import LARGEST, Row
from plaingrpo.run_folder.log_files import turns_of


class Replay(Data):
    """Recorded groups. Each has a problem, which holds only the prompt's ids and pictures."""

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for problem, group in zip(self, self.groups, strict=True):
            spelled = ", ".join(self._spell(rollout) for rollout in group)
            digest.update(problem.key() + f"[{spelled}]".encode())
        return digest.hexdigest()

    def _spell(self, rollout: Rollout) -> str:
        """Stored runs hold digests of exactly this text, so it must never change."""
        tokenizer = self.chat.tokenizer
        messages: Messages = []
        for turn in rollout.turns:
            text = tokenizer.decode(turn.ids, without=tokenizer.special) if tokenizer.exists else ""
            messages.append(as_message(text) if self.chat.tools else {"role": "assistant", "content": text})
            messages += turn.replies
        return (
            f"Rollout(row={rollout.row}, index={rollout.index}, turns={rollout.turns!a}, "
            f"messages={messages!a}, reward={rollout.reward!a}, scores={{}}, metrics={{}}, extra={{}})"
        )


def weighs_again(cfg: Config) -> bool:
    """Whether the run needs each reward function's own scores, and not only their recorded sum."""
    return cfg.multi_objective_aggregation == "normalize_then_sum"


def read_replay(path: Path, loader: Loader, held_out: HeldOut) -> Replay:
    chat = loader.chat
    replay = Replay(str(path), chat)
    left_out: Counter[str] = Counter()  # by the reason
    for number, line in read_rows(path, ()):
        mode = str(line.get("mode") or "train").strip().lower()
        if mode != "train":
            left_out[f"whose mode is {excerpt(mode)}"] += 1
            continue
        try:
            group = _group(line, len(replay), chat, loader.cfg)
            pictures = chat.pictures(line.get("images", []), path.parent)
            replay.epoch_size = int(line.get("epoch_size", replay.epoch_size))
        except (ValueError, LookupError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}, line {number}: this is not a group to replay: {cause}") from error
        ids = line["prompt_ids"]
        asked = _asked(ids, chat) if held_out.prompts else []  # only an evaluation needs a tokenizer
        problem = Problem(ids, pictures=pictures, asked=asked, number=len(replay) + 1)
        if problem in held_out:
            left_out["whose question is evaluated"] += 1
        else:
            replay.problems.append(problem)
            replay.groups.append(group)
    for reason, groups in left_out.items():
        say(f"Left out {count(groups, 'group')} {reason}.")
    if not replay:
        raise UserError(
            f"{path} holds no training groups: each needs the mode train, and no evaluated question"
        )
    say(f"Replaying {count(len(replay), 'group')} from {path}.")
    return replay


def _asked(ids: list[int], chat: Chat) -> list[str]:
    """The texts between special tokens, with and without a first line that may only name the role."""
    texts = []
    for is_marker, tokens in groupby(ids, chat.tokenizer.markers.__contains__):
        if not is_marker:
            text = chat.decode(list(tokens))
            texts += [text, text.partition("\n")[2]]
    return texts


def _group(line: Row, row: int, chat: Chat, cfg: Config) -> list[Rollout]:
    G = cfg.num_generations
    for name in ("completion_ids", "rewards", "logps", "finish_reasons", "later_turns", "scores"):
        if line.get(name) and len(line[name]) != G:
            raise UserError(f"{name} has {len(line[name])} entries, but --num_generations is {G}")
    group = []
    for n in range(G):
        scores = {}
        if weighs_again(cfg):
            scores = {name: _reward(score) for name, score in dict(line["scores"][n]).items()}
            if not 0 < len(scores) == len(cfg.reward_weights or line["scores"][0]):
                raise UserError("scores must hold a value for each reward function and each reward weight")
        stored = turns_of(line, n)
        turns = [_turn(turn, chat, cfg) for turn in stored]
        for turn, later in zip(turns, stored[1:], strict=False):
            turn.replies = [{"role": "user", "content": later.get("message", "")}]
        group.append(Rollout(row, n, turns, scores, _reward(line["rewards"][n])))
    return group


def _turn(turn: Json, chat: Chat, cfg: Config) -> Completion:
    ids = _ids(turn.get("ids"), "each list in completion_ids", chat)
    logps = turn.get("logps")
    if logps and (len(logps) != len(ids) or any(type(logp) not in (int, float) for logp in logps)):
        raise UserError("logps must hold a number for each token of the completion")
    if not logps and (cfg.use_sampler_logps or cfg.vllm_importance_sampling_correction):
        raise UserError("it lacks logps, the sampler's, which this objective needs")
    reason = turn.get("finish_reason")
    if reason is None:  # TRL's test
        has_ended = ids[-1] in chat.stop_ids or ids[-1] == chat.token_id("pad_token")
        reason = "stop" if has_ended else "length"
    if reason not in ("stop", "stop_string", "length"):
        raise UserError(f"a finish reason is stop, stop_string or length, not {excerpt(repr(reason))}")
    return Completion(_ids(turn["prompt_ids"], "prompt_ids", chat), ids, logps or [], reason)


def _ids(value: Any, name: str, chat: Chat) -> list[int]:
    size = chat.sizes.vocab_size
    if isinstance(value, list) and value and all(type(token) is int and 0 <= token < size for token in value):
        return value
    raise UserError(f"{name} must hold one or more token ids below {size}, not {excerpt(repr(value))}")


def _reward(value: Any) -> Any:
    if value is not None and (not isinstance(value, (int, float)) or abs(value) > LARGEST):
        raise UserError(f"a reward is a finite number below {LARGEST:g}, or null, not {excerpt(repr(value))}")
    return value
