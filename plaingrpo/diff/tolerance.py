"""How large a gap rounding can explain. docs/regression.md gives the reasons for these numbers."""

import torch

from plaingrpo import UserError
from plaingrpo.diff.gap import Gap, relative
from plaingrpo.diff.run import Run

AT_FIRST = {"float64": 1e-10, "float32": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
_HEADROOM = 100  # rounding is uneven: one update's gap can be this many times the largest before it
_QUIET_UPDATES = 10  # before it may widen: a small fault shows within these, and rounding does not
_FASTEST_GROWTH = 1.25  # in one update
_WIDEST = 0.5
_BEYOND_FLOAT32 = 1e-12  # only float64 agrees with float64 this well


class Tolerance:
    """Training magnifies rounding a little in each update, whereas a fault makes the gap jump.

    So the tolerance widens slowly, and only while the gaps are growing towards it.
    """

    def __init__(self, precision: str, given: float | None = None) -> None:
        self.precision = precision
        self.is_given = given is not None
        self.now = AT_FIRST[precision] if given is None else given
        self.largest_gap = 0.0  # of those that drift and have passed
        # The share by which storing an update may change a weight. Half precision would lose whole updates.
        kept_in = torch.float64 if precision == "float64" else torch.float32
        self.rounding = 0 if given == 0 else torch.finfo(kept_in).eps / 2

    def limit(self, gap: Gap) -> float:
        if gap.drifts or self.is_given:
            return self.now
        return min(AT_FIRST[self.precision], AT_FIRST["float32"])  # no advantage or rate is in half precision

    def allows(self, gap: Gap) -> bool:
        """Whether rounding explains the gap. If so, later updates may have grown from it."""
        if gap.size > self.limit(gap):
            return False
        if gap.drifts:
            self.largest_gap = max(self.largest_gap, gap.size)
        return True

    def widen(self, updates_done: int) -> None:
        if not self.is_given and updates_done >= _QUIET_UPDATES:
            needed = min(_HEADROOM * self.largest_gap, _FASTEST_GROWTH * self.now, _WIDEST)
            self.now = max(self.now, needed)


def coarsest_precision(first: Run, second: Run) -> str:
    return max(_precisions(first, second) + _precisions(second, first), key=list(AT_FIRST).index)


def _precisions(run: Run, other: Run) -> list[str]:
    """The types that a run computes in. A trainer that does not say is taken to use float32."""
    dtype = run.config.get("dtype")
    if dtype is None:
        is_exact = other.config.get("dtype") == "float64" and _starts_alike(run, other)
        return ["float64" if is_exact else "float32"]
    types = [dtype, run.config.get("sampler_dtype") or dtype]
    if run.config.get("tf32") and dtype == "float32" and run.config.get("device") != "cpu":
        types.append("tf32")
    names = [str(name).removeprefix("torch.") for name in types]
    if names - AT_FIRST.keys():
        raise UserError(f"{run}/config.json: dtype must be one of {', '.join(AT_FIRST)}")
    return names


def _starts_alike(run: Run, other: Run) -> bool:
    """Whether the first gradient norm that a run logs is the other's, in more digits than float32 has."""
    for step, record in sorted(run.records.items()):
        if record.get("grad_norm"):
            theirs = other.records.get(step, {}).get("grad_norm", 0.0)
            return relative(record["grad_norm"], theirs, 0) < _BEYOND_FLOAT32
    return False
