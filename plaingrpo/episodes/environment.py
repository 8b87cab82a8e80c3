"""An episode as the user's functions see it, and the environment's reply to it."""

import re
import reprlib
from copy import deepcopy
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.messages import Messages
from plaingrpo.collate import Rollout
from plaingrpo.console import users_code
from plaingrpo.data.data import Data
from plaingrpo.episodes.tool_calls import as_message
from plaingrpo.rewards.finding import thought_is_open
from plaingrpo.rewards.functions import Function, name_of

LONGEST_REPLY = 1_000_000  # characters that answer one turn; the tokenizer needs hundreds of bytes for each
FOR_REWARDS = "for_rewards"  # in a tool's message: what rewards get in place of the text that the model reads

_HALF_A_PAIR = re.compile("[\ud800-\udfff]")


def _lead_in(rollout: Rollout, turn: int) -> list[int]:
    """The ids that a turn's prompt adds: the row's prompt, or later the replies to the turn before."""
    prompt_ids = rollout.turns[turn].prompt_ids
    if turn == 0:
        return prompt_ids
    before = rollout.turns[turn - 1]
    return prompt_ids[len(before.prompt_ids) + len(before.ids) :]


def begins_in_thought(rollout: Rollout, turn: int, chat: Chat) -> bool:
    return thought_is_open(chat.decode(_lead_in(rollout, turn), special=True))


def messages_of(rollout: Rollout, chat: Chat, for_rewards: bool = False) -> Messages:
    """All that follows the prompt: the model's turns with their calls, and the replies. All are copies."""
    messages = Messages()
    for n, turn in enumerate(rollout.turns):
        text = chat.decode(turn.ids)
        if chat.tools:
            messages.append(as_message(text, begins_in_thought(rollout, n, chat)))
        else:
            messages.append({"role": "assistant", "content": text})
        for reply in deepcopy(turn.replies):
            result = reply.pop(FOR_REWARDS, reply["content"])
            messages.append(reply | {"content": result} if for_rewards else reply)
    return messages


def transcript_of(rollout: Rollout, chat: Chat) -> str:
    """All that follows the prompt as one text, as verl decodes it. Turns never run into each other."""
    text = chat.decode(rollout.turns[0].ids)
    for n in range(1, len(rollout.turns)):
        for ids in (_lead_in(rollout, n), rollout.turns[n].ids):
            more = chat.decode(ids)
            is_apart = text[-1:].isspace() or more[:1].isspace()
            text += more if is_apart else f"\n{more}"
    return text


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


def _as_message(reply: Any, where: str) -> dict[str, Any]:
    message = {"role": "user", "content": reply} if isinstance(reply, str) else reply
    texts = [message.get("role"), message.get("content")] if isinstance(message, dict) else [None]
    for text in texts:
        if not isinstance(text, str):
            raise UserError(
                f"{where} returned {reprlib.repr(reply)}. Return text, a role and content dict, a list of "
                "these, or None."
            )
        if _HALF_A_PAIR.search(text):
            raise UserError(
                f"{where} returned half of a surrogate pair, which is not text: {reprlib.repr(reply)}"
            )
    return deepcopy(dict(message))
