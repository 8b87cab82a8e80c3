"""Compares the prompts, samples, rewards and advantages of one update."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from plaingrpo import Json
from plaingrpo.diff.gap import Gap, relative, size_of
from plaingrpo.diff.metrics import number
from plaingrpo.run_folder.log_files import turns_of

# An update's rollouts: under each key of rollouts.jsonl, a list for each place, such as "group 2".
Sampled = dict[str, dict[str, list[Any]]]
# The stage of each key, and what an item of its lists is called.
KEYS = {
    "prompt_ids": ("prompts", "token"),
    "images": ("prompts", "image"),
    "completion_ids": ("samples", "token"),
    "rewards": ("rewards", "completion"),
    "advantages": ("advantages", "completion"),
}
_TINY = 1e-6  # rewards or advantages below this are 0 but for rounding


def read_groups(groups: Iterable[Json]) -> Sampled:
    """Raises a ValueError, LookupError or TypeError if a group has another form."""
    sampled: Sampled = defaultdict(dict)
    for index, group in enumerate(groups):
        place = f"group {index}"
        if group.get("prompt_ids"):
            sampled["prompt_ids"][place] = _ids(group["prompt_ids"])
        if group.get("images"):
            sampled["images"][place] = [Path(path).name for path in group["images"]]
        for key in ("rewards", "advantages"):
            if group.get(key):
                sampled[key][place] = [number(x, f"each of the {key}") for x in _list(group[key])]
        for n in range(len(group.get("completion_ids") or ())):
            for t, turn in enumerate(turns_of(group, n), 1):
                _add_turn(sampled, f"{place}, completion {n}", t, turn)
    return sampled


def _add_turn(sampled: Sampled, place: str, turn_number: int, turn: Json) -> None:
    if turn_number > 1:
        place += f", turn {turn_number}"
        sampled["completion_ids"][_prompt_of(place)] = _ids(turn["prompt_ids"])
    sampled["completion_ids"][place] = _ids(turn["ids"])
    if turn.get("logps"):
        if len(turn["logps"]) != len(turn["ids"]):
            raise ValueError("logps must hold a number for each token of the completion")
        sampled["logps"][place] = [number(logp, "a log-prob") for logp in turn["logps"]]


def _prompt_of(place: str) -> str:
    """A later turn's prompt follows from the samples, so it stands among them."""
    return f"the prompt of {place}"


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("ids, rewards and advantages must be lists")
    return value


def _ids(value: Any) -> list[int]:
    if any(type(token) is not int for token in _list(value)):
        raise ValueError("token ids must be whole numbers")
    return value


def rollout_gaps(first: Sampled, second: Sampled) -> Iterator[Gap]:
    """For each key that both runs wrote: its first unequal id, or else its worst number."""
    for key, (stage, item) in KEYS.items():
        if not (first[key] and second[key]):
            continue
        items = [x for run in (first, second) for values in run[key].values() for x in values]
        scale = max([_TINY] + [abs(x) for x in items if type(x) is float and math.isfinite(x)])
        gaps = [Gap(stage, 0.0)]
        for place in first[key] | second[key]:
            for n, (a, b) in enumerate(zip_longest(first[key].get(place, ()), second[key].get(place, ()))):
                if a != b:
                    size = relative(a, b, scale) if type(a) is type(b) is float else math.inf
                    gaps.append(Gap(stage, size, f"{place}, {item} {n}", (a, b)))
        yield max(gaps, key=size_of)


def _shared_tokens(first: Sampled, second: Sampled) -> Iterator[tuple[str, int, float, float]]:
    """Each token that both runs drew after the same tokens: its place, its index and its two log-probs."""
    ids = first["completion_ids"]
    other_ids = second["completion_ids"]
    for place, logps in first["logps"].items():
        if place in second["logps"] and ids.get(_prompt_of(place)) == other_ids.get(_prompt_of(place)):
            for n, (token, other) in enumerate(zip(ids[place], other_ids[place], strict=False)):
                if token != other:
                    break
                yield place, n, logps[n], second["logps"][place][n]


def logp_gap(first: Sampled, second: Sampled) -> Gap | None:
    """The mean gap of the sampler's log-probs. A log-prob's gap is the relative gap of its probability."""
    gaps = [
        Gap("samples", relative(a, b, 1.0), f"the sampler's log-prob of {place}, token {n}", (a, b), True)
        for place, n, a, b in _shared_tokens(first, second)
    ]
    if not gaps:
        return None
    return max(gaps, key=size_of)._replace(size=sum(map(size_of, gaps)) / len(gaps))
