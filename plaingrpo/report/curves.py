"""A metric over the updates of several runs, and its drawing: their mean, with a band."""

import io
import math
import statistics
from typing import Any

import numpy as np

from plaingrpo import Json

Records = list[Json]  # of one run
Series = dict[int, list[float]]  # at each step, each run's value

_MOST_POINTS = 125  # a longer curve is averaged down to this many
_FEW_POINTS = 25  # below this, each point is marked
_COLOURS = "#2563a8 #d9730d #2f855a #b3261e #7a4fb3 #8c564b #d458a6 #59636e #8a8a00 #0e9aa7".split()
# The same runs give the same small file, a $ in a label stays a $, and three labels fit under one panel.
_STYLE: Any = {"svg.hashsalt": "", "svg.fonttype": "none", "text.parse_math": False}
_STYLE |= {"font.size": 9, "legend.handlelength": 1, "legend.columnspacing": 1}


def series(runs: list[Records], name: str) -> Series:
    """Each run's value of a metric, at the steps at which all of them have one."""
    found = [_by_step(records, name) for records in runs]
    steps = sorted(set(found[0]).intersection(*found))
    return {step: [run[step] for run in found] for step in steps}


def _by_step(records: Records, name: str) -> dict[int, float]:
    values = {}
    for record in records:
        value = record.get(name)
        if isinstance(value, (int, float)) and math.isfinite(value):
            values[record["step"]] = value
    return values


def with_spread(values: list[float], style: str = ".3f") -> str:
    """Their mean, and the standard deviation if there are several."""
    mean = format(statistics.mean(values), style)
    return f"{mean} ± {statistics.stdev(values):.3f}" if len(values) > 1 else mean


def last_values(runs: list[Records], titles: dict[str, str]) -> dict[str, str]:
    """Each metric under its title, at the last step at which all of the runs have it."""
    cells = {}
    for name, title in titles.items():
        curve = series(runs, name)
        if curve:
            cells[title] = with_spread(curve[max(curve)])
    return cells


def colour(n: int) -> str:
    return _COLOURS[n % len(_COLOURS)]


def picture(panels: dict[str, dict[str, Series]], has_legend: bool) -> bytes:
    """An SVG image with a titled panel for each set of labelled curves. A curve's place gives its colour."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with rc_context(_STYLE):
        figure = Figure(figsize=(3.8 * len(panels), 2.8), layout="constrained")
        lines = {}
        for place, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), place, title=title, xlabel="updates")
            for n, (label, curve) in enumerate(curves.items()):
                if curve:
                    lines[label] = _draw_one(axes, curve, colour(n))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
            axes.grid(color="#e4e7eb")
            axes.spines[["top", "right"]].set_visible(False)
        if has_legend:
            figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _draw_one(axes: Any, curve: Series, colour: str) -> Any:
    """The runs' mean as a line, which is returned, in a band from the lowest to the highest."""
    points = min(len(curve), _MOST_POINTS)
    steps = [window[-1] for window in np.array_split(list(curve), points)]
    windows = np.array_split(list(curve.values()), points)
    runs = np.array([window.mean(0) for window in windows])  # [points, runs]
    axes.fill_between(steps, runs.min(1), runs.max(1), color=colour, alpha=0.15, linewidth=0)
    marker = "." if points < _FEW_POINTS else ""
    return axes.plot(steps, runs.mean(1), marker=marker, color=colour, linewidth=1.4)[0]
