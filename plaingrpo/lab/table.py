"""The table of a comparison, for the terminal and for a spreadsheet."""

import csv
import io
import re
import statistics
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from plaingrpo import UserError
from plaingrpo.report.curves import Records, series, with_spread

Results = dict[str, list[Records]]  # for each arm, what its run on each seed yielded

# What a spreadsheet may take for a formula, a number, a truth value or a date.
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_PLAIN_TEXT = re.compile(rf"[\W\d]|(true|false)\s*$|({_MONTH})[a-z]*\W*\d", re.IGNORECASE)


class Line(NamedTuple):
    """A line of the table. Each list has a number for each seed."""

    label: str
    values: list[list[float]]  # for each metric
    differences: list[list[float]]  # for each metric, from the first arm on the same seed; or empty


def table_of(results: Results, names: list[str]) -> list[Line]:
    """Where the first arm started, and then where each arm ended."""
    lines: list[Line] = []
    for arm, runs in results.items():
        curves = [list(series(runs, name).values()) for name in names]
        if not all(curves):
            logged = ", ".join(dict.fromkeys(key for record in runs[0] for key in record))
            raise UserError(
                f"not every run of {arm!r} logged {names[curves.index([])]}. The first has: {logged}"
            )
        ends = [curve[-1] for curve in curves]
        if lines:
            lines.append(Line(arm, ends, np.subtract(ends, lines[1].values).tolist()))
        else:
            lines += [Line("start", [curve[0] for curve in curves], []), Line(arm, ends, [])]
    return lines


def as_text(table: list[Line], titles: Collection[str]) -> str:
    cells = [[line.label, *map(with_spread, line.values)] for line in table]
    text = _aligned([["", *titles], *cells])
    cells = [[line.label, *(with_spread(x, "+.3f") for x in line.differences)] for line in table[2:]]
    if cells:
        text += f"\nThe difference from {table[1].label}, seed by seed\n" + _aligned([["", *titles], *cells])
    return text


def _aligned(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n" + "".join("   ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in cells)


def as_csv(table: list[Line], titles: Collection[str]) -> bytes:
    header = ["arm", "seeds"]
    for title in titles:
        header += [f"{title} {column}" for column in ("mean", "std", "difference", "difference std")]

    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_kept_as_text, header))
    for line in table:
        cells: list[object] = [_kept_as_text(line.label), len(line.values[0])]
        for n, values in enumerate(line.values):
            cells += _mean_and_std(values)
            cells += _mean_and_std(line.differences[n]) if line.differences else [None, None]
        writer.writerow(cells)
    return file.getvalue().encode("utf-8-sig", "backslashreplace")  # the mark tells Excel that it is UTF-8


def _mean_and_std(values: list[float]) -> list[float | None]:
    return [statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None]


def _kept_as_text(text: str) -> str:
    return f"'{text}" if _NOT_PLAIN_TEXT.match(text) else text
