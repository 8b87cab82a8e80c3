"""Compares the prompts, samples, rewards and advantages of one update."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from plaingrpo import UserError
from plaingrpo.console import excerpt
from plaingrpo.data.files import read_rows
from plaingrpo.diff.gap import Gap, relative
from plaingrpo.diff.metrics import is_evaluation, number, step_of
from plaingrpo.run_folder import log_files

Group = dict[str, Any]  # a line of rollouts.jsonl
_TINY = 1e-6  # rewards or advantages below this are 0 but for rounding
_FLIP_SHARE = 0.25  # of the partings that other random numbers would cause; rounding causes far fewer


@dataclass
class Sampled:
    """An update's rollouts. Each value stands under its place, such as "group 2, completion 0".

    Whatever the trainer did not write stays empty.
    """

    prompts: dict[str, list[int]] = field(default_factory=dict)
    images: dict[str, list[str]] = field(default_factory=dict)
    samples: dict[str, list[int]] = field(default_factory=dict)  # and between them an episode's later prompts
    contexts: dict[str, list[int] | None] = field(default_factory=dict)  # the prompt of each completion
    logps: dict[str, list[float]] = field(default_factory=dict)
    rewards: dict[str, float] = field(default_factory=dict)
    advantages: dict[str, float] = field(default_factory=dict)

    def add(self, place: str, group: Group) -> None:
        """Raises a ValueError, KeyError, IndexError or TypeError if the line has another form."""
        if group.get("prompt_ids") is not None:
            self.prompts[place] = _ids(group["prompt_ids"], "prompt_ids")
        if group.get("images"):
            self.images[place] = [Path(path).name for path in _list(group, "images")]
        all_logps = _list(group, "logps")
        for n, ids in enumerate(_list(group, "completion_ids")):
            completion = f"{place}, completion {n}"
            self._add_turn(completion, self.prompts.get(place), ids, all_logps[n] if all_logps else None)
            later = log_files.later_turns(group, n) if group.get("later_turns") else []
            for turn_number, turn in enumerate(later, 2):
                prompt = _ids(turn["prompt_ids"], "prompt_ids")
                self.samples[f"{completion}, the prompt of turn {turn_number}"] = prompt
                self._add_turn(f"{completion}, turn {turn_number}", prompt, turn["ids"], turn.get("logps"))
        for n, reward in enumerate(_list(group, "rewards")):
            self.rewards[f"{place}, completion {n}"] = number(reward, "a reward")
        for n, advantage in enumerate(_list(group, "advantages")):
            self.advantages[f"{place}, completion {n}"] = number(advantage, "an advantage")

    def _add_turn(self, place: str, prompt: list[int] | None, ids: Any, logps: Any) -> None:
        self.samples[place] = _ids(ids, "each list in completion_ids")
        self.contexts[place] = prompt
        if logps:
            if len(logps) != len(ids):
                raise ValueError("logps must hold a number for each token of the completion")
            self.logps[place] = [number(logp, "a log-prob") for logp in logps]


def _list(group: Group, name: str) -> list[Any]:
    values = group.get(name)
    if values is not None and not isinstance(values, list):
        raise ValueError(f"{name} must be a list, with an entry for each of the group")
    return values or []


def _ids(value: Any, name: str) -> list[int]:
    if not isinstance(value, list) or any(type(token) is not int for token in value):
        raise ValueError(f"{name} must be a list of token ids, not {excerpt(repr(value), 40)}")
    return value


def read_foreign(path: Path) -> dict[int, list[Group]]:
    """Another trainer's training groups, under the number of updates done when they were sampled."""
    groups: dict[int, list[Group]] = {}
    for line, group in read_rows(path, ()):
        try:
            if not is_evaluation(group):
                groups.setdefault(step_of(group), []).append(group)
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from error
    return groups


# ---------------------------------------------------------------------------- comparing


