"""Conversations in one form, whatever shape a file gives them. It is the form that chat templates read:

    {"role": "assistant",
     "content": text, or a list of parts if there are images,
     "reasoning_content": text,
     "tool_calls": [{"type": "function", "function": {"name": text, "arguments": a dict}}]}

The last two may be absent. Any other key stays as it is.
"""

import json
from contextlib import suppress
from typing import Any

from plaingrpo import UserError
from plaingrpo.console import excerpt
from plaingrpo.models._cells import fold, unpacked

Message = dict[str, Any]
Messages = list[Message]
Prompt = str | Messages

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # in transformers' order
WEIGHT_KEYS = ("weight", "loss", "loss_mask", "loss_weight", "train", "training", "trainable")

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_CALLS = ("function_call", "tool_call", "tool_use")  # as a role, or as the type of a part
_TEXTS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")  # where such a part has its text
_IMAGES = ("image", "image_url")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_OTHER_KEYS_OF_A_CALL = ("name", "id", "call_id", "type", "index")


def clean_messages(value: list[Any]) -> Messages:
    messages: Messages = []
    for given in value:
        message = _clean_message(given)
        if messages and _adds_calls_to(messages[-1], message):
            messages[-1] = _merged(messages[-1], message)
        else:
            messages.append(message)
    return messages


def text_of(content: Any) -> Any:
    """The text of a list of messages (its last), or of typed content parts. Other values stay."""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        if "role" in content[-1]:
            return text_of(content[-1].get("content"))
        return "".join(part.get("text") or "" for part in content)
    return content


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


def calls_as_text(calls: list[dict[str, Any]]) -> str:
    """In the form that --tools runs."""
    written = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in calls]
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def with_calls_in_text(message: Message) -> Message:
    """For templates that have no place for calls, such as SmolLM3's."""
    if not message.get("tool_calls"):
        return message
    text = text_of(message["content"])
    calls = calls_as_text([_clean_call(call) for call in message["tool_calls"]])
    return with_text(message, f"{text}\n{calls}" if text else calls)


# ---------------------------------------------------------------------------- one message


def _clean_message(given: Any) -> Message:
    fields = unpacked(given)
    message = {}
    if isinstance(fields, dict):
        message = {fold(str(key)): value for key, value in fields.items() if value is not None}
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpts in message:
            message[ours] = message.pop(sharegpts)
    may_be_silent = message.keys() & {"tool_calls", "function_call", *REASONING_KEYS}
    if not isinstance(message.get("role"), str) or not ("content" in message or may_be_silent):
        raise UserError(f'a message needs a "role" and a "content", but one is {excerpt(repr(given))}')

    role = message["role"].strip().lower()
    content = message.get("content", "")
    calls = _listed(message.pop("tool_calls", "")) + _listed(message.pop("function_call", ""))
    if role in _CALLS:
        role = "assistant"
        content, more_calls = _read_calling_turn(content)
        calls += more_calls
    role = _ROLES.get(role, role)
    content, thought, more_calls = _read_content(content, role)
    calls += more_calls

    message |= {"role": role, "content": content}
    if calls:
        message["tool_calls"] = [_clean_call(call) for call in calls]
    thoughts = [_as_text(message[key]) for key in REASONING_KEYS if key in message]
    if thoughts or thought:
        thought = next((text for text in thoughts if text.strip()), thought)
        message |= {"reasoning_content": thought, "thinking": thought}  # templates read one of these
    return message


def _as_text(reasoning: Any) -> str:
    """Some files give reasoning as a list of paragraphs, or of parts."""
    if isinstance(reasoning, list):
        return "\n\n".join(_as_text(paragraph) for paragraph in reasoning)
    if not isinstance(reasoning, dict):
        return "" if isinstance(reasoning, bool) else str(reasoning)  # `thinking: true` is no thought
    text = _first(reasoning, *REASONING_KEYS, *_TEXT_KEYS, "summary")
    if text is not None:
        return _as_text(text)
    is_empty_part = "type" in reasoning
    return "" if is_empty_part else json.dumps(reasoning, ensure_ascii=False, default=str)


def _listed(value: Any) -> list[Any]:
    value = unpacked(value)
    if isinstance(value, (list, tuple)):
        return list(value)
    return [value] if value else []


def _read_calling_turn(content: Any) -> tuple[Any, list[Any]]:
    """The text and the calls of ShareGPT's `function_call`: one call or a list, perhaps after a thought."""
    if not isinstance(content, str):
        return "", _listed(content)
    if "<tool_call>" in content:  # they are written out already
        return content, []
    thought, closing, calls = content.rpartition("</think>")
    return thought + closing, _listed(calls.strip())


def _read_content(content: Any, role: str) -> tuple[Any, str, list[Any]]:
    """The content proper, and the reasoning and the calls that were among its parts."""
    if isinstance(content, str):
        return content, "", []
    listed = content if isinstance(content, list) else [content]
    are_parts = bool(listed) and all(_kind_of(part) in (*_TEXTS, *_IMAGES) for part in listed)
    if isinstance(content, (int, float)) or (role == "tool" and not are_parts):  # a result may be any value
        return json.dumps(content, ensure_ascii=False, default=str), "", []

    parts = []
    thoughts = []
    calls = []
    for part in listed:
        kind = _kind_of(part)
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif kind in _TEXTS:
            others = {key: x for key, x in part.items() if key not in _TEXT_KEYS and x is not None}
            parts.append(others | {"type": "text", "text": _first(part, *_TEXT_KEYS)})
        elif kind in _IMAGES and part.get("value"):
            parts.append({"type": "image", "image": part["value"]})
        elif kind in REASONING_KEYS:
            thoughts.append(_as_text(part))
        elif kind in _CALLS:
            calls += _listed(_first(part, kind, "value") or part)
        else:
            parts.append(part)  # an image, or something that `place_images` refuses
    return parts, "".join(thoughts), calls


def _kind_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _clean_call(given: Any) -> dict[str, Any]:
    call = unpacked(given)
    function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'a tool call needs a "name" and "arguments", but one is {excerpt(repr(given))}')
    known = (*_ARGUMENT_KEYS, *_OTHER_KEYS_OF_A_CALL)
    unknown = [key for key, value in function.items() if key not in known and value is not None]
    if unknown and _first(function, *_ARGUMENT_KEYS) is None:
        raise UserError(f'the call of {function["name"]} has "{unknown[0]}", but no "arguments"')
    arguments = _first(function, *_ARGUMENT_KEYS) or {}
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # some files have encoded them twice
            arguments = json.loads(arguments)
    identity = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": unpacked(arguments)}
    return identity | {"type": "function", "function": function}


# ---------------------------------------------------------------------------- a turn in several messages


def _adds_calls_to(before: Message, message: Message) -> bool:
    """A turn that ends without its calls would end the episode, so they belong to the message before them."""
    both_reply = before["role"] == message["role"] == "assistant"
    weigh_the_same = all(before.get(key) == message.get(key) for key in WEIGHT_KEYS)
    both_think = before.get("reasoning_content") and message.get("reasoning_content")
    return both_reply and "tool_calls" in message and weigh_the_same and not both_think


def _merged(before: Message, message: Message) -> Message:
    texts = [text_of(part["content"]) for part in (before, message)]
    merged = with_text(message | before, "\n".join(text for text in texts if text))
    if message.get("reasoning_content"):
        merged |= {key: message[key] for key in ("reasoning_content", "thinking")}
    return merged | {"tool_calls": before.get("tool_calls", []) + message["tool_calls"]}
