"""A data set, checked and tokenised in full before any training."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo._chat import Chat, Prompt
from plaingrpo._columns import Columns, expected_names, text_of
from plaingrpo._console import count, excerpt, say, warn
from plaingrpo._files import Row, fold, read_rows
from plaingrpo._hub import data_file
from plaingrpo._images import Picture, Processor, check_picture
from plaingrpo.model import ModelConfig

if TYPE_CHECKING:
    from plaingrpo._rollouts import Rollout
    from plaingrpo.grpo import Config

_NO_IMAGES = torch.empty(0, 3, 0, 0), torch.empty(0, 3, dtype=torch.long)
_ROWS_AT_ONCE = 1024


@dataclass
class Data:
    """Lists with an entry for each row. A replay has only `ids`, `pictures` and `recorded`."""

    name: str
    processor: Processor | None = None
    columns: list[str] = field(default_factory=list)
    ids: list[Sequence[int]] = field(default_factory=list)
    pictures: list[Sequence[Picture]] = field(default_factory=list)
    prompts: list[Prompt] = field(default_factory=list)
    answers: list[Any] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # in the file, from 1
    recorded: list[list["Rollout"]] = field(default_factory=list)
    _pixels: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def keep_pixels(self, rows: Iterable[int]) -> None:
        """Forget the pixels of all other rows, and with them the tower's output."""
        self._pixels = {row: self._pixels[row] for row in rows if row in self._pixels}

    def pixels(self, row: int) -> tuple[Tensor, Tensor]:
        """A row's pixel values and grid. Its whole group gets these very tensors, up to the update."""
        if not self.pictures[row] or self.processor is None:
            return _NO_IMAGES
        if row not in self._pixels:
            self._pixels[row] = self.processor.tensors(list(self.pictures[row]))
        return self._pixels[row]

    def images(self, rows: list[int]) -> dict[str, list[Tensor]]:
        """The model's image arguments for these rows: none, if they have no images."""
        if not any(self.pictures[row] for row in rows):
            return {}
        pixel_values, grids = zip(*map(self.pixels, rows), strict=True)
        return {"pixel_values": list(pixel_values), "image_grid_thw": list(grids)}

    def key(self, row: int) -> bytes:
        """Equal for rows that show the model the same thing."""
        return array("i", self.ids[row]).tobytes() + "".join(p.name for p in self.pictures[row]).encode()

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in range(len(self)):
            content = self.recorded[row] if self.recorded else self.rows[row]
            digest.update(self.key(row) + ascii(content).encode())
        return digest.hexdigest()

    def take(self, rows: list[int]) -> "Data":
        lists = ("ids", "pictures", "prompts", "answers", "rows", "numbers")
        columns: dict[str, Any] = {name: [getattr(self, name)[row] for row in rows] for name in lists}
        return replace(self, _pixels={}, **columns)


def hold_out(data: Data, amount: float, seed: int) -> tuple[Data, Data]:
    """Training and evaluation rows. Rows with the same prompt go to the same side, so nothing leaks."""
    wanted = max(1, round(amount * len(data))) if amount < 1 else int(amount)
    keys = [hashlib.sha256(b"%d " % seed + data.key(row)).digest()[:8] for row in range(len(data))]
    last = sorted(keys)[min(wanted, len(keys)) - 1]
    sides = [[row for row, key in enumerate(keys) if (key <= last) == held] for held in (False, True)]
    if not sides[0]:
        raise UserError(
            f"--eval_holdout {amount:g} leaves none of the {len(data)} rows of {data.name} to train on"
        )
    say(f"Held out {count(len(sides[1]), 'row')} for evaluation.")
    return data.take(sides[0]), data.take(sides[1])


