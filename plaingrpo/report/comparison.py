"""Several runs on one page. Runs that differ in nothing but their seed become one arm."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from plaingrpo import AnyPath, Json, UserError, Values
from plaingrpo.config.options import as_flags, as_list
from plaingrpo.config.settings import differing_settings, settings_of
from plaingrpo.console import warn
from plaingrpo.report.charts import charts_of
from plaingrpo.report.curves import Records, colour, last_values
from plaingrpo.report.page import write_page
from plaingrpo.run_folder import log_files, run_file

_SCRIPT = "the training script"  # two of a run's settings
_FUNCTIONS = "the code of the functions"
_REWARDS = {
    "reward": "last training reward",
    "eval_reward": "last evaluation reward",
    "eval_greedy_reward": "last greedy reward",
}


class Arm(NamedTuple):
    """The runs that share a line of the table, and a colour."""

    label: str
    folders: list[Path]
    curves: list[Records]
    cells: dict[str, str]  # by the title of their column


def write_comparison(output: Path, arms: list[Arm], notes: list[str]) -> Path:
    """Write the page. The notes are also printed."""
    for note in notes:
        warn(note)
    return write_page(
        output,
        "comparison.html",
        title="Comparison",
        notes=notes,
        columns=dict.fromkeys(title for arm in arms for title in arm.cells),
        arms=arms,
        colour=colour,
        charts=charts_of([arm.curves for arm in arms]),
    )


def compare_runs(folders: Sequence[AnyPath], output: AnyPath) -> Path:
    """Write one page that overlays the runs' curves. In a notebook, the result shows it."""
    paths = [Path(folder).expanduser().resolve() for folder in folders]
    configs = {path: run_file.read_run(path) for path in paths}
    output = Path(output).expanduser()
    if output.suffix.lower() not in (".html", ".htm") or not paths:
        raise UserError(f"name at least one run, and an output that ends in .html (it is {output})")

    settings = {path: _settings(config, path) for path, config in configs.items()}
    alike: dict[Path, list[Path]] = {}  # by the first run of each arm
    for path in configs:
        first = next(other for other in configs if not differing_settings(settings[path], settings[other]))
        alike.setdefault(first, []).append(path)

    arms = []
    notes = []
    for first, runs in alike.items():
        label = _label(settings[first], list(settings.values()), configs[first]["inputs"])
        cells = last_values(list(map(log_files.comparable, runs)), _REWARDS)
        arms.append(Arm(label, runs, list(map(log_files.curves, runs)), cells))
        [(seed, times)] = Counter(configs[path].get("seed") for path in runs).most_common(1)
        if times > 1:
            notes.append(
                f"seed {seed} is repeated, in the arm of {first}. Those are not independent runs, so the "
                "arm's mean counts that seed more than once, and its spread is too small."
            )
    return write_comparison(output, arms, notes)


def _settings(config: Json, folder: Path) -> Values:
    """All that could change a run's curves, but for the seed."""
    settings = settings_of(config, folder)
    del settings["--seed"]
    settings.setdefault(_SCRIPT, config["inputs"].get("program", "grpo.py"))  # format 1 kept no copy of it
    return settings


def _label(settings: Values, others: list[Values], inputs: Json) -> str:
    """What sets a run apart from any of the others."""
    files = {_SCRIPT: inputs.get("program", "grpo.py"), _FUNCTIONS: ", ".join(inputs.get("code", ()))}
    words = []
    for name in sorted({name for other in others for name in differing_settings(settings, other)}):
        value = settings[name]
        if name.startswith("--"):
            words.append(as_flags({name.removeprefix("--"): "none" if value is None else value}))
        else:
            words.insert(0, f"{files.get(name, name)} (version {'_'.join(as_list(value))})")
    return " ".join(words) or "The same options"
