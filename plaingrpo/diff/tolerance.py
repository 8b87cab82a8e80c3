"""How large a gap rounding can explain. docs/regression.md gives the reasons for these numbers."""

from plaingrpo import UserError
from plaingrpo.diff.gap import Gap, relative
from plaingrpo.diff.run import Run

_AT_FIRST = {"float64": 1e-10, "float32": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
_HEADROOM = 100  # rounding is uneven: one update's gap can be this many times the largest before it
_QUIET_UPDATES = 10  # before it may widen: a small fault shows within these, and rounding does not
_FASTEST_GROWTH = 1.25  # in one update
_WIDEST = 0.5
_BEYOND_FLOAT32 = 1e-12  # only float64 agrees with float64 this well


class Tolerance:
    """Training magnifies rounding a little in each update, whereas a fault makes the gap jump.

    So the tolerance widens slowly, and only while the gaps are growing towards it.
    """

    def __init__(self, first: Run, second: Run, given: float | None) -> None:
        self.is_given = given is not None
        precisions = [_precision(first, second), _precision(second, first)]
        self.precision = max(precisions, key=lambda name: _AT_FIRST[name])
        self.at_first = _AT_FIRST[self.precision] if given is None else given
        self.now = self.at_first
        self.largest_gap = 0.0  # of those that drift and have passed

    def limit(self, gap: Gap) -> float:
        if gap.drifts or self.is_given:
            return self.now
        return min(self.at_first, _AT_FIRST["float32"])  # nobody takes advantages or rates in half precision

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


def _precision(run: Run, other: Run) -> str:
    """The coarsest type that a run computes in. A trainer that does not say is taken to use float32."""
    dtype = run.config.get("dtype")
    if dtype is None:
        is_exact = other.config.get("dtype") == "float64" and _starts_alike(run, other)
        return "float64" if is_exact else "float32"
    types = [dtype, run.config.get("sampler_dtype") or dtype]
    if run.config.get("tf32") and dtype == "float32" and run.config.get("device") != "cpu":
        types.append("tf32")
    names = [str(name).removeprefix("torch.") for name in types]
    for name in names:
        if name not in _AT_FIRST:
            raise UserError(f"{run}/config.json: dtype must be one of {', '.join(_AT_FIRST)}, not {name!r}")
    return max(names, key=lambda name: _AT_FIRST[name])


def _starts_alike(run: Run, other: Run) -> bool:
    """Whether the first gradient norm that a run logs is the other's, in more digits than float32 has."""
    for step, record in run.records.items():
        if record.get("grad_norm"):
            theirs = other.records.get(step, {}).get("grad_norm", 0.0)
            return relative(record["grad_norm"], theirs, 0) < _BEYOND_FLOAT32
    return False