@dataclass
class Loader:
    cfg: "Config"
    chat: Chat
    model: ModelConfig
    processor: Processor | None

    def file(self, name: str) -> Data:
        path = data_file(name)
        return self.rows(name, read_rows(path, expected_names(self.cfg)), path.parent)

    def rows(self, name: str, numbered: Iterable[tuple[int, Row]], folder: Path = Path()) -> Data:
        data, lines = Data(name, self.processor), array("q")

        @contextmanager
        def at(row: int | None) -> Iterator[None]:
            try:
                yield
            except (UserError, UnicodeEncodeError) as error:
                place = (
                    ""
                    if row is None
                    else f", row {row + 1}" + (f" (line {lines[row]})" if lines[row] else "")
                )
                cause = error if isinstance(error, UserError) else "the prompt holds half of a surrogate pair"
                raise UserError(f"{name}{place}: {cause}") from error

        spellings: dict[str, str] = {}  # each way that a column is written, to the one that we keep
        kept, known = dict[str, str](), expected_names(self.cfg)
        for line, row in numbered:
            lines.append(line)
            for key in row:
                if key not in spellings:
                    spellings[key] = kept.setdefault(
                        fold(key), fold(key) if fold(key) in known else key.strip()
                    )
            data.rows.append({spellings[key]: value for key, value in row.items()})
            if len(data.rows[-1]) < len(row):
                with at(len(lines) - 1):
                    raise UserError(
                        f"two of its columns differ only in case or spacing: {', '.join(row):.200}"
                    )
        if not data.rows:
            raise UserError(f"{name} holds no rows")
        data.columns, data.numbers = list(kept.values()), list(range(1, len(lines) + 1))
        with at(None):
            columns = Columns(data.rows, data.columns, self.cfg, self.chat.template is not None)

        cut, limit = 0, self.cfg.max_prompt_length
        for start in range(0, len(data.rows), _ROWS_AT_ONCE):
            texts = []
            for n in range(start, min(start + _ROWS_AT_ONCE, len(data.rows))):
                with at(n):
                    texts.append(self._add(data, *columns.read(data.rows[n]), folder))
            for n, (text, encoding) in enumerate(zip(texts, self.chat.encode(texts), strict=True), start):
                with at(n):
                    ids = self.chat.with_bos(encoding.ids)
                    if limit and len(ids) > limit:
                        opening = len(text) - self.chat.opening(data.prompts[n])
                        ids, cut = self.chat.cut(text, encoding, opening, limit), cut + 1
                    self._check(ids)
                    data.ids.append(array("i", ids))
        self._describe(data, columns, cut)
        return data

    def pictures(self, images: list[Any], folder: Path) -> Sequence[Picture]:
        if images and self.processor is None:
            raise UserError(f"it has an image, but {self.chat.source.name} is a text-only model")
        return tuple(check_picture(image, folder) for image in images)

    def _add(self, data: Data, prompt: Prompt, answer: Any, images: list[Any], folder: Path) -> str:
        """Returns the prompt's text, with the tokens that stand for its images."""
        pictures = self.pictures(images, folder)
        data.prompts.append(prompt)
        data.answers.append(None if isinstance(answer, str) and not answer.strip() else answer)
        data.pictures.append(pictures)
        text = self.chat.render(prompt)
        text.encode()
        if self.processor is None:
            return text
        first, *pieces = text.split("<image>")
        if len(pieces) != len(pictures):
            raise UserError(
                f"the prompt has {len(pieces)} <image> placeholders for {count(len(pictures), 'image')}"
            )
        return first + "".join(
            self.processor.placeholder(p) + rest for p, rest in zip(pictures, pieces, strict=True)
        )

    def _check(self, ids: list[int]) -> None:
        context, new = self.model.max_position_embeddings, self.cfg.max_completion_length
        if not ids:
            raise UserError("the prompt has no tokens")
        if max(ids) >= self.model.vocab_size:
            raise UserError(
                f"the prompt has token {max(ids)}, but the model knows only {self.model.vocab_size}"
            )
        if len(ids) + new > context:
            raise UserError(
                f"{len(ids)} prompt tokens and {new} new ones do not fit the model's context of {context}. "
                "Set --max_prompt_length, or lower --max_completion_length."
            )

    def _describe(self, data: Data, columns: Columns, cut: int) -> None:
        missing = data.answers.count(None)
        answer = (
            f"answer from {columns.answer or 'the last assistant turn'}"
            if missing < len(data)
            else "no answer"
        )
        images = f", {count(sum(map(len, data.pictures)), 'image')}" if any(data.pictures) else ""
        prompt = columns.prompt or "--prompt_template"
        size = count(len(data), "row") + images
        say(f"{data.name}: {size}; prompt from {prompt}, {answer}. The first prompt:")
        say("  " + excerpt(self.chat.decode(data.ids[0], special=True), 400))
        if 0 < missing < len(data):
            warn(f"no answer in {count(missing, 'row')}, such as row {data.answers.index(None) + 1}.")
        if self.cfg.max_prompt_length:
            say(f"--max_prompt_length {self.cfg.max_prompt_length} cut {count(cut, 'row')} of {len(data):,}.")
        system = self.cfg.system_prompt
        if system and (
            own := sum(isinstance(p, list) and text_of(p[0]["content"]) != system for p in data.prompts)
        ):
            warn(
                f"--system_prompt leaves {count(own, 'row')} with a system message of their own as they are."
            )
