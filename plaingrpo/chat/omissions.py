"""A chat template can drop a whole kind of message without any error. This finds out, and refuses."""

import re

from plaingrpo import UserError
from plaingrpo.chat.messages import Message, Messages, text_of, with_text
from plaingrpo.chat.template import Template

_OTHER_TEXT = "PLAINGRPO0OTHER"
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


class Omissions:
    """Each kind of thing is tried once, where it first occurs: does the text change if it changes?"""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def check(self, template: Template, messages: Messages) -> None:
        if template.tools and "tools" not in self._tried:
            self._compare("tools", template.attempt(messages), template.with_tools(None).attempt(messages))
        for n, message in enumerate(messages):
            role = message["role"]
            if role not in _USUAL_ROLES and role not in re.split("['\"]", template.text or ""):
                raise UserError(f"the chat template knows no role {role!r}. Use {', '.join(_USUAL_ROLES)}.")
            kind = "system messages inside a chat" if n and role == "system" else f"{role} messages"
            changes: dict[str, Message] = {}
            if message.get("tool_calls"):
                kind = "texts that come with a call"
                changes["tool calls"] = message | {"tool_calls": []}
            if text_of(message["content"]):
                changes[kind] = with_text(message, _OTHER_TEXT)
            for kind in sorted(changes.keys() - self._tried):
                changed = [*messages[:n], changes[kind], *messages[n + 1 :]]
                self._compare(kind, template.attempt(messages), template.attempt(changed))

    def _compare(self, kind: str, text: str, changed_text: str) -> None:
        self._tried.add(kind)
        if text and text == changed_text:
            raise UserError(
                f"the chat template drops {kind}, so the model would never see them. Leave them out, or give "
                "a template that shows them with --chat_template_path."
            )
