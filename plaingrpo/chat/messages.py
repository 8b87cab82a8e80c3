"""Conversations in one form, whatever shape a file gives them. It is the form that chat templates read:

    {"role": "assistant",
     "content": text, or a list of parts if there are images,
     "reasoning_content": text,
     "tool_calls": [{"type": "function", "function": {"name": text, "arguments": a dict}}]}

The last two may be absent. Any other key stays as it is.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.chat.cells import fold, list_in, unpacked
from plaingrpo.console import excerpt

Message = dict[str, Any]
Messages = list[Message]
Prompt = str | Messages

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # in transformers' order

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
}
_CALLS = ("function_call", "tool_call", "tool_use")  # the types of a part that is a call
_KEYS_OF_A_CALL = {"name", "id", "type"}  # beside its arguments


def clean_messages(value: list[Any]) -> Messages:
    messages = [_clean_message(given) for given in value]
    for before, message in pairwise(messages):
        if before["role"] == message["role"] == "assistant" and "tool_calls" in message:
            raise UserError(
                "a tool call stands in a message of its own, so the reply before it would end without the "
                "call. Give one assistant message both its text and all its tool_calls."
            )
    return messages


def text_of(content: Any) -> str:
    """A message's text, without its images."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)
    return str(content)


def with_text(message: Message, text: str) -> Message:
    """The message with another text. A template for images reads only parts, so parts stay parts."""
    if isinstance(message["content"], str):
        return message | {"content": text}
    images = [part for part in message["content"] if part["type"] != "text"]
    return message | {"content": [*images, {"type": "text", "text": text}]}


def in_parts(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    return message


def with_calls_in_text(message: Message) -> Message:
    """For templates that have no place for calls, such as SmolLM3. The form is the one that --tools runs."""
    if not message.get("tool_calls"):
        return message
    text = text_of(message["content"])
    written = [
        json.dumps(call["function"], ensure_ascii=False, default=str) for call in message["tool_calls"]
    ]
    calls = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
    return with_text(message, f"{text}\n{calls}" if text else calls)


# ---------------------------------------------------------------------------- one message


def _clean_message(given: Any) -> Message:
    message = {}
    if isinstance(given, dict):
        message = {fold(str(key)): value for key, value in given.items() if value is not None}
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpts in message:
            message[ours] = message.pop(sharegpts)
    says_something = message.keys() & {"content", "tool_calls", "function_call", *REASONING_KEYS}
    if not isinstance(message.get("role"), str) or not says_something:
        raise UserError(f'a message needs a "role" and a "content", but one is {excerpt(repr(given))}')

    role = message["role"].strip().lower()
    role = _ROLES.get(role, role)
    content = message.get("content", "")
    calls = list_in(message.pop("tool_calls", "")) + list_in(message.pop("function_call", ""))
    thoughts = [message[key] for key in REASONING_KEYS if message.get(key)]
    if role == "function_call":  # ShareGPT's turn of calls
        role = "assistant"
        calls += list_in(content)
        content = ""
    elif isinstance(content, list) and (role != "tool" or all(map(_kind_of, content))):
        content = _proper_parts(content, thoughts, calls)
    elif not isinstance(content, str):  # a tool's result may be any value
        content = json.dumps(content, ensure_ascii=False, default=str)

    message |= {"role": role, "content": content}
    if calls:
        message["tool_calls"] = [_clean_call(call) for call in calls]
    if thoughts:
        if not all(isinstance(thought, str) for thought in thoughts):
            raise UserError(f"a message's reasoning must be text, but one is {excerpt(repr(given))}")
        thought = "\n\n".join(dict.fromkeys(thoughts))
        message |= {"reasoning_content": thought, "thinking": thought}  # templates read one of these
    return message


def _proper_parts(content: list[Any], thoughts: list[Any], calls: list[Any]) -> list[Any]:
    """The parts that are text or images. Those that are reasoning or calls are added to the two lists."""
    parts = []
    for part in content:
        kind = _kind_of(part)
        if kind is None:
            raise UserError(f"a content part must be text or an image, but one is {excerpt(repr(part))}")
        held = next(
            (part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None
        )
        if kind in REASONING_KEYS:
            thoughts.append(held)
        elif kind in _CALLS:
            calls += list_in(held or part)
        else:
            parts.append(part | {kind: held})
    return parts


def _kind_of(part: Any) -> Any:
    """The type of a content part, or None if this is no part."""
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if kind in ("text", "image", "image_url", *REASONING_KEYS, *_CALLS) else None


def _clean_call(given: Any) -> Json:
    call = unpacked(given)
    function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        others = {key: x for key, x in function.items() if key not in _KEYS_OF_A_CALL and x not in (None, "")}
        arguments = unpacked(others.get("arguments", others.get("input"))) if others else {}
        if isinstance(arguments, dict):
            identity = {"id": call["id"]} if call.get("id") else {}
            return identity | {
                "type": "function",
                "function": {"name": function["name"], "arguments": arguments},
            }
    raise UserError(
        f'a tool call needs a "name" and an object of "arguments", but one is {excerpt(repr(given))}'
    )


# ---------------------------------------------------------------------------- where a row's images go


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


def _parts(content: Any, reads_marks: bool) -> Iterator[Json]:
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


def _image_for(part: Json, waiting: list[Any]) -> Any:
    """The part's own image, or else the next of the row's."""
    for key in ("image", "path", "url", "image_url"):
        if part.get(key):
            return part[key]
    if not waiting:
        raise UserError("the prompt has more image placeholders than the row has images")
    return waiting.pop(0)
