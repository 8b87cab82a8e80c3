"""Finds the prompt, the answer and the images in rows of any of the usual shapes."""

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from plaingrpo import UserError
from plaingrpo._chat import Messages, Prompt
from plaingrpo._files import Row, fold

if TYPE_CHECKING:
    from plaingrpo.grpo import Config

PROMPTS = ("prompt", "question", "problem", "messages")
ANSWERS = (
    "answer reward_model.ground_truth reward_spec.ground_truth ground_truth solution completion target"
).split()
_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w. -]*)\}")  # "\boxed{}" is no field, and stays as it is
_MISSING = object()


def expected_names(cfg: "Config") -> set[str]:
    """The column names that mean something to this run."""
    paths = [*PROMPTS, *ANSWERS, "image", "images", "nums", cfg.prompt_column, cfg.answer_column]
    paths += _FIELD.findall(cfg.prompt_template or "")
    return {fold(name) for path in paths if path for name in (path, path.partition(".")[0])}


def lookup(value: Any, path: str) -> Any:
    """The value at a dotted path, whatever the letter case, or _MISSING."""
    if isinstance(value, dict):
        if path in value:
            return value[path]
        members = {fold(name): member for name, member in value.items()}
    else:
        members = {str(n): member for n, member in enumerate(value)} if isinstance(value, list) else {}
    head, _, rest = path.partition(".")
    if fold(path) in members or not rest or fold(head) not in members:
        return members.get(fold(path), _MISSING)
    return lookup(members[fold(head)], rest)


def _messages(value: Any) -> Messages:
    messages = []
    for message in value:
        clean = {fold(k): x for k, x in message.items() if x is not None} if isinstance(message, dict) else {}
        if not isinstance(clean.get("role"), str) or not isinstance(clean.get("content"), (str, list)):
            raise UserError(f'a message needs a "role" and a "content", but one is {message!r:.80}')
        messages.append(clean | {"role": clean["role"].strip().lower()})
    return messages


def text_of(content: Any) -> Any:
    """The text of a list of messages (its last), or of typed content parts. Other values stay."""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        if "role" in content[-1]:
            return text_of(content[-1].get("content"))
        return "".join(part.get("text") or "" for part in content)
    return content


class Columns:
    def __init__(self, rows: list[Row], names: Iterable[str], cfg: "Config", has_template: bool) -> None:
        self.cfg, self.has_template, self.names = cfg, has_template, list(names)
        self.prompt = None if cfg.prompt_template else self._choose(rows, cfg.prompt_column, PROMPTS)
        self.answer = self._choose(rows, cfg.answer_column, [path for path in ANSWERS if path != self.prompt])
        self.images = self._choose(rows, None, ("images", "image"))
        if self.prompt is None and not cfg.prompt_template:
            raise UserError(
                f"none of its columns ({', '.join(self.names):.300}) is named {', '.join(PROMPTS)}. Name the "
                'prompt with --prompt_column, or build one with --prompt_template "... {column} ...".'
            )

    def _choose(self, rows: list[Row], given: str | None, usual: Iterable[str]) -> str | None:
        folded = set(map(fold, self.names))
        for path in [given] if given else usual:
            possible = {fold(path), fold(path.partition(".")[0])} & folded
            if possible and any(lookup(row, path) not in (_MISSING, None) for row in rows):
                return path
        if given:
            raise UserError(f"it has no column {given!r}. Its columns are {', '.join(self.names):.300}.")
        return None

    def _fill(self, row: Row, field: re.Match[str]) -> str:
        if field[1] is None:
            return field[0][0]
        if (value := lookup(row, field[1])) in (_MISSING, None):
            raise UserError(
                f"--prompt_template needs {field[0]}, which this row lacks. Write a plain brace twice."
            )
        return str(value)

    def read(self, row: Row) -> tuple[Prompt, Any, list[Any]]:
        """A row's prompt, its answer (None if it has none) and its images."""
        answer = lookup(row, self.answer) if self.answer else None
        prompt: Any
        if self.prompt is None:
            prompt = _FIELD.sub(lambda field: self._fill(row, field), self.cfg.prompt_template or "")
        else:
            prompt = lookup(row, self.prompt)
        if self.prompt == "messages" and isinstance(prompt, str):  # a chat in a table's cell
            prompt = _json_cell(prompt, "messages")
        if isinstance(prompt, list):
            prompt = _messages(prompt)
            if prompt and prompt[-1]["role"] == "assistant" and self.prompt != "prompt":
                reply = prompt.pop()["content"]
                answer = answer if self.answer else reply
        if not isinstance(prompt, (str, list)) or not (prompt.strip() if isinstance(prompt, str) else prompt):
            found = (
                "is missing or empty"
                if prompt is _MISSING or not prompt or isinstance(prompt, str)
                else f"is {prompt!r:.60}"
            )
            raise UserError(f"the prompt ({self.prompt}) must be text or a list of messages, but it {found}")

        images = lookup(row, self.images) if self.images else None
        if isinstance(images, str) and images.lstrip().startswith("["):
            images = _json_cell(images, "images")
        images = [] if images in (_MISSING, None, "") else images if isinstance(images, list) else [images]
        system = self.cfg.system_prompt
        if isinstance(prompt, str) and self.has_template and (self.prompt != "prompt" or system or images):
            prompt = [{"role": "user", "content": prompt}]
        if system and isinstance(prompt, str):
            prompt = f"{system}\n\n{prompt}"
        elif system and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        if isinstance(prompt, list):
            prompt, images = _place_images(prompt, images)
        return prompt, None if answer is _MISSING else text_of(answer), images


def _json_cell(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{column} must be a JSON list, but it is {text:.60}") from error


def _place_images(messages: Messages, listed: list[Any]) -> tuple[Messages, list[Any]]:
    """Give each image a part in the chat, and list them in order. Without images, contents become text."""
    if not listed and all(isinstance(message["content"], str) for message in messages):
        return messages, []
    placed, images, waiting = [], [], list(listed)
    for message in messages:
        content, parts = message["content"], list[dict[str, str]]()
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "text" and isinstance(part.get("text"), str):
                pieces = re.split("(<image>)", part["text"]) if listed else [part["text"]]
                slots = [None if piece == "<image>" and listed else piece for piece in pieces if piece]
            elif kind in ("image", "image_url"):
                if own := next((part[k] for k in ("image", "path", "url", "image_url") if part.get(k)), None):
                    waiting.insert(0, own)
                slots = [None]
            else:
                raise UserError(f"a content part must be text or an image, but one is {part!r:.80}")
            for text in slots:
                if text is None and not waiting:
                    raise UserError("the prompt has more image placeholders than the row has images")
                images += [waiting.pop(0)] if text is None else []
                parts.append({"type": "image"} if text is None else {"type": "text", "text": text})
        placed.append(message | {"content": parts})
    if waiting:
        users = [message for message in placed if message["role"] == "user"]
        if images or not users:
            raise UserError(f"the prompt has no place for {len(waiting)} of the row's images")
        users[0]["content"][:0] = [{"type": "image"} for _ in waiting]  # as in TRL: before the first question
        images = waiting
    if not images:
        placed = [message | {"content": text_of(message["content"]) or ""} for message in placed]
    return placed, images
