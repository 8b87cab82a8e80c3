"""A comparison in words, and as JSON."""

import json
import math
from typing import Any

from plaingrpo.console import count, excerpt
from plaingrpo.diff.comparison import Comparison, Difference
from plaingrpo.diff.not_compared import not_compared
from plaingrpo.diff.notes import notes
from plaingrpo.diff.settings import differing_settings
from plaingrpo.run_folder import json_values


def as_json(comparison: Comparison) -> Any:
    difference = comparison.difference
    result: dict[str, Any] = dict.fromkeys(("ok", "step", "stage", "earliest", "element", "values", "gap"))
    result["ok"] = difference is None
    result["tolerance"] = comparison.tolerance.now
    if difference:
        gap = difference.gap
        result |= {"step": difference.step, "stage": gap.stage, "earliest": difference.earliest}
        result |= {"element": gap.element, "values": list(gap.values), "gap": gap.size}
        result["tolerance"] = difference.limit
    result["updates"] = comparison.updates
    result["notes"] = notes(comparison)
    result["not_compared"] = not_compared(comparison)
    settings = differing_settings(comparison.first, comparison.second)
    result["options"] = {name: list(values) for name, values in settings.items()}
    return json_values.finite(result)


def as_text(comparison: Comparison) -> str:
    difference = comparison.difference
    lines = _parting(comparison, difference) if difference else _agreement(comparison)
    lines += notes(comparison)
    settings = differing_settings(comparison.first, comparison.second)
    if settings:
        lines.append("Options and inputs that differ:")
        lines += [f"  {name}: {_shown(a)} and {_shown(b)}" for name, (a, b) in settings.items()]
    missing = not_compared(comparison)
    if missing:
        lines.append("Not compared:")
        lines += [f"  {words}" for words in missing]
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, float) and math.isnan(value):
        return "no finite number"  # a log's null, NaN and Infinity are all read as NaN
    return excerpt(json.dumps(value, ensure_ascii=False, default=str), 80)


def _agreement(comparison: Comparison) -> list[str]:
    stages: dict[int, list[str]] = {}  # under the number of updates in which they were compared
    for stage, updates in comparison.compared.items():
        if updates:
            stages.setdefault(len(updates), []).append(stage)
    lines = [f"The runs agree through update {comparison.updates}."]
    lines += [f"  compared in {count(n, 'update')}: {', '.join(names)}" for n, names in stages.items()]
    tolerance = comparison.tolerance
    return [*lines, f"  largest gap {tolerance.largest_gap:.2g}, {_tolerance(comparison, tolerance.now)}"]


def _parting(comparison: Comparison, difference: Difference) -> list[str]:
    gap = difference.gap
    lines = [f"The runs first differ at update {difference.step}, in the {gap.stage}.", f"  {gap.element}:"]
    for run, value in zip((comparison.first, comparison.second), gap.values, strict=True):
        lines.append(f"    {_shown(value)} in {run}")
    if math.isfinite(gap.size):
        lines.append(f"  gap {gap.size:.2g}, {_tolerance(comparison, difference.limit)}")
    return lines


def _tolerance(comparison: Comparison, limit: float) -> str:
    tolerance = comparison.tolerance
    if tolerance.is_given:
        return f"--tolerance {limit:g}"
    if limit > tolerance.at_first:
        origin = f"{tolerance.at_first:g} for {tolerance.precision}"
        return f"tolerance {limit:.2g} ({origin}, widened as the gaps grew)"
    return f"tolerance {limit:g} (for {tolerance.precision})"
