"""A data set in memory: each row as a checked and tokenised prompt, with its answer."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plaingrpo import Json, Tensors
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.images import Picture
from plaingrpo.chat.messages import Prompt
from plaingrpo.chat.template import Template
from plaingrpo.collate import Rollout
from plaingrpo.data.rows import Row

_NO_IMAGES = {"pixel_values": torch.empty(0, 3, 0, 0), "image_grid_thw": torch.empty(0, 3, dtype=torch.long)}
_PIXELS_KEPT = 1024  # rows


@dataclass(frozen=True, slots=True)
class Problem:
    """One row of the data, as the model and the rewards get it."""

    ids: Sequence[int]  # of the prompt
    prompt: Prompt = ""
    pictures: Sequence[Picture] = ()
    answer: Any = None
    answer_column: str | None = None  # where the answer stood; None for a chat's last turn
    asked: Sequence[str] = ()  # what the user says in the prompt, without a system message or a template
    row: Row = field(default_factory=dict)  # as the file has it
    number: int = 1  # in the file, from 1
    template: Template | None = None  # for its later turns, if it may have tools or variables of its own

    def key(self) -> bytes:
        """Equal for problems that show the model the same thing."""
        return array("i", self.ids).tobytes() + "".join(picture.name for picture in self.pictures).encode()


@dataclass(repr=False)
class Data:
    """A sequence of problems."""

    name: str
    chat: Chat
    problems: list[Problem] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)  # lasting names of its files; none for rows in memory
    reading: Json = field(default_factory=dict)  # how the run read its files, for config.json
    is_held_out: bool = True  # False for evaluation rows that the user gave as training rows too
    groups: list[list[Rollout]] = field(default_factory=list)  # in a replay, the one recorded for each row
    epoch_size: int = 0  # of the run that a replay comes from, if its file says
    _pixels: dict[int, Tensors] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, row: int) -> Problem:
        return self.problems[row]

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.problems)

    @cached_property
    def rows(self) -> list[Row]:
        return [problem.row for problem in self]

    @property
    def has_chats(self) -> bool:
        return any(isinstance(problem.prompt, list) for problem in self)

    def pixels(self, row: int) -> Tensors:
        """A row's pixel values and grid. Its whole group gets these very tensors, up to the update."""
        if not self[row].pictures:
            return _NO_IMAGES
        if row not in self._pixels:
            self._pixels[row] = self.chat.pixels(self[row].pictures)
        return self._pixels[row]

    def images(self, rows: list[int]) -> dict[str, list[Tensor]]:
        """The image arguments of `sample` and `log_probs` for these rows: none, if they have no images."""
        shown = {row for row in rows if self[row].pictures}
        if not shown:
            return {}
        is_new_batch = not shown <= self._pixels.keys()
        if is_new_batch or len(self._pixels) > _PIXELS_KEPT:
            self._pixels = {row: pixels for row, pixels in self._pixels.items() if row in shown}
        return {name: [self.pixels(row)[name] for row in rows] for name in _NO_IMAGES}

    def fingerprint(self) -> str:
        return fingerprint_of(self, is_in_memory=self.name in ("train_dataset", "eval_dataset"))


def fingerprint_of(problems: Iterable[Problem], is_in_memory: bool = False) -> str:
    """Stored runs hold this digest, so what goes into it must never change."""
    digest = hashlib.sha256()
    for problem in problems:
        content = ascii(problem.row)
        if is_in_memory:  # an object's address varies
            content = re.sub(r" at 0x\w+", "", content)
        digest.update(problem.key() + content.encode())
    return digest.hexdigest()


def joined(parts: list[Data]) -> Data:
    """Several files' rows as one data set. Rows are then numbered through all of them."""
    if len(parts) == 1:
        return parts[0]
    problems = [problem for part in parts for problem in part]
    columns = [name for part in parts for name in part.columns]
    return replace(
        parts[0],
        name=" + ".join(part.name for part in parts),
        problems=[replace(problem, number=n) for n, problem in enumerate(problems, 1)],
        columns=list(dict.fromkeys(columns)),
        origins=[origin for part in parts for origin in part.origins],
    )
