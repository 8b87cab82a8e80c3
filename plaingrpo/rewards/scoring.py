"""Calls a run's reward functions, and checks what they need and what they return."""

import inspect
import math
import reprlib
from collections import Counter
from collections.abc import Awaitable, Sequence
from typing import Any

from plaingrpo import UserError, rewards
from plaingrpo.collate import Rollout
from plaingrpo.config import Config
from plaingrpo.console import excerpt, users_code
from plaingrpo.data.data import Data
from plaingrpo.data.rows import LARGEST
from plaingrpo.rewards.arguments import (
    BUILT_IN,
    JUDGES,
    OF_VERL,
    call_as_verl,
    is_verls,
    named_parameters,
    trls_arguments,
)
from plaingrpo.rewards.awaiting import wait_for
from plaingrpo.rewards.functions import Function, name_of
from plaingrpo.variants import main_reward_name, main_score


def default_reward(data: Data) -> Function:
    return rewards.countdown if {"nums", "target"} <= set(data.columns) else rewards.answer


class Scorer:
    """A run's reward functions, under the names that the logs give them."""

    def __init__(self, functions: Sequence[Function], cfg: Config) -> None:
        self._cfg = cfg
        weights = cfg.reward_weights
        if functions and weights and len(weights) != len(functions):
            raise UserError(f"--reward_weights has {len(weights)} values for {len(functions)} rewards")
        self.functions: dict[str, Function] = {}
        uses: Counter[str] = Counter()
        for function in functions:
            name = name_of(function)
            uses[name] += 1
            self.functions[name if uses[name] == 1 else f"{name}_{uses[name]}"] = function
        main = main_reward_name(cfg)
        if main and functions and main not in self.functions:
            names = ", ".join(self.functions)
            raise UserError(f"--main_reward {main} is none of this run's rewards. Name one of: {names}.")

    def columns(self) -> set[str]:
        """The columns that the functions ask for by name."""
        return {name for function in self.functions.values() for name in named_parameters(function)}

    def check(self, data: Data) -> None:
        """Refuse, before any training, a reward that this data cannot feed."""
        for name, function in self.functions.items():
            offered = OF_VERL if is_verls(function) else trls_arguments(function, [], data, self._cfg, None)
            for parameter in named_parameters(function).values():
                if parameter.default is parameter.empty and parameter.name not in offered:
                    raise UserError(
                        f"the reward {name!r} needs {parameter.name!r}, but {data.name} has only "
                        f"{excerpt(', '.join(data.columns), 200)}. Add that column, set --answer_column, or "
                        "choose another --reward. Your own function takes TRL's (completions, prompts, "
                        "**kwargs), or verl's (data_source, solution_str, ground_truth, extra_info)."
                    )

    def passes(self, group: list[Rollout]) -> list[bool] | None:
        """Whether each scored rollout is right, for pass@k. None if it is not known what is right."""
        cfg = self._cfg
        if cfg.main_reward or cfg.pass_threshold != 1:  # The user has said.
            scores = [main_score(rollout, cfg) for rollout in group]
        else:
            names = [name for name, function in self.functions.items() if function in JUDGES]
            names = names or [name for name, f in self.functions.items() if f not in BUILT_IN.values()]
            scores = [rollout.scores[name] for name in names for rollout in group]
            if len(names) != 1 or not set(scores) <= {0, 1, None}:
                return None
        return [score >= cfg.pass_threshold for score in scores if score is not None]

    def __call__(self, rollouts: list[Rollout], data: Data, state: Any) -> list[dict[str, float | None]]:
        """Each function's score for each rollout. `state` is TRL's `trainer_state`."""
        if not rollouts:
            return []
        where = {name: f"the reward {name!r}, at step {state.global_step}," for name in self.functions}
        results = {}
        for name, function in self.functions.items():
            if is_verls(function):
                with users_code(where[name]):
                    results[name] = call_as_verl(function, rollouts, data)
            else:
                arguments = trls_arguments(function, rollouts, data, self._cfg, state)
                with users_code(where[name]):
                    results[name] = function(**arguments)

        waiting = [name for name, result in results.items() if inspect.isawaitable(result)]
        if waiting:
            awaited = wait_for([_as_users_code(results[name], where[name]) for name in waiting])
            results.update(zip(waiting, awaited, strict=True))

        weights = self._cfg.reward_weights or [1.0] * len(results)
        scores: list[dict[str, float | None]] = [{} for _ in rollouts]
        for (name, result), weight in zip(results.items(), weights, strict=True):
            for n, value in enumerate(_as_list(result, len(rollouts), where[name])):
                scores[n][name] = _as_score(value, weight, where[name])
        return scores


async def _as_users_code(result: Awaitable[Any], where: str) -> Any:
    with users_code(where):
        return await result


def _as_list(result: Any, expected: int, where: str) -> Sequence[Any]:
    if hasattr(result, "tolist"):  # an array or a tensor
        result = result.tolist()
    if not isinstance(result, (list, tuple)):
        found = reprlib.repr(result)
    elif len(result) != expected:
        found = f"{len(result)} values"
    else:
        return result
    raise UserError(f"{where} returned {found} for {expected} completions. Return a list, one for each.")


def _as_score(value: Any, weight: float, where: str) -> float | None:
    """None and NaN mean unscored."""
    if value is None:
        return None
    try:
        number = None if isinstance(value, (str, bytes)) else float(value)
    except Exception:  # float() runs the value's own code
        number = None
    if number is None or abs(number) * max(1, abs(weight)) > LARGEST:
        raise UserError(
            f"{where} returned {reprlib.repr(value)}. Return None, or a number within ±{LARGEST:g}."
        )
    return None if math.isnan(number) else number
