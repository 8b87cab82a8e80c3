"""--tools: functions that the model may call. They answer an episode's turns, as an environment does."""

import inspect
import json
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.messages import Messages
from plaingrpo.chat.omissions import Omissions
from plaingrpo.chat.template import MARK
from plaingrpo.chat.tool_calls import as_message, as_valid_text, find_calls, parse_call
from plaingrpo.console import excerpt, message_of
from plaingrpo.data.rows import errors_at
from plaingrpo.episodes.environment import LONGEST_REPLY
from plaingrpo.episodes.tool_schemas import parameters_of, schema
from plaingrpo.rewards.awaiting import wait_for
from plaingrpo.rewards.functions import Function, name_of
from plaingrpo.rewards.transcripts import FOR_REWARDS
from plaingrpo.run_folder.json_values import as_json


class Toolbox:
    """Runs the model's calls."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.functions = {name_of(function): function for function in functions}
        if len(self.functions) < len(functions):
            raise UserError("--tools: two tools have the same name, so the model could not tell them apart")
        self.schemas = [schema(function) for function in functions]
        self.first_errors: dict[tuple[str, type], str] = {}  # a sentence, for each tool and kind of error

    def check_template(self, chat: Chat) -> None:
        """Write a call and its result through the template, and refuse it if something is lost."""
        name = self.schemas[0]["function"]["name"]
        call = {"type": "function", "function": {"name": name, "arguments": {"x": 1}}}
        turns: Messages = [
            {"role": "user", "content": MARK},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": MARK},
        ]
        template = chat.template.with_tools(self.schemas)
        with errors_at("--tools"):
            Omissions().check(template, turns)
        opening, _, rest = template.render(turns, True).partition(MARK)
        if template.mentions("tool_calls"):
            has_our_form = as_message(rest.partition(MARK)[0]).get("tool_calls") == [call]
        else:  # a template that writes no calls must at least ask the model for our form
            has_our_form = "<tool_call>" in opening
        if not has_our_form:
            raise UserError(
                f"--tools: the template of {chat.source.name} does not write calls as "
                '<tool_call>{"name": ..., "arguments": ...}</tool_call>. See --chat_template_path.'
            )

    def answer(self, text: str, in_thought: bool = False) -> tuple[Messages, list[float]]:
        """A tool message for each call in the model's text, and 1 for each that failed."""
        messages = Messages()
        failed = []
        length = 0
        for call in find_calls(text, in_thought):
            message, has_failed = self._answer_call(call[1])
            messages.append(message)
            failed.append(float(has_failed))
            length += len(message["content"])
            if length > LONGEST_REPLY:  # the episode ends here
                break
        return messages, failed

    def _answer_call(self, body: str) -> tuple[Json, bool]:
        """The tool message, and whether the call failed. The model reads an error, and may try again."""
        name = ""
        try:
            name, arguments = parse_call(body)
            result = self._run(name, arguments)
            return _tool_message(name, _as_text(result), result), False
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also sys.exit and a cancelled coroutine
            cause = f"{type(error).__name__}: {message_of(error)}"
            tool = name if name in self.functions else "no known tool"
            sentence = (
                f"a call of {tool} failed, and the model was told: {excerpt(cause[:LONGEST_REPLY], 300)}"
            )
            self.first_errors.setdefault((tool, type(error)), sentence)
            return _tool_message(name, json.dumps({"error": cause}), {"error": message_of(error)}), True

    def _run(self, name: str, arguments: Json) -> Any:
        if name not in self.functions:
            raise NameError(f"there is no tool {name!r}, only {', '.join(self.functions)}")
        function = self.functions[name]
        unknown = arguments.keys() - parameters_of(function).keys()
        if unknown:
            raise TypeError(f"{name} has no argument {min(unknown)!r}")
        result = function(**arguments)
        return wait_for([result])[0] if inspect.isawaitable(result) else result


def _as_text(result: Any) -> str:
    """A result as the model reads it."""
    if type(result) in (dict, list):
        return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _tool_message(name: str, text: str, result: Any) -> Json:
    message = {"role": "tool", "name": name, "content": as_valid_text(text)}
    if isinstance(result, (dict, list)) and len(text) <= LONGEST_REPLY:
        return message | {FOR_REWARDS: _as_in_trl(result)}
    return message


def _as_in_trl(result: dict[Any, Any] | list[Any]) -> Any:
    """TRL hands rewards a list as it is, and anything else as Python prints it."""
    if not isinstance(result, list):
        return str(result)
    try:
        return deepcopy(result)  # the tool may change its list before the episode is scored
    except Exception:  # such as a database's rows, which allow no copy
        return as_json(result, str)
