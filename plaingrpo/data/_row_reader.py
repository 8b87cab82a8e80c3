"""From a row of any of the usual shapes to its prompt, its answer, its images and its tools."""

import re
from typing import Any, NamedTuple

from plaingrpo import UserError
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.data._columns import CHATS, PROMPTS, Chooser, Columns, lookup, names_in, template_fields
from plaingrpo.data._prompt_template import PromptTemplate
from plaingrpo.data._rows import Row, is_empty
from plaingrpo.data._table import Table
from plaingrpo.models import (
    Message,
    Messages,
    Prompt,
    Schemas,
    Template,
    clean_messages,
    fold,
    place_images,
    text_of,
    unpacked,
    without_nulls,
)
from plaingrpo.rewards import Solution

_CHAT_IN_CELL = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from|value)['"]\s*:""")
_SPEAKER = re.compile(r"""(?i)['"](?:role|from)['"]\s*:""")


class Contents(NamedTuple):
    """What one row says."""

    prompt: Prompt
    last_reply: Message | None  # the assistant's turn that ended the row's chat, which is not in the prompt
    answer: Any  # the value of the answer's column
    images: list[Any]
    template: Template  # the run's, with the row's own tools and variables


class RowReader:
    """Reads the rows of one table, and keeps track of what it has used of them."""

    def __init__(self, table: Table, columns: Columns, cfg: Config, template: Template) -> None:
        self.table = table
        self.columns = columns
        self.cfg = cfg
        self.template = template
        self.passed_over: set[str] = set()  # chosen columns whose value some row could not use
        self.message_keys: dict[tuple[str, str], Message] = {}  # for each role and key, a message with them
        self.part_keys: set[str] = set()  # of the text parts in messages
        self.drops_replies = False  # a chat's last turn gave way to an answer column
        self.variable_names: set[str] = set()
        self.tool_names: set[str] = set()  # of the rows' own tools
        self._prompt_template = PromptTemplate(cfg.prompt_template or "", table.rows, columns.answer)

    @staticmethod
    def choose(table: Table, cfg: Config, answers: list[str]) -> Columns:
        return Chooser(table.rows, table.columns).choose(cfg, PROMPTS, answers)

    def names_read(self) -> set[str]:
        """The folded names of the columns that were read in full."""
        paths = [path for path in vars(self.columns).values() if path not in self.passed_over]
        return names_in([*paths, *template_fields(self.cfg.prompt_template)])

    def read(self, row: Row) -> Contents:
        tools = self._tools(row)
        prompt, answer = self._question(row)
        last_reply = None
        if isinstance(prompt, list):
            prompt = self.messages(prompt, tools)
            # As in TRL, a `prompt` that ends in the assistant's words is there to be continued.
            if prompt and prompt[-1]["role"] == "assistant" and self.columns.prompt != "prompt":
                last_reply = prompt.pop()
        self._check(prompt)

        images = self._images(row)
        prompt = self._in_context(prompt, row, needs_chat=bool(images or tools or self.template.tools))
        if isinstance(prompt, list):
            prompt, images = place_images(prompt, images)
        variables = self._variables(row, prompt)
        template = self.template.with_tools(tools) if tools else self.template
        template = template.with_variables(variables) if variables else template
        return Contents(prompt, last_reply, answer, images, template)

    def gold(self, contents: Contents) -> Any:
        """The answer that rewards get, or None."""
        answer = contents.answer
        if contents.last_reply and self.columns.answer is None:
            answer = contents.last_reply["content"]
        elif contents.last_reply:
            self.drops_replies = True
        answer = self._answer_text(answer)
        if isinstance(answer, str) and not answer.strip():
            return None
        if not fold(self.columns.answer or "").endswith(("solution", "solutions")):
            return answer
        if type(answer) is list:
            return [Solution(item) if type(item) is str else item for item in answer]
        return Solution(answer) if type(answer) is str else answer

    def is_text(self, row: Row) -> bool:
        """Whether --prompt_template could build on this row's prompt."""
        prompt = lookup(row, self.columns.prompt) if self.columns.prompt else ""
        return isinstance(prompt, str) and not self.holds_chat(prompt)

    def holds_chat(self, value: Any) -> bool:
        """Whether this is a list of messages, written as text."""
        return isinstance(value, str) and bool(_CHAT_IN_CELL.match(value) and _SPEAKER.search(value))

    def messages(self, value: list[Any], tools: Schemas | None) -> Messages:
        messages = clean_messages(without_nulls(value) if self.table.has_added_nulls else value)
        schemas = tools or self.template.tools or []
        for message in messages:
            self._keep_keys(message)
            for call in message.get("tool_calls", []):
                call["function"] = _without_foreign_nulls(call["function"], schemas)
        return messages

    def _keep_keys(self, message: Message) -> None:
        for key, value in message.items():
            if not is_empty(value):
                self.message_keys.setdefault((message["role"], key), message)
        if isinstance(message["content"], list):
            for part in message["content"]:
                if isinstance(part, dict) and part.get("type") == "text":
                    self.part_keys.update(part)

    # ------------------------------------------------------------------------ the parts of a row

    def _question(self, row: Row) -> tuple[Any, Any]:
        """The prompt as the row has it, and the answer."""
        columns = self.columns
        answer = lookup(row, columns.answer)
        if columns.prompt is None:
            return self._prompt_template.fill(row, answer)
        prompt = lookup(row, columns.prompt)
        more = lookup(row, columns.input)
        if isinstance(prompt, str) and (columns.prompt in CHATS or self.holds_chat(prompt)):
            prompt = _list_in_cell(prompt, columns.prompt)
        if more not in (None, ""):
            if isinstance(prompt, str):
                prompt = f"{prompt}\n\n{more}"
            else:
                self._pass_over(columns.input)
        return prompt, answer

    def _check(self, prompt: Any) -> None:
        if not prompt or (isinstance(prompt, str) and not prompt.strip()):
            found = "missing or empty"
        elif not isinstance(prompt, (str, list)):
            found = excerpt(repr(prompt))
        else:
            return
        name = self.columns.prompt or "--prompt_template"
        raise UserError(f"the prompt ({name}) must be text or a list of messages, but it is {found}")

    def _in_context(self, prompt: Prompt, row: Row, needs_chat: bool) -> Prompt:
        """The prompt behind its system message and its history. Text becomes a user's turn where it must."""
        own_system = self._system(row)
        system = own_system or self.cfg.system_prompt
        history = self._history(row)
        if isinstance(prompt, str):
            wants_chat = needs_chat or system or history or self.columns.prompt != "prompt"
            if self.template.text is None or not wants_chat:
                return f"{system}\n\n{prompt}" if system else prompt
            prompt = [{"role": "user", "content": prompt}]
        start = 1 if prompt[0]["role"] == "system" else 0
        prompt = prompt[:start] + history + prompt[start:]
        if prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt] if system else prompt
        if own_system and own_system != text_of(prompt[0]["content"]):
            self._pass_over(self.columns.system)
        return prompt

    def _system(self, row: Row) -> str | None:
        system = lookup(row, self.columns.system)
        if isinstance(system, str):
            return system if system.strip() else None
        if system is not None:
            self._pass_over(self.columns.system)
        return None

    def _history(self, row: Row) -> Messages:
        """Earlier turns, as messages or as Alpaca's pairs of a question and a reply."""
        history = unpacked(lookup(row, self.columns.history))
        if not history:
            return []
        if isinstance(history, list) and self.template.text is not None:
            if all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in history):
                return self.messages(history, None)
            if all(_is_pair_of_texts(pair) for pair in history):
                messages = []
                for question, reply in history:
                    messages.append({"role": "user", "content": question})
                    messages.append({"role": "assistant", "content": reply})
                return messages
        self._pass_over(self.columns.history)
        return []

    def _images(self, row: Row) -> list[Any]:
        images = lookup(row, self.columns.images)
        if isinstance(images, str) and images.lstrip().startswith("["):
            return _list_in_cell(images, "images")
        if images in (None, ""):
            return []
        return images if isinstance(images, list) else [images]

    def _tools(self, row: Row) -> Schemas | None:
        """The row's own, in the form that --tools gives the template."""
        tools = lookup(row, self.columns.tools)
        tools = unpacked(without_nulls(tools) if self.table.has_added_nulls else tools)
        if not tools:
            return None
        schemas = [_schema(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if self.template.text is None or not all(schemas):
            self._pass_over(self.columns.tools)
            return None
        self.tool_names.update(str(schema["function"]["name"]) for schema in schemas if "function" in schema)
        return schemas

    def _variables(self, row: Row, prompt: Prompt) -> dict[str, Any] | None:
        given = unpacked(lookup(row, self.columns.variables))
        if not given:
            return None
        if not isinstance(given, dict):
            raise UserError(f"chat_template_kwargs must be a JSON object, but it is {excerpt(repr(given))}")
        variables = {str(name): value for name, value in given.items() if value is not None}
        if variables and isinstance(prompt, str):  # it does not go through the template
            self._pass_over(self.columns.variables)
            return None
        self.variable_names.update(variables)
        return variables

    def _answer_text(self, answer: Any) -> Any:
        """Of an answer that is messages or parts. Other answers stay as they are."""
        if not isinstance(answer, list) or not all(isinstance(item, dict) for item in answer):
            return answer
        if answer and all(item.keys() >= {"from", "value"} or "role" in item for item in answer):
            return text_of(clean_messages(answer)) or ""
        return text_of(answer) if all(item.keys() & {"text", "type"} for item in answer) else answer

    def _pass_over(self, column: str | None) -> None:
        if column:
            self.passed_over.add(column)


def _list_in_cell(text: str, column: str) -> list[Any]:
    value = unpacked(text)
    if not isinstance(value, list):
        raise UserError(f"{column} must be a list, in JSON or as pandas writes it, but it is {excerpt(text)}")
    return value


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == 2 and all(isinstance(x, str) for x in value)


def _schema(tool: Any) -> dict[str, Any]:
    """{"type": "function", "function": {"name": ...}}, or {} if this is no tool."""
    tool = unpacked(tool)
    if not isinstance(tool, dict):
        return {}
    function = unpacked(tool.get("function") or tool)
    if not isinstance(function, dict) or not function.get("name"):
        return tool if tool.get("type") else {}  # a tool that the model has built in
    if "parameters" in function:
        function = function | {"parameters": unpacked(function["parameters"])}
    function = without_nulls(function, but_for=("default", "const"))  # nowhere else can a schema hold null
    if tool.get("function"):
        return {key: value for key, value in tool.items() if value is not None} | {"function": function}
    return {"type": "function", "function": {key: x for key, x in function.items() if key != "type"}}


def _without_foreign_nulls(call: dict[str, Any], tools: Schemas) -> dict[str, Any]:
    """A file that was once Parquet gives each call the arguments of all the other tools, as nulls."""
    arguments = call["arguments"]
    if not isinstance(arguments, dict) or None not in arguments.values():
        return call
    for tool in tools:
        declared = lookup(tool, "function.parameters.properties")
        if lookup(tool, "function.name") == call["name"] and isinstance(declared, dict):
            arguments = {name: x for name, x in arguments.items() if x is not None or name in declared}
    return call | {"arguments": arguments}
