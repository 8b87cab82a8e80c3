"""Multi-turn episodes: asks the environment for its next message, and builds the next turn's prompt."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from plaingrpo import UserError
from plaingrpo._chat import Chat
from plaingrpo._console import users_code, warn
from plaingrpo._data import Data
from plaingrpo._functions import Function, name_of
from plaingrpo._rollouts import Rollout

if TYPE_CHECKING:
    from plaingrpo.grpo import Config


@dataclass
class Episodes:
    env: Function | None
    cfg: "Config"
    chat: Chat
    context: int
    _warned: bool = False

    def next_turns(self, rollouts: list[Rollout], data: Data) -> list[tuple[Rollout, list[int]]]:
        """Note each newest reply as text. Returns the rollouts that go on, each with its next prompt."""
        waiting = []
        for rollout in rollouts:
            turn = rollout.turns[-1]
            rollout.messages.append({"role": "assistant", "content": self.chat.decode(turn.ids)})
            if self.env is None or len(rollout.turns) == self.cfg.max_turns:
                continue
            if (message := self._ask(self.env, rollout, data)) is None:
                continue
            # The sampled ids go on as they are. Only the environment's text is tokenised.
            is_chat = not isinstance(data.prompts[rollout.row], str)
            ids = turn.prompt_ids + turn.ids + self.chat.bridge(turn.ids[-1], message, is_chat)
            if len(ids) + self.cfg.max_completion_length <= self.context:
                rollout.messages.append(message)
                waiting.append((rollout, ids))
            elif not self._warned:
                self._warned = True
                warn(
                    f"an episode ended early, since another turn would not fit the context of {self.context}."
                )
        return waiting

    def _ask(self, env: Function, rollout: Rollout, data: Data) -> dict[str, str] | None:
        prompt = data.prompts[rollout.row]
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        where = f"the environment {name_of(env)!r}, on row {data.numbers[rollout.row]} of {data.name},"
        with users_code(lambda: where):
            reply = env(*copy.deepcopy((data.rows[rollout.row], opening + rollout.messages)))
        if reply is None:
            return None
        message = {"role": "user", "content": reply} if isinstance(reply, str) else reply
        if not isinstance(message, dict) or not all(
            isinstance(message.get(k), str) for k in ("role", "content")
        ):
            raise UserError(f"{where} returned {reply!r:.80}. Return text, a role and content dict, or None.")
        return message
