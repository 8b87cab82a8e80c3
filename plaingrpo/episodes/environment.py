"""--env: the user's function that answers the model's turns."""

import reprlib
from copy import deepcopy
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.chat.messages import Messages
from plaingrpo.collate import Rollout
from plaingrpo.console import users_code
from plaingrpo.data.data import Data
from plaingrpo.data.rows import errors_at
from plaingrpo.rewards.functions import Function, name_of
from plaingrpo.rewards.transcripts import FOR_REWARDS, messages_of

LONGEST_REPLY = 1_000_000  # characters that answer one turn; the tokenizer needs hundreds of bytes for each


def length_of(messages: Messages) -> int:
    """In characters, with all that a template might write."""
    return sum(len(str(x)) for message in messages for key, x in message.items() if key != FOR_REWARDS)


def ask(env: Function, rollout: Rollout, data: Data) -> Messages:
    """The environment's reply to the last turn. With none, the episode ends."""
    problem = data[rollout.row]
    prompt = problem.prompt
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else deepcopy(prompt)
    conversation = opening + messages_of(rollout, data.chat)
    where = f"the environment {name_of(env)!r}, on row {problem.number} of {data.name},"
    with users_code(where):
        reply = env(deepcopy(problem.row), conversation)
    if reply is None:
        return []
    listed = reply if isinstance(reply, list) else [reply]
    return [_as_message(entry, where) for entry in listed]


def _as_message(reply: Any, where: str) -> Json:
    message = {"role": "user", "content": reply} if isinstance(reply, str) else reply
    texts = [message.get("role"), message.get("content")] if isinstance(message, dict) else [None]
    for text in texts:
        if not isinstance(text, str):
            raise UserError(
                f"{where} returned {reprlib.repr(reply)}. Return text, a role and content dict, a list of "
                "these, or None."
            )
        with errors_at(f"{where} returned {reprlib.repr(reply)}"):
            text.encode()  # fails on half of a surrogate pair, which the tokenizer would refuse
    return deepcopy(dict(message))
