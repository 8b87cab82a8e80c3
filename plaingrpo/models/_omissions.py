"""A chat template can drop a whole kind of message without any error. This finds out, and says so."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from plaingrpo import UserError
from plaingrpo.console import warn
from plaingrpo.models._messages import Message, Messages, text_of, with_text
from plaingrpo.models._template import Template, after_any_reply

_OTHER_TEXT = "PLAINGRPO0OTHER"


def _kinds(message: Message, is_first: bool) -> Iterator[tuple[str, Message]]:
    """Each kind of thing that the message holds, and the message with that thing changed."""
    role = message["role"]
    if message.get("tool_calls"):
        yield "tool calls", message | {"tool_calls": []}
    if not text_of(message["content"]):
        return
    if message.get("tool_calls"):
        kind = "texts that come with a call"
    elif role == "system" and not is_first:
        kind = "system messages inside a chat"
    else:
        kind = f"{role} messages"
    yield kind, with_text(message, _OTHER_TEXT)


class Omissions:
    """Each kind is tried once in a run, where it first occurs: does the text change if it changes?"""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def check(self, template: Template, messages: Messages, trained: Collection[int] = ()) -> None:
        """The replies at the places in `trained` are left to the demonstrations' own check.

        That one cannot see whether their calls are still there when a later reply is written.
        """
        if template.tools and "tools" not in self._tried:
            self._compare("tools", template, messages, template.with_tools(None), messages)
        last_trained = max(trained, default=0)
        for n, message in enumerate(messages):
            if n not in trained:
                changes = list(_kinds(message, is_first=n == 0))
            elif message.get("tool_calls") and n < last_trained:
                changes = [("tool calls in earlier turns", message | {"tool_calls": []})]
            else:
                changes = []
            for kind, change in changes:
                if kind not in self._tried:
                    changed = [*messages[:n], change, *messages[n + 1 :]]
                    self._compare(kind, template, messages, template, changed)

    def check_replies(self, template: Template, messages: Messages) -> None:
        """For what tools or an environment send back."""
        self.check(template, after_any_reply(messages))

    def _compare(
        self, kind: str, template: Template, messages: Messages, other: Template, changed: Messages
    ) -> None:
        self._tried.add(kind)
        with suppress(UserError):  # a template that fails on the change does look at it
            if other.render(changed, opening=False) == template.render(messages, opening=False):
                warn(f"the chat template ignores {kind}, so the model never sees them.")
