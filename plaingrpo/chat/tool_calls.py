"""Reads the calls in a model's text: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

import json
import re

from plaingrpo import Json

_CALL = re.compile(r"(?s)<tool_call>(.*?)(?:</tool_call>|\Z)")  # a stop string may have cut the last tag off


def find_calls(text: str, in_thought: bool = False) -> list[re.Match[str]]:
    """Each call, with its JSON as group 1. One that the model only thinks about is none.

    `in_thought` says that the prompt has opened <think>.
    """
    thought, closing_tag, rest = text.rpartition("</think>")
    if in_thought and not closing_tag:
        return []
    start = len(thought + closing_tag)
    end = start + len(rest.partition("<think>")[0])
    return list(_CALL.finditer(text, start, end))


def parse_call(body: str) -> tuple[str, Json]:
    """The tool's name and its arguments."""
    call = json.loads(body)
    arguments = call.get("arguments", {}) if isinstance(call, dict) else None
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise ValueError('a call looks like {"name": "...", "arguments": {...}}')
    return as_valid_text(call["name"]), arguments


def as_valid_text(text: str) -> str:
    """With "?" for each half of a surrogate pair, which JSON can spell and a tokenizer refuses."""
    return text.encode(errors="replace").decode()


def as_message(text: str, in_thought: bool = False) -> Json:
    """The model's turn as rewards see it: as in TRL, its calls are in `tool_calls` and not in the text."""
    calls = []
    kept = []  # the text around them; a malformed call stays in it
    position = 0
    for call in find_calls(text, in_thought):
        try:
            name, arguments = parse_call(call[1])
        except (ValueError, RecursionError):
            continue
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
        kept.append(text[position : call.start()])
        position = call.end()
    if not calls:
        return {"role": "assistant", "content": text}
    content = "".join(kept) + text[position:]
    return {"role": "assistant", "content": content.rstrip(), "tool_calls": calls}
