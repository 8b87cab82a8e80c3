"""Where in a chat each of a row's images goes."""

from collections.abc import Iterator
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.messages import Messages, text_of
from plaingrpo.console import excerpt


def _parts(content: Any, reads_marks: bool) -> Iterator[dict[str, Any]]:
    """Text parts and image parts. With `reads_marks`, <image> in a text is an image part too."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for part in content:
        if part["type"] != "text":
            yield part
        elif isinstance(part["text"], str):
            pieces = part["text"].split("<image>") if reads_marks else [part["text"]]
            for n, piece in enumerate(pieces):
                if n:
                    yield {"type": "image"}
                if piece:
                    yield {"type": "text", "text": piece}
        else:
            raise UserError(f"a text part must hold text, but one is {excerpt(repr(part))}")


def _image_for(part: dict[str, Any], waiting: list[Any]) -> Any:
    """The part's own image, or else the next of the row's."""
    for key in ("image", "path", "url", "image_url"):
        if part.get(key):
            return part[key]
    if not waiting:
        raise UserError("the prompt has more image placeholders than the row has images")
    return waiting.pop(0)


def place_images(messages: Messages, listed: list[Any]) -> tuple[Messages, list[Any]]:
    """Give each image a part in the chat, and list them in order. Without images, contents become text."""
    if not listed and all(isinstance(message["content"], str) for message in messages):
        return messages, []
    placed = []
    images = []
    waiting = list(listed)
    for message in messages:
        parts = []
        for part in _parts(message["content"], reads_marks=bool(listed)):
            if part["type"] == "text":
                parts.append(part)
            else:
                images.append(_image_for(part, waiting))
                parts.append({"type": "image"})
        placed.append(message | {"content": parts})
    if waiting:
        users = [message for message in placed if message["role"] == "user"]
        if images or not users:
            raise UserError(f"the prompt has no place for {len(waiting)} of the row's images")
        users[0]["content"][:0] = [{"type": "image"} for _ in waiting]  # as in TRL: before the first question
        images = waiting
    if not images:
        placed = [message | {"content": text_of(message["content"])} for message in placed]
    return placed, images
