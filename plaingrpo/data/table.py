"""The rows of one data set as its files have them, with one spelling for each column."""

from array import array
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.cells import fold
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.data.columns import ANSWERS, PROMPTS, lower_case_names, names_in
from plaingrpo.data.files import read_rows, suffix_of
from plaingrpo.data.paths import find_files
from plaingrpo.data.rows import Row, errors_at
from plaingrpo.run_folder.json_values import as_json


class Table:
    """It knows where each row came from, so that an error can name the place."""

    def __init__(self, name: str, cfg: Config) -> None:
        self.name = name
        self.rows: list[Row] = []
        self.origins: list[str] = []  # a lasting name for its files; none for rows in memory
        self.is_all_text = False  # as in CSV
        self.has_added_nulls = False  # as in Parquet, where each dict gets the keys of all the others
        self.lower_case = lower_case_names(cfg)
        self._names: dict[str, str] = {}  # each folded name, to the spelling that we keep
        self._lines = array("q")  # of each row, or 0 if its file has no lines
        self.paths: list[Path] = []  # of each row's file

    @property
    def columns(self) -> list[str]:
        return list(self._names.values())

    def add(self, path: Path, rows: Iterable[tuple[int, Row]]) -> None:
        for line, row in rows:
            self.paths.append(path)
            self._lines.append(line)
            self.rows.append({self._spelling(key): value for key, value in row.items()})
            if len(self.rows[-1]) < len(row):
                with self.at(len(self.rows) - 1):
                    raise UserError(f"two columns differ only in case or spacing: {excerpt(', '.join(row))}")

    def _spelling(self, key: str) -> str:
        folded = fold(key)
        return self._names.setdefault(folded, folded if folded in self.lower_case else key.strip())

    def at(self, row: int) -> AbstractContextManager[None]:
        """Put the row's place in front of any error."""
        place = f"{self.name}, row {row + 1}"
        if self._lines[row]:
            shard = f" of {self.paths[row].name}" if self.paths[0] is not self.paths[-1] else ""
            place += f" (line {self._lines[row]}{shard})"
        return errors_at(place)


def read_table(name: str, start: Path, cfg: Config) -> Table:
    """`name` is as in --train_file. Relative paths begin at `start`."""
    paths, lasting_name = find_files(name, start)
    table = Table(name, cfg)
    table.origins = [lasting_name]
    table.is_all_text = suffix_of(paths[0]) in (".csv", ".tsv")
    table.has_added_nulls = suffix_of(paths[0]) in (".parquet", ".arrow")
    for path in paths:
        table.add(path, read_rows(path, table.lower_case | names_in([*PROMPTS, *ANSWERS])))
    return table


def table_in_memory(name: str, dataset: Iterable[Mapping[str, Any]], start: Path, cfg: Config) -> Table:
    rows = list(dataset) if isinstance(dataset, Iterable) else [dataset]
    for row in rows:
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise UserError(f"{name} must be a sequence of dicts, such as one split of a datasets.Dataset")
    table = Table(name, cfg)
    table.has_added_nulls = hasattr(dataset, "features")  # a datasets.Dataset, which is Arrow inside
    table.add(start / name, ((0, as_json(row)) for row in rows))
    return table
