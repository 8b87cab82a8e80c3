"""What a folder tells of a run, whether we wrote it or another trainer did."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from plaingrpo import Json, UserError
from plaingrpo.checkpoints.model_folders import newest_state
from plaingrpo.config.reading import read_config
from plaingrpo.config.settings import NOT_IN_A_REPLAY, settings_of
from plaingrpo.data.files import read_rows
from plaingrpo.diff.metrics import METRICS, Records, compared_metrics, number
from plaingrpo.diff.rollouts import Sampled, read_groups
from plaingrpo.diff.weights import Weights, weights_in
from plaingrpo.run_folder import disk, log_files, run_file

_OUR_LINE = re.compile(rb'\{"step": \d+, "mode": "')


class Run:
    """Updates count from 1 here. Rollouts and weights can be large, so they are read one update at a time."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} is no run folder: name a folder that holds a metrics.jsonl")
        self.folder = folder
        self.is_ours = _is_ours(folder)
        self.config: Json = {}
        self.records: Records = {}
        numbered = {path.name.removeprefix("checkpoint-"): path for path in disk.checkpoints(folder)}
        self.checkpoints = {int(n): path for n, path in numbered.items() if n.isdigit()}  # not the warm-up's
        self._groups: dict[int, list[Json]] = {}  # another trainer's, under the number of updates done
        if self.is_ours:
            self._read_ours()
        else:
            self._read_foreign()
        self.last = max([0, *self.records, *self.checkpoints, *(done + 1 for done in self._groups)])

    def __str__(self) -> str:
        return str(self.folder)

    def _read_ours(self) -> None:
        self.config = run_file.read_run(self.folder)
        self._index = log_files.Rollouts(self.folder, "train")
        self.sampling_updates = {done + 1 for done in self._index.offsets}
        updates = {row["step"]: row for row in log_files.metrics(self.folder, "updates.jsonl")}
        previous = 0
        for row in log_files.metrics(self.folder):
            if row["mode"] == "train":
                # A mean over several updates is used only where their own numbers are not logged.
                if row["step"] == previous + 1 or row["step"] not in updates:
                    updates[row["step"]] = row
                previous = row["step"]
        with _errors_at(f"the metrics of {self}"):
            self.records = {_step(row): compared_metrics(row) for row in updates.values()}

    def _read_foreign(self) -> None:
        if (self.folder / "config.json").exists():
            self.config = read_config(self.folder / "config.json")
        for place, row in _rows(self.folder / "metrics.jsonl"):
            with _errors_at(place):
                if _is_training(row):
                    self._add_metrics(_step(row), compared_metrics(row))
        for place, row in _rows(self.folder / "rollouts.jsonl"):
            with _errors_at(place):
                if _is_training(row):
                    self._groups.setdefault(_step(row), []).append(row)
        self.sampling_updates = {done + 1 for done in self._groups}

    def _add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """A step may have several lines."""
        for name, value in metrics.items():
            if step == 0:
                raise ValueError(
                    f"{name} is logged at step 0, but a step counts the updates done: start at 1"
                )
            record = self.records.setdefault(step, {})
            earlier = record.get(name, math.nan)
            if math.isnan(earlier):
                record[name] = value
            elif value != earlier and not math.isnan(value):
                raise ValueError(
                    f"step {step} has a second {name}: {value} after {earlier}. Log each update once, "
                    "with its micro-batches added up, in a fresh file for each run. "
                    'Give an evaluation "mode": "eval"'
                )

    def sampled(self, update: int) -> Sampled:
        done = update - 1
        with _errors_at(f"{self}/rollouts.jsonl, a group of step {done}"):
            return read_groups(self._index.groups(done) if self.is_ours else self._groups[done])

    def final_weights(self) -> Weights:
        """Empty where final/ need not be the last update's: it is the best one's, or from an earlier end."""
        if self.config.get("load_best_model_at_end"):
            return {}
        may_go_on = self.is_ours and self.last != self.config["max_steps"]
        if may_go_on and newest_state(self.folder).name != "final":
            return {}
        return weights_in(self.folder / "final", self.folder / "adapter")

    def starting_weights(self) -> Weights:
        """As far as this machine has them. Nothing is downloaded."""
        folders = [self.folder / "checkpoint-0", self.folder / "start"]
        model = self.is_ours and self.config["model"]
        if model and self.config.get("model_revision"):  # it came from the hub
            model = try_to_load_from_cache(model, "config.json", revision=self.config["model_revision"])
            model = isinstance(model, str) and Path(model).parent
        if model:
            folders.append(Path(model))
        for folder in folders:
            if folder.is_dir():
                return weights_in(folder, folder / "adapter")
        return {}

    def settings(self) -> Json:
        """What it was started with."""
        if not self.is_ours:
            return settings_of(self.config, None)
        settings = settings_of(self.config, self.folder)
        if self.config.get("replay"):
            settings = {name: x for name, x in settings.items() if name not in NOT_IN_A_REPLAY}
        # These only change the rounding, but a diff may see that.
        settings |= {"--device": self.config.get("device"), "ranks": self.config.get("ranks", 1)}
        return settings | {f"the version of {name}": x for name, x in self.config.get("versions", {}).items()}


def _is_ours(folder: Path) -> bool:
    """Another trainer may have copied a golden run's config.json, so the logs must be in our form too."""
    logs = [folder / name for name in disk.LOGS if (folder / name).is_file()]
    if not run_file.is_run(folder) or len(logs) == 1:
        return False
    for path in logs:
        with path.open("rb") as file:
            first_line = file.readline()
        if first_line and not _OUR_LINE.match(first_line):
            return False
    return True


def _rows(path: Path) -> Iterator[tuple[str, Json]]:
    """Each row of another trainer's log, after its place in words."""
    if path.exists():
        for line, row in read_rows(path, ()):
            yield f"{path}, line {line}", row


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{place}: it needs {error}.") from error
    except (ValueError, IndexError, TypeError) as error:
        raise UserError(f"{place}: {error}.") from error


def _step(row: Json) -> int:
    step = number(row["step"], "step")
    if not step.is_integer() or step < 0:
        raise ValueError(f"step must be a whole number from 0 up, not {step}")
    return int(step)


def _is_training(row: Json) -> bool:
    if row.get("mode") not in (None, "train", "eval"):
        raise ValueError('mode must be "train" or "eval"')
    # A log that was saved as a table has a null loss in the row of each evaluation. That is no NaN.
    filled = [name for name, value in row.items() if value is not None]
    has_only_eval = any(name.startswith("eval_") for name in filled) and not METRICS.keys() & filled
    return row.get("mode") != "eval" and not has_only_eval
