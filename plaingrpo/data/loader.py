"""Turns a table into prompts. All of it is checked and tokenised before any training."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.cutting import cut
from plaingrpo.chat.images import Picture
from plaingrpo.chat.omissions import Omissions
from plaingrpo.config import Config
from plaingrpo.console import count, excerpt, say
from plaingrpo.data.columns import ANSWERS, Columns
from plaingrpo.data.data import Data, Problem
from plaingrpo.data.migration import READING, columns_under
from plaingrpo.data.row_reader import Contents, RowReader
from plaingrpo.data.rows import errors_at
from plaingrpo.data.table import Table, read_table, table_in_memory

_ROWS_AT_ONCE = 1024  # for the tokenizer, which works on them in parallel
SHOWN = 400  # characters of the first row


@dataclass
class Loader:
    """Reads a run's data sets. A resumed run has the `reading` that it began with."""

    cfg: Config
    chat: Chat
    start: Path = field(default_factory=Path.cwd)  # where relative paths begin; a reward may change directory
    reading: int = READING
    stored: Json = field(default_factory=dict)  # a resumed run's inputs, from its config.json
    columns: dict[str, list[Json]] = field(default_factory=dict)  # under train, eval or sft
    loaded: list[tuple[Data, RowReader]] = field(default_factory=list)
    omissions: Omissions = field(default_factory=Omissions)

    def file(self, name: str, purpose: str = "train") -> Data:
        return self._load(read_table(name, self.start, self.cfg), purpose)

    def dataset(self, name: str, rows: Iterable[Mapping[str, Any]], purpose: str) -> Data:
        return self._load(table_in_memory(name, rows, self.start, self.cfg), purpose)

    def reader(self, table: Table, purpose: str, cfg: Config, answers: list[str]) -> RowReader:
        """Settle the table's columns. `answers` are the usual names for the answer, best first."""
        if not table.rows:
            raise UserError(f"{table.name} holds no rows")
        chosen = self.columns.setdefault(purpose, [])
        stored = self.stored.get("columns", {}).get(purpose, [])
        with errors_at(table.name):
            columns = columns_under(self.reading, table.rows, cfg, answers)
        if len(chosen) < len(stored):
            columns = Columns(**stored[len(chosen)])
        chosen.append(asdict(columns))
        return RowReader(table, columns, cfg, self.chat.template)

    def prompted(self, reader: RowReader, row: int) -> tuple[Contents, Sequence[Picture], str]:
        """What a row says, its pictures, and the text that the model is given for it."""
        contents = reader.read(reader.table.rows[row])
        pictures = self.chat.pictures(contents.images, reader.table.paths[row].parent)
        text = contents.template.prompt_text(contents.prompt)
        text.encode()  # fails on half of a surrogate pair, which the tokenizer would refuse without a row
        if isinstance(contents.prompt, list):
            self.omissions.check(contents.template, contents.prompt)
        return contents, pictures, self.chat.show_pictures(text, pictures)

    def _load(self, table: Table, purpose: str) -> Data:
        reader = self.reader(table, purpose, self.cfg, ANSWERS)
        data = Data(table.name, self.chat, [], table.columns, table.origins)
        rows_cut = 0
        for start in range(0, len(table.rows), _ROWS_AT_ONCE):
            rows_cut += self._add(data, reader, range(start, min(start + _ROWS_AT_ONCE, len(table.rows))))
        _describe(data, reader.columns)
        if self.cfg.max_prompt_length:
            say(f"--max_prompt_length cut {count(rows_cut, 'row')} of {len(data):,}.")
        self.loaded.append((data, reader))
        return data

    def _add(self, data: Data, reader: RowReader, rows: range) -> int:
        """Add a problem for each of these rows. Returns how many --max_prompt_length has cut."""
        table = reader.table
        limit = self.cfg.max_prompt_length
        batch = []
        for row in rows:
            with table.at(row):
                batch.append(self.prompted(reader, row))
        encodings = self.chat.tokenizer.encodings([text for _, _, text in batch])
        rows_cut = 0
        for row, (contents, pictures, text), encoding in zip(rows, batch, encodings, strict=True):
            with table.at(row):
                ids = self.chat.add_bos(encoding.ids)
                if limit and len(ids) > limit:
                    ids = cut(
                        self.chat.with_template(contents.template), contents.prompt, text, encoding, limit
                    )
                    rows_cut += 1
                check_ids(ids, self.cfg.max_completion_length, self.chat)
                problem = Problem(
                    ids=array("i", ids),
                    prompt=contents.prompt,
                    pictures=pictures,
                    answer=reader.gold(contents),
                    answer_column=reader.columns.answer,
                    asked=contents.asked,
                    row=table.rows[row],
                    number=row + 1,
                    template=contents.template,
                )
            data.problems.append(problem)
        return rows_cut


def check_ids(ids: Sequence[int], to_sample: int, chat: Chat) -> None:
    """Refuse ids that the model cannot read, or cannot follow with `to_sample` more."""
    vocabulary = chat.sizes.vocab_size
    context = chat.sizes.max_position_embeddings
    if not ids:
        raise UserError("the prompt has no tokens")
    if max(ids) >= vocabulary:
        raise UserError(f"it has token {max(ids)}, but the model knows only {vocabulary}")
    if len(ids) + to_sample > context:
        raise UserError(
            f"with its reply, {len(ids) + to_sample} tokens do not fit the model's context of {context}. "
            "Shorten the row; for a prompt, set --max_prompt_length or lower --max_completion_length."
        )


def _describe(data: Data, columns: Columns) -> None:
    size = count(len(data), "row")
    pictures = sum(len(problem.pictures) for problem in data)
    if pictures:
        size += f", {count(pictures, 'image')}"
    unanswered = [problem.number for problem in data if problem.answer is None]
    answer = f"answer from {columns.answer or 'the last assistant turn'}"
    if len(unanswered) == len(data):
        answer = "no answer"
    elif unanswered:
        answer += f" (none in {count(len(unanswered), 'row')}, such as row {unanswered[0]})"
    prompt = columns.prompt or "--prompt_template"
    say(f"{data.name}: {size}; prompt from {prompt}, {answer}. The first prompt:")
    say("  " + excerpt(data.chat.decode(data[0].ids, special=True), SHOWN))
