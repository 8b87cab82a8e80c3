"""A conversation as the text to train on: each reply as the model would have to write it, and checked."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from plaingrpo import UserError
from plaingrpo.data._tool_calls import as_message
from plaingrpo.models import (
    MARK,
    Message,
    Messages,
    Template,
    calls_as_text,
    text_of,
    with_calls_in_text,
    with_text,
)

_OPEN = "<think>"
_CLOSE = "</think>"
_HELLO = {"role": "user", "content": "Hi"}
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>\s*")
_BARE_CALL = re.compile(r"""\{\s*"name":\s*"[^"]+",\s*"(?:arguments|parameters)":""")

# Each goes on from "in 3 demonstrations of FILE, such as row 2, ".
_LOST_TEXT = "the chat template drops some of a reply's text"
_LOST_THOUGHT = "the chat template drops a reply's reasoning"
_LOST_CALL = "the chat template drops a tool call"
_ODD_THOUGHT = "a thought does not open once and close once, if the prompt's own <think> tags are counted"
_ODD_CALL = (
    'a tool call is trained in a form that --tools does not run. It runs <tool_call>{"name": ..., '
    '"arguments": {...}}</tool_call>'
)


class Piece(NamedTuple):
    text: str
    is_trained: bool


class _Turn(NamedTuple):
    prompt: str  # all that the model has seen when the reply begins
    reply: str
    doubts: list[str]


class Conversation:
    """`trained` lists the places of the replies to learn. With `is_prefilled`, the first of them goes on
    from the message before it, which is the assistant's too."""

    def __init__(
        self, template: Template, messages: Messages, trained: list[int], is_prefilled: bool
    ) -> None:
        self.doubts: set[str] = set()  # where the trained text is not what the file said
        self._template = template
        self._messages = [self._with_thought_shown(message) for message in messages]
        self._trained = trained
        self._prefilled = trained[0] if is_prefilled else None

    def sequences(self) -> Iterator[list[Piece]]:
        """One sequence, unless the template rewrites earlier turns, as those do that drop old thoughts."""
        if len(self._trained) > 1:
            with suppress(UserError):  # the template may refuse a shortened chat
                pieces = self._in_one_pass()
                if pieces:
                    return iter([pieces])
        return self._turn_by_turn()

    def _turn_by_turn(self) -> Iterator[list[Piece]]:
        """The definition: each reply follows the very prompt that it would be sampled from."""
        pieces: list[Piece] = []
        so_far = ""
        for n in self._trained:
            turn = self._turn(self._messages[:n], n)
            self.doubts.update(turn.doubts)
            if not turn.prompt.startswith(so_far):
                yield pieces
                pieces = []
                so_far = ""
            pieces += [Piece(turn.prompt.removeprefix(so_far), False), Piece(turn.reply, True)]
            so_far = turn.prompt + turn.reply
        yield pieces

    def _in_one_pass(self) -> list[Piece] | None:
        """The same in linear time, for a template that only ever adds to what it has written.

        Each later turn is rendered right behind the first reply, without those in between. The pieces
        count only if they add up to the text of the whole conversation.
        """
        messages = self._messages
        first = self._trained[0]
        turn = self._turn(messages[:first], first)
        start = turn.prompt + turn.reply
        pieces = [Piece(turn.prompt, False), Piece(turn.reply, True)]
        doubts = set(turn.doubts)
        for previous, n in zip(self._trained, self._trained[1:], strict=False):
            turn = self._turn(messages[: first + 1] + messages[previous + 1 : n], n)
            if not turn.prompt.startswith(start):
                return None
            pieces += [Piece(turn.prompt.removeprefix(start), False), Piece(turn.reply, True)]
            doubts.update(turn.doubts)
        whole = self._template.chat_text(messages[: self._trained[-1] + 1], opening=False)
        if whole != "".join(piece.text for piece in pieces):
            return None
        self.doubts |= doubts
        return pieces

    def _turn(self, history: Messages, n: int) -> _Turn:
        """Reply n after this history: as the template writes it, unless we can write it with fewer doubts."""
        template = self._template
        message = self._messages[n]
        replies = []
        if n == self._prefilled:
            prompt = template.prompt_text(history)
            begun = text_of(history[-1]["content"]) or ""
        else:
            prompt = template.chat_text(history, opening=True)
            closed = template.chat_text(history, opening=False)
            begun = prompt.removeprefix(os.path.commonprefix([prompt, closed]))
            whole = template.chat_text([*history, message], opening=False)
            if whole.startswith(prompt):
                replies.append(whole.removeprefix(prompt))
        if not replies or _read_back(begun, replies[0], message):
            replies.append(self._write_reply(begun, message))
        turns = [_Turn(prompt, reply, _read_back(begun, reply, message)) for reply in replies]
        return min(turns, key=lambda turn: len(turn.doubts))

    def _write_reply(self, begun: str, message: Message) -> str:
        """The thought, the text, the calls and the end of the turn. `begun` is what the prompt has of it."""
        text = _fitted(begun, _with_thought(message))
        ending = self._ending(message.get("tool_calls", []))
        return text + (ending.lstrip("\n") if not text.strip() or text.endswith("\n") else ending)

    def _ending(self, calls: list[Message]) -> str:
        """What follows a reply's text: its calls, in the template's own form if it has one, and the end."""
        plain = {"role": "assistant", "content": MARK}
        opening, _, end = self._template.render([_HELLO, plain], opening=False).partition(MARK)
        if not calls:
            return end
        written = self._template.render([_HELLO, plain | {"tool_calls": calls}], opening=False)
        if MARK in written:
            ending = written.partition(MARK)[2]
        else:  # this template drops the text of a turn that calls
            ending = "\n" + written.removeprefix(opening) if written.startswith(opening) else ""
        has_all = all(call["function"]["name"] in ending for call in calls)
        return ending if has_all else f"\n{calls_as_text(calls)}{end}"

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


