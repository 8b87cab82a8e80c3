"""--max_prompt_length: drops a prompt's earliest text, and keeps what the chat template needs."""

import os
import re

from tokenizers import Encoding

from plaingrpo import Json, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.messages import Prompt
from plaingrpo.chat.template import MARK

_AFTER_SPECIAL = re.compile(r"\s*(?:(?:system|user|assistant|model|tool)\b:?\n*)?", re.IGNORECASE)
# Such as <|user|>, [INST], <<SYS>>, and "USER:" or "### Instruction:" right before a message.
_PLAIN_MARKER = re.compile(r"\s*([<\[]+[^\s<\[\"]*?[>\]]+|(?:#+ )?\w+:(?=\s*$))\n*")
_WORDS_IN_A_MARKER = 2  # more than these between two messages are prose, such as a default system message


def _hide(message: Json) -> Json:
    if isinstance(message["content"], str):
        return message | {"content": MARK}
    return message | {"content": [part | {"text": MARK} for part in message["content"]]}


def _plain_markers(chat: Chat, prompt: Prompt, text: str) -> set[int]:
    """The places in `text` where the template has written role markers that are no special tokens."""
    if isinstance(prompt, str):
        return set()
    between_messages = chat.template.prompt_text([_hide(message) for message in prompt]).split(MARK)
    tokens = {chat.tokenizer.added[n].content for n in chat.tokenizer.markers}
    places: set[int] = set()
    end = 0
    for piece in between_messages:
        start = text.find(piece, end)
        if start < 0:
            continue
        end = start + len(piece)
        if len(piece.split()) <= _WORDS_IN_A_MARKER:
            places.update(range(start, end))
            continue
        for marker in _PLAIN_MARKER.finditer(piece):
            if marker[1] not in tokens:
                places.update(range(start + marker.start(), start + marker.end()))
    return places


def _length_of_opening(chat: Chat, prompt: Prompt) -> int:
    """How many characters at the prompt's end belong to the assistant's turn."""
    if isinstance(prompt, str):
        return 0
    is_prefilled = prompt[-1]["role"] == "assistant" and len(prompt) > 1
    whole = chat.template.prompt_text(prompt)
    closed = chat.template.chat_text(prompt[:-1] if is_prefilled else prompt, opening=False)
    return len(whole) - len(os.path.commonprefix([whole, closed]))


def cut(chat: Chat, prompt: Prompt, text: str, encoding: Encoding, limit: int) -> list[int]:
    """The ids of `text` without its earliest ordinary tokens, so that `limit` are left.

    Special tokens and role markers stay, as does everything that opens the assistant's turn.
    """
    ids = encoding.ids
    opening = len(text) - _length_of_opening(chat, prompt)
    in_markers = _plain_markers(chat, prompt, text)
    ordinary = []
    kept_until = 0  # the role's name and the line break behind a special token stay with it
    for n, (start, end) in enumerate(encoding.offsets):
        is_plain_marker = end - 1 in in_markers or (start in in_markers and not text[start].isspace())
        if ids[n] in chat.tokenizer.markers:
            role = _AFTER_SPECIAL.match(text, end)
            kept_until = role.end() if role else end
        elif start < opening and end > kept_until and not is_plain_marker:
            ordinary.append(n)
    excess = len(chat.add_bos(ids)) - limit
    if excess >= len(ordinary):
        raise UserError(
            f"the prompt's chat markers and image tokens alone take {limit + excess - len(ordinary)} "
            f"tokens, which leaves no text within --max_prompt_length {limit}. Raise the limit."
        )
    dropped = set(ordinary[:excess])
    return chat.add_bos([token for n, token in enumerate(ids) if n not in dropped])
