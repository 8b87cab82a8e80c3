"""Resuming a run that an older release began.

Rows are always read by today's code, from the columns that the run chose. Where that gives other tokens than
the run began with, its digest of the data differs, and the resume is refused.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from plaingrpo import UserError
from plaingrpo.config import Config
from plaingrpo.data.columns import PROMPTS, Columns, choose_columns
from plaingrpo.data.rows import Row

READING = 4  # in config.json. It rises when a correction changes what a stored run would compute.
# Runs before this reading stored no date for the chat template, held rows out by their ids, and wrote the
# calls in demonstrations in another way.
THIRD_READING = 3

_FIRST_PROMPTS = ["prompt", "question", "problem", "messages"]
_FIRST_ANSWERS = (
    "answer reward_model.ground_truth reward_spec.ground_truth ground_truth solution completion target"
).split()


def columns_under(reading: int, rows: list[Row], cfg: Config, answers: list[str]) -> Columns:
    """The columns that this reading chooses. Runs of the first two did not store theirs."""
    if reading == 1:
        columns = choose_columns(rows, cfg, _FIRST_PROMPTS, _FIRST_ANSWERS)
        return Columns(columns.prompt, columns.answer, columns.images)
    columns = choose_columns(rows, cfg, PROMPTS, answers)
    return replace(columns, system=None, history=None, variables=None) if reading == 2 else columns


@contextmanager
def resuming(folder: Path, reading: int) -> Iterator[None]:
    """Where the data of an older run is refused inside this block, say how to go on."""
    try:
        yield
    except UserError as error:
        if reading == READING:
            raise
        command = shlex.join(["python", "-m", "plaingrpo.export", str(folder), "FOLDER"])
        raise UserError(
            f"{folder} began under an older release, and cannot be resumed: {error}\n"
            "Its logs and checkpoints still open. To go on from its checkpoint, start a new run with "
            f"--model FOLDER, after\n  {command}"
        ) from error
