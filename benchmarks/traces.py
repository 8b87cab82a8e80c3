"""The audit kit on recorded steps of other trainers: `python -m benchmarks.traces FOLDER [NAME ...]`.

FOLDER holds NAME.safetensors for each entry of its index.json. An entry has `source` (the trainer, then its
commit), `bug` (true or false) and `differences` (in words). A framework's first entry is its default.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.audit import check
from plaingrpo.config.presets import PRESETS


def print_diagnoses(folder: Path, index: dict[str, Any]) -> None:
    """What the kit finds with no flags, beside what the index says."""
    explained = 0
    slowest = 0.0
    missed = []
    accused = []
    for name, entry in index.items():
        started = time.perf_counter()
        verdict = check(folder / f"{name}.safetensors")
        seconds = time.perf_counter() - started
        slowest = max(slowest, seconds)
        explained += verdict.explained
        names_a_bug = any(finding.kind == "bug" for finding in verdict.findings)
        if entry["bug"] and not names_a_bug:
            missed.append(name)
        if names_a_bug and not entry["bug"]:
            accused.append(name)
        print(f"{name}: {'explained' if verdict.explained else 'NOT EXPLAINED'} in {seconds:.1f} s")
        print(f"  index: {'; '.join(entry['differences'])}", *verdict.findings, sep="\n  found: ")
    print(f"\nWith no flags, {explained} of {len(index)} are explained, within {slowest:.1f} s.")
    print(f"The index has a bug, and the kit names none: {', '.join(missed) or 'none'}")
    print(f"The kit names a bug, and the index has none: {', '.join(accused) or 'none'}")


def passes_under(like: str, trace: Path) -> bool:
    try:
        return check(trace, like=like).ok
    except UserError:  # the preset needs an array that the trace lacks
        return False


def print_presets(folder: Path, index: dict[str, Any]) -> None:
    """The presets under which each framework's default passes."""
    defaults: dict[str, str] = {}
    for name, entry in index.items():
        framework = entry["source"].split()[0].lower().replace("-", "_")
        if framework in PRESETS:
            defaults.setdefault(framework, name)
    for name in defaults.values():
        passes = [like for like in PRESETS if passes_under(like, folder / f"{name}.safetensors")]
        print(f"{name} passes under --like {' and '.join(passes) or 'nothing'}")


def main(folder: Path, names: list[str]) -> None:
    index = json.loads((folder / "index.json").read_bytes())
    if names:
        print_diagnoses(folder, {name: index[name] for name in names})
    else:
        print_diagnoses(folder, index)
        print_presets(folder, index)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