def plain_reply(prompt: str, message: Message) -> tuple[str, list[str]]:
    """The text that follows a prompt without a chat template, and the doubts about it."""
    reply = _with_thought(with_calls_in_text(message))
    begun = ""  # tags further up in such a prompt are instructions or examples
    if prompt.rstrip().endswith(_OPEN):
        begun = prompt[prompt.rindex(_OPEN) :]
        reply = _fitted(begun, reply)
    return reply, _read_back(begun, reply, message)


def _fitted(begun: str, text: str) -> str:
    """A reply's text, changed so that its thought opens once and closes, behind what the prompt has begun."""
    if begun.rstrip().endswith(_OPEN):  # the prompt has opened the thought
        if text.lstrip().startswith(_OPEN):
            text = text.lstrip().removeprefix(_OPEN)
            return text.removeprefix("\n") if begun.endswith("\n") else text
        return text if _CLOSE in text else f"\n{_CLOSE}\n\n{text}"
    if _CLOSE in begun:  # it has turned thinking off
        empty = _EMPTY_THOUGHT.match(text)
        return text[empty.end() :] if empty else text
    if _CLOSE in text and _OPEN not in begun + text:  # it was sampled behind a prompt that opened it
        return f"{_OPEN}\n{text}"
    return text


def _with_thought(message: Message) -> str:
    text: str = text_of(message["content"]) or ""
    thought = _reasoning(message)
    if not thought or (_CLOSE in text and thought in text):
        return text
    return f"{_OPEN}\n{thought}\n{_CLOSE}\n\n{text}"


def _reasoning(message: Message) -> str:
    reasoning = str(message.get("reasoning_content") or "").strip()
    return reasoning.removeprefix(_OPEN).removesuffix(_CLOSE).strip()


def _read_back(begun: str, reply: str, message: Message) -> list[str]:
    """Where the trained `reply` differs from what the message says."""
    thought, _, text = (text_of(message["content"]) or "").rpartition(_CLOSE)
    thoughts = [thought.strip().removeprefix(_OPEN).strip(), _reasoning(message)]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    doubts = []
    if text.strip().removeprefix(_OPEN).strip() not in reply:
        doubts.append(_LOST_TEXT)
    if not all(thought in reply for thought in thoughts):
        doubts.append(_LOST_THOUGHT)
    if re.findall(f"{_OPEN}|{_CLOSE}", begun + reply) not in ([], [_OPEN, _CLOSE]):
        doubts.append(_ODD_THOUGHT)
    if not all(call["name"] in reply for call in calls):
        doubts.append(_LOST_CALL)

    found = [call["function"] for call in as_message(reply).get("tool_calls", [])]
    calls_in_text = text.count("<tool_call>")
    has_bare_call = not calls_in_text and _BARE_CALL.search(text)
    if has_bare_call or len(found) < calls_in_text or found[calls_in_text:] != calls:
        doubts.append(_ODD_CALL)
    return doubts
