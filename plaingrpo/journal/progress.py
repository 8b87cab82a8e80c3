"""What the journal remembers of a run, beside its tensors. Samples and data order follow from the step."""

import math
from dataclasses import dataclass, field, replace

from plaingrpo import Json
from plaingrpo.journal.metrics import SAMPLER_GAP, Sums, add_sums, means

_LATEST = ("grad_norm", "learning_rate")  # as in TRL, a record has their last value and not their mean


@dataclass
class Progress:
    """How far the run has come, and what it has yet to log. It goes into each checkpoint as JSON."""

    step: int = 0  # updates done
    evaluated: bool = False  # after the last of them
    num_tokens: int = 0
    log_sizes: dict[str, int] = field(default_factory=dict)  # in bytes
    warm_up_losses: None = None  # a checkpoint from inside the warm-up has these in place of the rest

    # The last update's metrics, until they are in updates.jsonl.
    update: dict[str, float] = field(default_factory=dict)
    own_of_update: Sums = field(default_factory=dict)  # what an edit has added to the loop's record

    # Since the last record in metrics.jsonl: sums for the means, and the numbers that are not averaged.
    own_unlogged: Sums = field(default_factory=dict)
    unlogged: dict[str, list[float]] = field(default_factory=dict)

    @staticmethod
    def from_json(saved: Json) -> "Progress":
        """A checkpoint may hold every update's numbers in `unlogged`, so they are noted again one by one."""
        saved.pop("streaks", None)  # stored runs have this, and nothing reads it
        progress = replace(Progress(**saved), unlogged={})
        for name, values in saved["unlogged"].items():
            for value in values or [math.nan]:
                progress.note({name: value})
        return progress

    def note(self, metrics: dict[str, float]) -> None:
        """Keep these numbers for the next record. NaN means that there was nothing to measure."""
        for name, value in metrics.items():
            values = [] if math.isnan(value) else [value]
            if name in _LATEST:
                self.unlogged[name] = values
            elif name == SAMPLER_GAP:
                self.unlogged[name] = sorted(self.unlogged.get(name, []) + values)[-1:]
            else:
                add_sums(self.own_unlogged, {name: [sum(values), len(values)]})

    def take_update(self) -> Json:
        """The last update's line for updates.jsonl. Its own numbers then count toward the next record."""
        line = self.update | means(self.own_of_update)
        add_sums(self.own_unlogged, self.own_of_update)
        self.update = {}
        self.own_of_update = {}
        return line

    def take_record(self) -> Json:
        """The mean of each metric since the last record. The next record starts here."""
        record = means(self.own_unlogged) | {name: x[0] if x else None for name, x in self.unlogged.items()}
        self.unlogged = {}
        self.own_unlogged = {}
        return record
