"""Finds the slots that leave the least of a result unexplained. It knows nothing of GRPO.

A move changes a few slots. A cost is a squared residual, as a share of the squared result.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plaingrpo.audit.catalogue import Slots, key_of
from plaingrpo.audit.figures import decimals

AS_GOOD = 1.5  # a fit that costs up to this many times the best is as good
_MOVE_HELPS = 0.95  # a move must bring the cost below this share of what it was
_REFINING_HELPS = 0.9  # and so must a round of refining, for there to be another
_MOST_VISITS = 12  # objectives that are moved on from
_MOVES_KEPT = 3  # from each of those
_REFINING_ROUNDS = 6
_SCANNED_AT_ONCE = 6
_ROUNDINGS_KEPT = 3  # of a constant that the trace only places between two values
_MOST_ROUNDINGS = 27  # of all constants together
NUDGE = 1e-4  # the relative change of a constant that measures a slope


class Constant(NamedTuple):
    """How to estimate a slot that holds a number."""

    values: Callable[[], list[float]] = list  # to scan, rising: one between each two jumps of the result
    is_smooth: bool = False  # between the jumps, the result still depends on it
    off: float | None = None  # the value that turns it off


@dataclass
class Search:
    """Changes one part at a time, as long as that helps. A constant is estimated, and then rounded."""

    reference: Slots
    residual: Callable[[Slots], Tensor]  # as a share of the result's size
    agrees: Callable[[Slots], bool]  # within the tolerances
    moves: list[Slots]
    constants: Callable[[Slots], dict[str, Constant]]  # those that matter under these slots
    noise: float  # the cost that rounding alone may cause
    budget: int  # of costs to compute, so that a hopeless search ends
    _costs: dict[tuple[Any, ...], float] = field(default_factory=dict)

    def _cost(self, slots: Slots) -> float:
        key = key_of(slots)
        if key not in self._costs:
            cost = self.residual(slots).square().sum()
            self._costs[key] = float(cost.nan_to_num(math.inf, math.inf))
        return self._costs[key]

    def _rank(self, slots: Slots) -> float:
        """Fits that differ only by rounding keep their order."""
        return max(self._cost(slots), self.noise)

    # ------------------------------------------------------------------------ finding one fit

    def best(self, start: Slots) -> Slots:
        """Always go on from the closest fit so far. At a dead end, that is an earlier step's second best."""
        waiting = [start]
        visited: list[Slots] = []
        while waiting and len(visited) < _MOST_VISITS and len(self._costs) < self.budget:
            slots = waiting.pop(0)
            if self.agrees(slots):
                return slots
            visited.append(slots)
            waiting += [new for new in self._better(slots)[:_MOVES_KEPT] if new not in visited + waiting]
            waiting.sort(key=self._rank)
        return min(visited + waiting, key=self._cost)

    def _better(self, slots: Slots) -> list[Slots]:
        """The objectives one move away that fit better, the best first."""
        estimate_again = [{name: slots[name]} for name in self.constants(slots)]
        better = []
        for move in self.moves + estimate_again:
            new = self._tuned(slots | move, move)
            if self._cost(new) < _MOVE_HELPS * self._cost(slots):
                if self._cost(new) <= self.noise and self.agrees(new):  # no other could rank higher
                    return [new]
                better.append(new)
        return sorted(_unique(better), key=self._rank)

    def _tuned(self, slots: Slots, move: Slots) -> Slots:
        """After a move: scan the constants that it names, and refine the smooth ones."""
        constants = self.constants(slots)
        for name in move:
            values = constants[name].values() if name in constants else []
            if values:
                slots = min(slots, self._scanned(slots, name, values), key=self._cost)

        smooth = [name for name, constant in constants.items() if constant.is_smooth and slots[name]]
        if not smooth or not math.isfinite(self._cost(slots)):
            return slots
        for _ in range(_REFINING_ROUNDS):
            refined = self._refined(slots, smooth)
            if not self._cost(refined) < _REFINING_HELPS * self._cost(slots):
                return min(slots, refined, key=self._cost)
            slots = refined
        return slots

    def _scanned(self, slots: Slots, name: str, values: list[float]) -> Slots:
        """Try a few values spread evenly over the list, and zoom in on the best."""
        gaps = _SCANNED_AT_ONCE - 1
        while True:
            places = sorted({round(n * (len(values) - 1) / gaps) for n in range(_SCANNED_AT_ONCE)})
            costs = [self._cost(slots | {name: values[place]}) for place in places]
            best = costs.index(min(costs))
            if len(places) == len(values):
                return slots | {name: values[best]}
            first = places[max(best - 1, 0)]
            last = places[min(best + 1, len(places) - 1)]
            values = values[first : last + 1]

    def _refined(self, slots: Slots, names: list[str]) -> Slots:
        """One step of the Gauss-Newton method, in relative changes of these constants."""
        residual = self.residual(slots).flatten()
        nudged = [self.residual(slots | {name: slots[name] * (1 + NUDGE)}).flatten() for name in names]
        slopes = (torch.stack(nudged) - residual) / NUDGE  # [constants, elements]
        never_singular = 1e-20 * torch.eye(len(names))
        change, _ = torch.linalg.solve_ex(slopes @ slopes.T + never_singular, -slopes @ residual)
        factors = (1 + change.nan_to_num(0)).clamp(1e-3, 1e4)  # so that a constant stays above 0
        return slots | {name: slots[name] * x for name, x in zip(names, factors.tolist(), strict=True)}

    # ------------------------------------------------------------------------ listing its equals

    def equals(self, slots: Slots) -> list[Slots]:
        """The objectives that fit as well as this one, with no needless part and only round constants."""
        slots = self._tuned(slots, {})
        first_bar = AS_GOOD * self._cost(slots) + self.noise
        slots = self._pruned(slots, lambda new: self._cost(new) <= first_bar or self.agrees(new))
        bar = max(first_bar, AS_GOOD * self._cost(slots))

        def is_as_good(new: Slots) -> bool:
            return self._cost(new) <= bar

        found = [slots]
        for move in self.moves:
            moved = self._moved(slots, move)
            if is_as_good(moved):
                found.append(self._pruned(moved, is_as_good, kept=move))
        rounded = []
        for objective in _unique(found):
            rounded += self._rounded(objective, is_as_good)
        return _unique(rounded)

    def _moved(self, slots: Slots, move: Slots) -> Slots:
        """The move, and with it the reference's value for each constant that it makes idle."""
        moved = slots | move
        idle = self.constants(slots).keys() - self.constants(moved).keys()
        return moved | {name: self.reference[name] for name in idle}

    def _pruned(self, slots: Slots, is_good: Callable[[Slots], bool], kept: Collection[str] = ()) -> Slots:
        """Put back the reference's value in each slot where that does no harm."""
        for _ in range(2):  # one slot may be needed only until a later one is put back
            for name, value in self.reference.items():
                if slots[name] != value and name not in kept and is_good(slots | {name: value}):
                    slots = slots | {name: value}
        return slots

    def _rounded(self, slots: Slots, is_as_good: Callable[[Slots], bool]) -> list[Slots]:
        """A constant that is no round number is no finding: with enough digits, one would fit anything."""
        choices = {}
        for name, constant in self.constants(slots).items():
            if slots[name] in (self.reference[name], constant.off):
                continue
            values = [constant.off, *decimals(slots[name])]
            good = [x for x in values if is_as_good(slots | {name: x})]
            if not good:
                good = [x for x in values if self.agrees(slots | {name: x})]
            choices[name] = good[:1] if constant.is_smooth else good[:_ROUNDINGS_KEPT]
        combinations = islice(product(*choices.values()), _MOST_ROUNDINGS)
        return [slots | dict(zip(choices, values, strict=True)) for values in combinations]


def _unique(objectives: list[Slots]) -> list[Slots]:
    return list({key_of(slots): slots for slots in objectives}.values())
