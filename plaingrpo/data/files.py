"""Reads a data file into rows. What is ambiguous or broken is refused, with its line."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.cells import fold
from plaingrpo.console import excerpt, say
from plaingrpo.data.rows import TOO_DEEP, Row, errors_at, leaves
from plaingrpo.run_folder.json_values import as_dict, decoded

_Rows = Iterator[tuple[int, Row]]

_MAX_ROW_CHARS = 10_000_000
_GZIP = b"\x1f\x8b"  # how such a file starts

_NEXT_ROW = re.compile(r"[^\s\ufeff,]")  # joined files leave a BOM between two rows
# LaTeX with one backslash is valid JSON, in which \frac is a form feed and "rac". The first part of the
# pattern skips doubled backslashes, and the tabs that indent a line of code.
_TYPED_LATEX = re.compile(
    r"\\\\|\\n(?:\\t)+|(\\(?:b[a-z]+|frac|forall|right[a-z]*|rangle|rho|rfloor|rceil|neq|nabla|notin|times"
    r"|text[a-z]*(?=\{)|theta|tfrac|triangle|tilde|tan|tau|to)(?![a-z]))"
)
_BACKSLASH = r"In JSON, write each backslash as \\."

_HEADER_WITHIN = 30  # records at the top that may be titles
_ENOUGH_NAMES = 2  # a record that names a prompt and an answer is as good a header as any below it
_THOUSANDS_OR_DECIMALS = re.compile(r"\W*[1-9]\d{0,2},\d{3}\D{0,12}")  # perhaps with a sign or a unit


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, expected: Collection[str]) -> _Rows:
    """Each row with its line, or with 0 if the format has none.

    `expected` holds the folded names of the columns that may be read. A CSV's header is known by them.
    """
    suffix = suffix_of(path)
    try:
        if suffix in (".parquet", ".arrow"):
            rows = _arrow_rows(path)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            text = _text(path)
            if expected:  # without those it is a log, whose samples may hold any control character
                _refuse_typed_latex(text)
            rows = _json_rows(text)
        elif suffix in (".csv", ".tsv"):
            rows = _csv_rows(_text(path), "\t,;|" if suffix == ".tsv" else ",;\t|", expected)
        else:
            raise UserError("save the data as JSONL, JSON, CSV or TSV, each also as .gz, or Parquet")
        for number, (line, row) in enumerate(rows, 1):
            with errors_at(f"line {line}" if line else f"row {number}"):
                if sum(len(leaf) if isinstance(leaf, str) else 1 for leaf in leaves(row)) > _MAX_ROW_CHARS:
                    raise UserError(f"the row is longer than {_MAX_ROW_CHARS:,} characters")
            yield line, row
    except (UserError, OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}, {error}") from error


def _text(path: Path) -> str:
    raw = path.read_bytes()
    if raw.startswith(_GZIP):
        raw = gzip.decompress(raw)
    text = re.sub(r"\r\n?", "\n", decoded(raw))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"line {line}: a NUL character, so the file is damaged, or is not text")
    return text


def _refuse_typed_latex(text: str) -> None:
    for latex in _TYPED_LATEX.finditer(text):
        if latex[1]:
            line = text.count("\n", 0, latex.start()) + 1
            raise UserError(
                f"line {line}: JSON reads the start of {latex[1]} as a control character. {_BACKSLASH} "
                r"If you mean that character, spell it as in \u0009."
            )


def _json_rows(text: str) -> _Rows:
    """Objects that follow one another, perhaps inside an array."""
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        text = text.rstrip().removesuffix("]").replace("[", " ", 1)

    decoder = json.JSONDecoder(object_pairs_hook=as_dict, parse_constant=lambda _: None)  # NaN is missing
    line = 1
    start = 0
    found = _NEXT_ROW.search(text)
    while found:
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            rest = excerpt(text[error.pos : error.pos + 20])
            advice = f" {_BACKSLASH}" if text.startswith("\\", error.pos) else ""
            raise UserError(f"line {line}: this is not valid JSON at '{rest}' ({error}).{advice}") from error
        except ValueError as error:
            raise UserError(f"line {line}: {error}") from error
        except RecursionError:
            raise UserError(f"line {line}: {TOO_DEEP}") from None
        if not isinstance(row, dict):
            raise UserError(f'line {line}: a row must be an object such as {{"prompt": ...}}')
        if row:
            yield line, row
        found = _NEXT_ROW.search(text, end)


def _csv_rows(text: str, delimiters: str, expected: Collection[str]) -> _Rows:
    """Of the `delimiters`, the first is the usual one."""
    text = re.sub(r"\Asep=.", "", text)  # Excel's hint
    header_line, delimiter = _find_header(text, delimiters, expected)
    *above, body = text.split("\n", header_line - 1)
    if "".join(above).strip(f" {delimiter}"):
        say(f"The header is on line {header_line}, and what stands above it is not read.")

    first_line = body.partition("\n")[0]
    is_spaced = 0 < first_line.count(delimiter) == first_line.count(delimiter + " ")  # as in "a, b, c"
    records = _records("\n" * len(above) + body, delimiter, skipinitialspace=is_spaced, strict=True)
    _, header = next(records, (0, []))
    # A column in front may have no name, as pandas writes its index.
    names = [name.strip() or f"column_{n}" for n, name in enumerate(_without_empty_end(header), 1)]
    for line, cells in records:
        if [cell.strip("\ufeff") for cell in cells] == header:  # joined files repeat it
            continue
        with errors_at(f"line {line}"):
            if not len(_without_empty_end(cells)) <= len(names) <= len(cells):
                raise UserError(
                    f"the header has {len(names)} columns, and this row {len(cells)}: "
                    f"{excerpt(repr(cells))}. Put a cell with {delimiter!r} or a line break in double quotes."
                )
            row = as_dict(list(zip(names, cells, strict=False)))
            if delimiter == ";":  # spreadsheets use it where the comma is the decimal mark
                _refuse_unclear_commas(row, expected)
        yield line, row


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _refuse_unclear_commas(row: Row, expected: Collection[str]) -> None:
    for name, cell in row.items():
        if _THOUSANDS_OR_DECIMALS.fullmatch(cell) and fold(name) in expected:
            raise UserError(
                f"{cell} is ambiguous among semicolons, where its comma may be the decimal mark. Write "
                f"{cell.replace(',', '.')} or {cell.replace(',', '')}."
            )


def _find_header(text: str, delimiters: str, expected: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter of the first record with known names, or else of the very first."""
    ranks = {}
    for delimiter in delimiters:
        for line, cells in islice(_records(text, delimiter, skipinitialspace=True), _HEADER_WITHIN):
            known = len({fold(cell) for cell in cells}.intersection(expected))
            ranks[line, delimiter] = (min(known, _ENOUGH_NAMES), -line, len(cells))
    return max(ranks, key=ranks.__getitem__, default=(1, ","))


def _records(text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with its first line."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # splitlines would break at more than \n
    reader = csv.reader(lines, delimiter=delimiter, **dialect)
    usual_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))  # it holds for the process
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'Inside a quoted cell, write " as "".'
        raise UserError(f"line {line}: a quote is not closed properly. {advice}") from error
    finally:
        csv.field_size_limit(usual_limit)


def _arrow_rows(path: Path) -> _Rows:
    """Parquet, or an Arrow file from `save_to_disk` of the datasets library."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError("reading it needs pyarrow: pip install pyarrow") from error
    try:
        if suffix_of(path) == ".parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        else:
            batches = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))
        for batch in batches:
            for row in batch.to_pylist():  # only NaN, which pandas writes for "missing", differs from itself
                yield 0, {name: x if x == x else None for name, x in row.items()}
    except pyarrow.ArrowException as error:
        raise UserError(f"this is not a readable Parquet or Arrow file: {error}") from error