def rollout_gaps(first: Sampled, second: Sampled) -> list[Gap]:
    """A gap for each thing that both runs wrote."""
    gaps = []
    if first.prompts and second.prompts:
        gaps.append(_first_unequal("prompts", "token", first.prompts, second.prompts))
    if first.images and second.images:
        gaps.append(_first_unequal("prompts", "image", first.images, second.images))
    if first.samples and second.samples:
        gaps.append(_first_unequal("samples", "token", first.samples, second.samples))
    if first.rewards and second.rewards:
        gaps.append(_worst("rewards", first.rewards, second.rewards))
    if first.advantages and second.advantages:
        gaps.append(_worst("advantages", first.advantages, second.advantages))
    return gaps


def _first_unequal(stage: str, item: str, first: dict[str, list[Any]], second: dict[str, list[Any]]) -> Gap:
    for place in first | second:
        a = first.get(place, [])
        b = second.get(place, [])
        if a != b:
            n = _shared_length(a, b)
            return Gap(stage, math.inf, f"{place}, {item} {n}", (_at(a, n), _at(b, n)))
    return Gap(stage, 0.0, "", (None, None))


def _at(values: list[Any], n: int) -> Any:
    return values[n] if n < len(values) else None


def _shared_length(a: list[Any], b: list[Any]) -> int:
    for n, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return n
    return min(len(a), len(b))


def _worst(stage: str, first: dict[str, float], second: dict[str, float]) -> Gap:
    """Relative to the largest value of the update."""
    sizes = [abs(x) for x in [*first.values(), *second.values()] if math.isfinite(x)]
    scale = max([_TINY, *sizes])
    gaps = []
    for place in first | second:
        a = first.get(place)
        b = second.get(place)
        size = math.inf if a is None or b is None else relative(a, b, scale)
        gaps.append(Gap(stage, size, place, (a, b)))
    return max(gaps, key=lambda gap: gap.size)


class _Shared(NamedTuple):
    """The beginning that a completion has in both runs: the same tokens after the same prompt."""

    place: str
    logps: list[tuple[float, float]]  # of each of those tokens, in each run
    then_parts: bool


def _shared_beginnings(first: Sampled, second: Sampled) -> list[_Shared]:
    beginnings = []
    for place in first.logps:
        if place not in second.logps:
            continue
        prompt = first.contexts[place]
        other_prompt = second.contexts[place]
        if prompt and other_prompt and prompt != other_prompt:
            continue
        length = _shared_length(first.samples[place], second.samples[place])
        logps = list(zip(first.logps[place][:length], second.logps[place][:length], strict=True))
        beginnings.append(_Shared(place, logps, first.samples[place] != second.samples[place]))
    return beginnings


def logp_gap(first: Sampled, second: Sampled) -> Gap | None:
    """The mean gap of the sampler's log-probs, over the tokens that the runs share."""
    total = 0.0
    tokens = 0
    worst = Gap("samples", 0.0, "", (None, None))
    for shared in _shared_beginnings(first, second):
        for n, (a, b) in enumerate(shared.logps):
            size = relative(a, b, 1.0)  # a log-prob's own gap is the relative gap of the probability
            total += size
            tokens += 1
            if size > worst.size:
                worst = Gap("samples", size, f"the sampler's log-prob of {shared.place}, token {n}", (a, b))
    if not tokens:
        return None
    return Gap("samples", total / tokens, worst.element, worst.values, drifts=True)


def flipped_completions(first: Sampled, second: Sampled) -> int:
    """How many completions part, if other random numbers would have made far more part. Else 0."""
    beginnings = _shared_beginnings(first, second)
    parted = sum(shared.then_parts for shared in beginnings)
    by_chance = 0.0  # another draw would miss a token of probability p with probability 1 - p
    for shared in beginnings:
        by_chance += sum(1 - math.exp(min(logp, 0)) for logp, _ in shared.logps)
    is_few = by_chance > 0 and parted <= max(1, _FLIP_SHARE * by_chance)
    return parted if is_few else 0
