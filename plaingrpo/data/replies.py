"""A conversation as the text to train on: each reply as the model would have to write it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from plaingrpo import UserError
from plaingrpo.chat.messages import Message, Messages, text_of, with_calls_in_text, with_text
from plaingrpo.chat.template import HELLO, MARK, Template
from plaingrpo.console import excerpt

_OPEN = "<think>"
_CLOSE = "</think>"
_THINK_TAGS = re.compile("</?think>")
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>\s*")
_TAG = re.compile(r"<[^\s<>/]+>|\[[^\s\[\]/]+\]")  # one that opens, such as <think> or [THINK]


class Piece(NamedTuple):
    text: str
    is_trained: bool


class Conversation:
    """`trained` lists the places of the replies to learn. With `is_prefilled`, the first of them goes on
    from the message before it, which is the assistant's too."""

    def __init__(
        self, template: Template, messages: Messages, trained: list[int], is_prefilled: bool
    ) -> None:
        self._template = template
        self._messages = [self._with_thought_shown(message) for message in messages]
        self._trained = trained
        self._prefilled = trained[0] if is_prefilled else None

    def sequences(self) -> Iterator[list[Piece]]:
        """Each reply follows the very prompt that it would be sampled from.

        That makes one sequence, unless the template rewrites earlier turns, as by dropping old thoughts.
        """
        pieces: list[Piece] = []
        so_far = ""
        for n in self._trained:
            prompt, reply = self._turn(n)
            if not prompt.startswith(so_far):
                yield pieces
                pieces = []
                so_far = ""
            pieces += [Piece(prompt.removeprefix(so_far), False), Piece(reply, True)]
            so_far = prompt + reply
        yield pieces

    def _turn(self, n: int) -> tuple[str, str]:
        """All that the model has seen when reply n begins, and that reply.

        The reply is as the template writes it, unless the template loses some of it.
        """
        template = self._template
        history = self._messages[:n]
        message = self._messages[n]
        if n == self._prefilled:
            prompt = template.prompt_text(history)
            begun = text_of(history[-1]["content"])
        else:
            prompt = template.chat_text(history, opening=True)
            closed = template.chat_text(history, opening=False)
            begun = prompt.removeprefix(os.path.commonprefix([prompt, closed]))
            whole = template.chat_text([*history, message], opening=False)
            if whole.startswith(prompt):
                with suppress(UserError):
                    return prompt, _read_back(begun, whole.removeprefix(prompt), message)
        text = _fitted(begun, _with_thought(message))
        # The template writes the calls and the end of the turn, behind a mark that stands for the text.
        marked = {key: message[key] for key in message.keys() & {"role", "tool_calls"}} | {"content": MARK}
        ending = template.render([HELLO, marked], opening=False).partition(MARK)[2]
        if not text.strip() or text.endswith("\n"):
            ending = ending.lstrip("\n")
        return prompt, _read_back(begun, text + ending, message)

    def _with_thought_shown(self, message: Message) -> Message:
        """If the template has no place for reasoning, it goes in front of the text."""
        if message["role"] != "assistant" or not message.get("reasoning_content"):
            return message
        if self._template.reads_reasoning:
            return message
        text = _with_thought(message)
        if not text_of(message["content"]):  # templates put their own line break in front of a call
            text = text.removesuffix("\n")
        return with_text(message, text)


def plain_reply(prompt: str, message: Message) -> str:
    """The text that follows a prompt without a chat template."""
    reply = _with_thought(with_calls_in_text(message))
    tag = _tag_at_end(prompt)  # tags further up in such a prompt are instructions or examples
    return _fitted(prompt[prompt.rindex(tag) :], reply) if tag else reply


def _tag_at_end(text: str) -> str:
    tags = _TAG.findall(text)
    return tags[-1] if tags and text.rstrip().endswith(tags[-1]) else ""


def _fitted(begun: str, text: str) -> str:
    """A reply's text behind what the prompt has begun of it: no tag opens twice, and a thought closes."""
    tag = _tag_at_end(begun)
    if tag and text.lstrip().startswith(tag):
        text = text.lstrip().removeprefix(tag)
        return text.removeprefix("\n") if begun.endswith("\n") else text
    if tag == _OPEN and _CLOSE not in text:
        return f"\n{_CLOSE}\n\n{text}"
    if _CLOSE in begun:  # the prompt has turned thinking off
        return _EMPTY_THOUGHT.sub("", text)
    if _CLOSE in text and _OPEN not in begun + text:  # it was sampled behind a prompt that opened it
        return f"{_OPEN}\n{text}"
    return text


def _with_thought(message: Message) -> str:
    text = text_of(message["content"])
    thought = message.get("reasoning_content", "").strip().removeprefix(_OPEN).removesuffix(_CLOSE).strip()
    if not thought or (_CLOSE in text and thought in text):
        return text
    return f"{_OPEN}\n{thought}\n{_CLOSE}\n\n{text}"


def _read_back(begun: str, reply: str, message: Message) -> str:
    """The `reply`, if behind `begun` it says all that the message says, and opens each tag once."""
    written = _with_thought(message)
    for tag in _TAG.findall(begun):
        if tag in written and tag in reply:
            raise UserError(f"the prompt has opened {tag} already, and the reply opens it again. Keep one.")
    if _THINK_TAGS.findall(begun + reply) not in ([], [_OPEN, _CLOSE]):
        raise UserError(f"a reply's thought must open once and close once, as in {_OPEN}...{_CLOSE}")
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    for piece in [*_THINK_TAGS.split(written), *names]:
        if piece.strip().removeprefix(_tag_at_end(begun)).strip() not in reply:
            raise UserError(f"the chat template drops {excerpt(repr(piece))}. See --chat_template_path.")
    return reply
