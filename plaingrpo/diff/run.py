"""What a folder tells of a run, whether we wrote it or another trainer did."""

import re
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.config.reading import read_config
from plaingrpo.diff import metrics, rollouts
from plaingrpo.diff.rollouts import Group, Sampled
from plaingrpo.diff.weights import Weights
from plaingrpo.run_folder import disk, log_files, run_file

_OUR_LINE = re.compile(rb'\{"step": \d+, "mode": "')


class Run:
    """Updates count from 1 here. Rollouts and weights can be large, so they are read one update at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _check_folder(folder)
        self.is_ours = _is_ours(folder)
        self.config: dict[str, Any] = {}
        self.other_metrics: list[str] = []
        self._foreign_groups: dict[int, list[Group]] = {}
        self._our_groups: log_files.Rollouts | None = None
        if self.is_ours:
            self.config = run_file.read_run(folder)
            self.records = _our_records(folder)
            self._our_groups = log_files.Rollouts(folder, "train")
        else:
            self.records, self.other_metrics = metrics.read_foreign(folder / "metrics.jsonl")
            if (folder / "config.json").exists():
                self.config = read_config(folder / "config.json")
            if (folder / "rollouts.jsonl").exists():
                self._foreign_groups = rollouts.read_foreign(folder / "rollouts.jsonl")

        steps = self._our_groups.offsets if self._our_groups else self._foreign_groups
        self.sampling_updates = {done + 1 for done in steps}
        self.checkpoints: dict[int, Path] = {}
        for path in disk.checkpoints(folder):
            number = path.name.removeprefix("checkpoint-")
            if number.isdigit() and int(number):  # the others are from before the first update
                self.checkpoints[int(number)] = path
        self.last = max([0, *self.records, *self.checkpoints])
        if not self.is_ours:  # our own rollouts may end in an update that was never finished
            self.last = max([self.last, *self.sampling_updates])

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def is_finished(self) -> bool:
        """Whether final/ holds its last weights. A resumed run keeps the old final/ until it ends again."""
        is_under_way = self.is_ours and self.last < self.config.get("max_steps", 0)
        return (self.folder / "final").is_dir() and not is_under_way

    @property
    def has_known_length(self) -> bool:
        """Whether it made exactly `last` updates. A sparse log may end before its run does."""
        return self.is_finished and (self.is_ours or len(self.records) == self.last > 0)

    def sampled(self, update: int) -> Sampled:
        done = update - 1
        sampled = Sampled()
        try:
            groups = self._our_groups.groups(done) if self._our_groups else self._foreign_groups[done]
            for n, group in enumerate(groups):
                sampled.add(f"group {n}", group)
        except UserError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{self}/rollouts.jsonl: a group of step {done} cannot be read: {cause}."
            ) from error
        return sampled

    def weights(self, update: int) -> Weights:
        checkpoint = self.checkpoints[update]
        our_file = checkpoint / "tensors.safetensors"
        if our_file.exists() and (checkpoint / "state.json").exists():
            return Weights([our_file], prefix="model.")  # beside the optimizer's state, and more
        return Weights(sorted(checkpoint.glob("*.safetensors")))

    def final_weights(self) -> Weights:
        return Weights([*self.folder.glob("final/*.safetensors"), *self.folder.glob("adapter/*.safetensors")])


def _check_folder(folder: Path) -> None:
    if (folder / "metrics.jsonl").is_file():
        return
    if not folder.exists():
        raise UserError(f"there is no folder {folder}: check the path")
    message = f"{folder} is no run folder: name a folder that holds a metrics.jsonl"
    for nearby in [*sorted(folder.glob("*")), *sorted(folder.glob("runs/*")), folder.parent]:
        if (nearby / "metrics.jsonl").is_file():
            raise UserError(f"{message}, such as {nearby}")
    raise UserError(message)


def _is_ours(folder: Path) -> bool:
    """Another trainer may have copied a golden run's config.json, so the logs must be in our form too."""
    logs = [folder / name for name in disk.LOGS if (folder / name).is_file()]
    if not run_file.is_run(folder) or logs == [folder / "metrics.jsonl"]:
        return False
    for path in logs:
        with path.open("rb") as file:
            first_line = file.readline()
        if first_line and not _OUR_LINE.match(first_line):
            return False
    return True


def _our_records(folder: Path) -> metrics.Records:
    """Each update's own numbers, where they are logged. The oldest runs have only means of several."""
    logged = {record["step"]: record for record in log_files.metrics(folder) if record["mode"] == "train"}
    updates = {record["step"]: record for record in log_files.metrics(folder, "updates.jsonl")}
    for step, record in logged.items():
        is_of_one_update = step == 1 or step - 1 in logged
        if is_of_one_update or step not in updates:
            updates[step] = record
    records = {}
    for record in updates.values():
        try:
            records[metrics.step_of(record)] = metrics.compared_metrics(record)
        except ValueError as error:
            raise UserError(f"the metrics of {folder} are damaged: {error}") from error
    return dict(sorted(records.items()))
