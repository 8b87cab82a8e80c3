"""A rollout as the user's functions see it: as messages, or as one text."""

from copy import deepcopy

from plaingrpo.chat.chat import Chat
from plaingrpo.chat.messages import Messages
from plaingrpo.chat.tool_calls import as_message
from plaingrpo.collate import Rollout
from plaingrpo.rewards.finding import thought_is_open

FOR_REWARDS = "for_rewards"  # in a tool's message: what rewards get in place of the text that the model reads
CALLS = "tools/call_frequency"  # the metric of how many calls an episode makes
FAILURES = "tools/failure_frequency"  # and of the share that fail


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
