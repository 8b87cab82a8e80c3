"""Which column holds the prompt, which the answer, and so on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.cells import fold, unpacked
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.data.rows import Row

CHATS = ["messages", "conversations"]
PROMPTS = ["prompt", "question", "problem", *CHATS, "instruction", "query", "input"]
ANSWERS = (
    "answer reward_model.ground_truth reward_spec.ground_truth ground_truth final_answer expected_answer "
    "solution completion target answers answerkey output response"
).split()
REPLIES = ["completion", "output", "response", "solution"]  # what a demonstration prefers to a bare answer
# Rows keep these names in lower case, and all others as the file spells them. Fingerprints depend on it.
_LOWER_CASE = (
    "prompt question problem messages answer reward_model.ground_truth reward_spec.ground_truth ground_truth "
    "solution completion target image images nums"
).split()
# In --prompt_template: a doubled brace, or spaces, {name} and perhaps :lettered. "\boxed{}" is no field.
FIELD = re.compile(r"\{\{|\}\}|(?P<space> *)\{(?P<name>[^\W\d][\w. -]*)(?P<lettered>:lettered)?\}")


@dataclass(frozen=True)
class Columns:
    """Each is a dotted path, or None if the rows have no such thing. A run stores them in its config.json."""

    prompt: str | None = None  # None under --prompt_template
    answer: str | None = None
    images: str | None = None
    input: str | None = None  # this and the next two are Alpaca's
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    variables: str | None = None  # for the chat template


def template_fields(template: str | None) -> list[str]:
    return [field["name"] for field in FIELD.finditer(template or "") if field["name"]]


def names_in(paths: Iterable[str | None]) -> set[str]:
    """The folded names of the columns that these paths may begin in. A name itself may hold a dot."""
    names = set()
    for path in paths:
        if path:
            names |= {fold(path), fold(path.partition(".")[0])}
    return names


def lower_case_names(cfg: Config) -> set[str]:
    return names_in(
        [*_LOWER_CASE, cfg.prompt_column, cfg.answer_column, *template_fields(cfg.prompt_template)]
    )


def lookup(value: Any, path: str | None) -> Any:
    """The value at a dotted path, whatever the letter case, or None."""
    if path is None:
        return None
    if isinstance(value, dict) and path in value:
        return value[path]
    if isinstance(value, dict):
        members = {fold(str(name)): member for name, member in value.items()}
    elif isinstance(value, list):
        members = {str(n): member for n, member in enumerate(value)}
    else:
        return None
    head, _, rest = path.partition(".")
    if rest and fold(path) not in members:
        return lookup(unpacked(members.get(fold(head))), rest)
    return members.get(fold(path))


def choose_columns(rows: list[Row], cfg: Config, prompts: list[str], answers: list[str]) -> Columns:
    """Pick columns by name, among those that have a value in some row. The usual names come best first."""
    names = dict.fromkeys(name for row in rows for name in row)
    folded = set(map(fold, names))
    listing = excerpt(", ".join(names), 300)

    def first(paths: Iterable[str]) -> str | None:
        for path in paths:
            if names_in([path]) & folded and any(lookup(row, path) is not None for row in rows):
                return path
        return None

    for given in (cfg.prompt_column, cfg.answer_column):
        if given and not first([given]):
            raise UserError(f"it has no column {given!r}. Its columns are {listing}.")
    prompt = None if cfg.prompt_template else cfg.prompt_column or first(prompts)
    if prompt is None and not cfg.prompt_template:
        raise UserError(
            f"none of its columns ({listing}) is named {', '.join(prompts)}. Name the prompt with "
            '--prompt_column, or build one with --prompt_template "... {column} ...".'
        )
    answer = cfg.answer_column or first(path for path in answers if path != prompt)
    taken = names_in([prompt, answer, *template_fields(cfg.prompt_template)])

    def free(*names: str) -> str | None:
        return first(name for name in names if name not in taken)

    is_alpaca = prompt == "instruction" and cfg.prompt_column != "instruction"
    return Columns(
        prompt=prompt,
        answer=answer,
        images=first(["images", "image"]),
        input=first(["input"]) if is_alpaca else None,
        system=free("system", "system_prompt"),
        history=free("history"),
        tools=first(["tools"]),
        variables=free("chat_template_kwargs"),
    )
