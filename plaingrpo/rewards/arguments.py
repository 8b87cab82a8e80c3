"""How a reward function is called: as TRL calls it, or as verl does."""

import asyncio
import inspect
import re
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from plaingrpo import rewards
from plaingrpo.chat.cells import fold, unpacked
from plaingrpo.collate import Rollout
from plaingrpo.config import Config
from plaingrpo.data.columns import lookup
from plaingrpo.data.data import Data, Problem
from plaingrpo.rewards.functions import Function, unwrapped
from plaingrpo.rewards.transcripts import CALLS, FAILURES, messages_of, transcript_of
from plaingrpo.run_folder.json_values import as_json

BUILT_IN: dict[str, Function] = {name: getattr(rewards, name) for name in [*rewards.__all__, "math"]}
# These say whether an answer is right.
JUDGES = [
    function for function in BUILT_IN.values() if function not in (rewards.think_format, rewards.overlong)
]
OF_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")

_ANY_OF_THESE = re.compile(r"(?i)(?:answers|aliases)\b")


def named_parameters(function: Function) -> dict[str, inspect.Parameter]:
    """All but *args and **kwargs."""
    parameters = inspect.signature(function).parameters.values()
    return {x.name: x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}


def _takes_any_keyword(function: Function) -> bool:
    return any(x.kind == x.VAR_KEYWORD for x in inspect.signature(function).parameters.values())


def is_verls(function: Function) -> bool:
    named = named_parameters(function)
    return "solution_str" in named and "completions" not in named


def gold_of(problem: Problem) -> Any:
    """The answer as built-in rewards get it. They learn from the key "answers" that any item will do."""
    if problem.answer is not None and _ANY_OF_THESE.search(problem.answer_column or ""):
        return {"answers": unpacked(problem.answer)}
    return problem.answer


# ---------------------------------------------------------------------------- TRL's way


def inputs_of(rollouts: list[Rollout], data: Data) -> dict[str, list[Any]]:
    """The columns, prompts and completions, each with an entry for each rollout. All are copies."""
    problems = [data[rollout.row] for rollout in rollouts]
    rows = [deepcopy(problem.row) for problem in problems]
    inputs = {name: [row.get(name) for row in rows] for name in data.columns if name != "prompt"}
    inputs["prompts"] = [deepcopy(problem.prompt) for problem in problems]
    inputs["completions"] = [_completion_of(rollout, data) for rollout in rollouts]
    inputs["completion_ids"] = [[n for turn in rollout.turns for n in turn.ids] for rollout in rollouts]
    return inputs


def _completion_of(rollout: Rollout, data: Data) -> Any:
    """Text for a plain prompt; for a chat or an episode, the messages that follow the prompt."""
    messages = messages_of(rollout, data.chat, for_rewards=True)
    is_text = len(messages) == 1 and isinstance(data[rollout.row].prompt, str)
    return messages[0]["content"] if is_text else messages


def _before_stop_string(completion: Any, stop_strings: list[str]) -> str:
    text = str(completion if isinstance(completion, str) else completion[-1]["content"])
    return min((text.partition(stop)[0] for stop in stop_strings), key=len, default=text)


def trls_arguments(
    function: Function, rollouts: list[Rollout], data: Data, cfg: Config, trainer_state: Any
) -> dict[str, Any]:
    """The keyword arguments of one call for all rollouts."""

    def log_metric(name: str, value: float) -> None:
        if data.chat.tools and name in (CALLS, FAILURES):
            raise ValueError(f"log_metric({name!r}) would hide ours. Rename it")
        for rollout in rollouts:
            rollout.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for rollout, value in zip(rollouts, values, strict=True):
            rollout.extra[str(column)] = as_json(value, str)

    named = named_parameters(function)
    inputs = inputs_of(rollouts, data)
    offered: dict[str, Any] = {fold(name): values for name, values in inputs.items()} | inputs
    has_answers = any(problem.answer is not None for problem in data)
    if unwrapped(function) in JUDGES:
        offered["answer"] = [gold_of(data[rollout.row]) for rollout in rollouts]
        if not has_answers:  # an empty column of that name is no use to it
            del offered["answer"]
        offered["completions"] = [
            _before_stop_string(x, cfg.stop_strings or []) for x in inputs["completions"]
        ]
    elif "answer" not in offered and has_answers:
        offered["answer"] = [deepcopy(data[rollout.row].answer) for rollout in rollouts]
    offered |= {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}

    last_turns = [rollout.turns[-1] for rollout in rollouts]
    if "finish_reasons" in named:
        offered["finish_reasons"] = [turn.finish_reason for turn in last_turns]
    if "prompt_texts" in named:
        offered["prompt_texts"] = [data.chat.decode(turn.prompt_ids, special=True) for turn in last_turns]
    if "turn_lengths" in named:
        offered["turn_lengths"] = [[len(turn.ids) for turn in rollout.turns] for rollout in rollouts]
    if "max_completion_length" in named:
        offered["max_completion_length"] = cfg.max_completion_length

    arguments = dict(offered) if _takes_any_keyword(function) else {}
    for name in named:
        key = name if name in offered else fold(name)  # a parameter may spell a column in its own way
        if key in offered:
            arguments[name] = offered[key]
    return arguments


# ---------------------------------------------------------------------------- verl's way


def call_as_verl(function: Function, rollouts: list[Rollout], data: Data) -> Any:
    """Once for each rollout. Returns the scores, or for an async function something to await them from."""
    wanted = OF_VERL if _takes_any_keyword(function) else named_parameters(function)
    results = []
    for rollout in rollouts:
        problem = data[rollout.row]
        gold = lookup(problem.row, "reward_model.ground_truth")
        offered = {
            "data_source": problem.row.get("data_source"),
            "solution_str": transcript_of(rollout, data.chat),
            "ground_truth": problem.answer if gold is None else gold,
            "extra_info": problem.row.get("extra_info") or {},
        }
        results.append(function(**{name: deepcopy(x) for name, x in offered.items() if name in wanted}))

    async def awaited() -> list[Any]:
        return _scores_in(await asyncio.gather(*results), rollouts)

    return awaited() if inspect.isawaitable(results[0]) else _scores_in(results, rollouts)


def _scores_in(results: list[Any], rollouts: list[Rollout]) -> list[Any]:
    """A result is a score, or a dict with "score" and other things to log."""
    scores = []
    for result, rollout in zip(results, rollouts, strict=True):
        if isinstance(result, dict):
            rollout.extra |= as_json(result, str)
            scores.append(result["score"])
        else:
            scores.append(result)
    return scores
