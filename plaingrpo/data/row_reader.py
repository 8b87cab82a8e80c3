"""From a row of any of the usual shapes to its prompt, its answer, its images and its tools."""

import re
from typing import Any, NamedTuple

from plaingrpo import Json, UserError
from plaingrpo.chat.cells import fold, list_in, unpacked, without_nulls
from plaingrpo.chat.messages import Message, Messages, Prompt, clean_messages, place_images, text_of
from plaingrpo.chat.template import Schemas, Template
from plaingrpo.config import Config
from plaingrpo.console import excerpt
from plaingrpo.data.columns import CHATS, Columns, lookup, template_fields
from plaingrpo.data.prompt_template import PromptTemplate
from plaingrpo.data.rows import Row, Solution
from plaingrpo.data.table import Table

# A list that starts with a message's key, and names a speaker.
_CHAT_IN_CELL = re.compile(
    r"""(?s)\s*\[\s*\{(?=\s*['"](content|value|role|from)['"]).*?['"](role|from)['"]\s*:"""
)


class Contents(NamedTuple):
    """What one row says."""

    prompt: Prompt
    asked: list[str]  # the user's words in the prompt
    last_reply: Message | None  # the assistant's turn that ended the row's chat, which is not in the prompt
    answer: Any  # the value of the answer's column
    images: list[Any]
    template: Template  # the run's, with the row's own tools and variables


def holds_chat(value: Any) -> bool:
    """Whether this is a list of messages, written as text."""
    return isinstance(value, str) and bool(_CHAT_IN_CELL.match(value))


def is_chat(value: Any) -> bool:
    """Whether this is a list of messages, and not one of answers or of other records."""
    if not value or not isinstance(value, list):
        return False
    return all(
        isinstance(item, dict) and ("role" in item or {"from", "value"} <= set(item)) for item in value
    )


class RowReader:
    """Reads the rows of one table."""

    def __init__(self, table: Table, columns: Columns, cfg: Config, template: Template) -> None:
        self.table = table
        self.columns = columns
        self.cfg = cfg
        self._template = template
        self._prompt_template = PromptTemplate(cfg.prompt_template or "", table.rows, columns.answer)

    def read(self, row: Row) -> Contents:
        template = self._template_of(row)
        prompt, answer = self._question(row)
        last_reply = None
        if isinstance(prompt, list):
            prompt = self.messages(prompt, template)
            # As in TRL, a `prompt` that ends in the assistant's words is there to be continued.
            if prompt and prompt[-1]["role"] == "assistant" and self.columns.prompt != "prompt":
                last_reply = prompt.pop()
        if not isinstance(prompt, (str, list)) or not prompt or str(prompt).isspace():
            name = self.columns.prompt or "--prompt_template"
            raise UserError(
                f"the prompt ({name}) is missing or empty, or is neither text nor a list of messages"
            )

        images = list_in(lookup(row, self.columns.images))
        needs_chat = bool(images or template.tools) or template is not self._template
        asked = [prompt] if isinstance(prompt, str) else []
        if self.columns.prompt is None:  # other files may ask the same question without --prompt_template
            fields = template_fields(self.cfg.prompt_template)
            asked.append(" ".join(str(lookup(row, field)) for field in fields))
        prompt = self._in_context(prompt, row, needs_chat)
        if isinstance(prompt, list):
            prompt, images = place_images(prompt, images)
            asked += [text_of(message["content"]) for message in prompt if message["role"] == "user"]
        return Contents(prompt, asked, last_reply, answer, images, template)

    def gold(self, contents: Contents) -> Any:
        """The answer that rewards get, as the file has it. Of messages, that is the last one's text."""
        answer = contents.answer
        if contents.last_reply and self.columns.answer is None:
            answer = [contents.last_reply]
        if is_chat(answer):
            answer = text_of(clean_messages(answer)[-1]["content"])
        if isinstance(answer, str) and not answer.strip():
            return None
        if not fold(self.columns.answer or "").endswith(("solution", "solutions")):
            return answer
        if type(answer) is list:
            return [Solution(item) if type(item) is str else item for item in answer]
        return Solution(answer) if type(answer) is str else answer

    def messages(self, value: list[Any], template: Template) -> Messages:
        messages = clean_messages(without_nulls(value) if self.table.has_added_nulls else value)
        for message in messages:
            for call in message.get("tool_calls", []):
                call["function"] = _without_foreign_nulls(call["function"], template.tools or [])
        return messages

    def _question(self, row: Row) -> tuple[Any, Any]:
        """The prompt as the row has it, and the answer."""
        columns = self.columns
        answer = lookup(row, columns.answer)
        if columns.prompt is None:
            return self._prompt_template.fill(row, answer)
        prompt = lookup(row, columns.prompt)
        more = lookup(row, columns.input)
        if more not in (None, ""):
            if not isinstance(prompt, str):
                raise UserError(f"{columns.input} can only follow an instruction that is text")
            return f"{prompt}\n\n{more}", answer
        if columns.prompt in CHATS or holds_chat(prompt):
            prompt = list_in(prompt)
        return prompt, answer

    def _in_context(self, prompt: Prompt, row: Row, needs_chat: bool) -> Prompt:
        """The prompt behind its system message and its history. Text becomes a user's turn where it must."""
        own_system = text_of(lookup(row, self.columns.system) or "")
        system = own_system if own_system.strip() else self.cfg.system_prompt
        history = self._history(row)
        if isinstance(prompt, str):
            wants_chat = self._template.text and (system or self.columns.prompt != "prompt")
            if not (needs_chat or history or wants_chat):
                return f"{system}\n\n{prompt}" if system else prompt
            prompt = [{"role": "user", "content": prompt}]
        if prompt[0]["role"] != "system":
            return ([{"role": "system", "content": system}] if system else []) + history + prompt
        if own_system.strip() not in text_of(prompt[0]["content"]):
            raise UserError(
                f"its chat has another system message than its column {self.columns.system}. Keep one."
            )
        return prompt[:1] + history + prompt[1:]

    def _history(self, row: Row) -> Messages:
        """Earlier turns, as messages or as Alpaca's pairs of a question and a reply."""
        messages = []
        for turn in list_in(lookup(row, self.columns.history)):
            if isinstance(turn, dict):
                messages.append(turn)
            elif isinstance(turn, (list, tuple)) and len(turn) == 2:
                messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
            else:
                raise UserError(
                    "history must list messages, or pairs of a question and a reply. Or rename it."
                )
        return self.messages(messages, self._template)

    def _template_of(self, row: Row) -> Template:
        """The run's template, with the row's own tools and variables."""
        template = self._template
        tools = lookup(row, self.columns.tools)
        if "{" in str(tools):  # a column of mere names holds no schemas
            tools = without_nulls(tools) if self.table.has_added_nulls else tools
            template = template.with_tools([_schema(tool) for tool in list_in(tools)])
        variables = unpacked(lookup(row, self.columns.variables)) or {}
        if not isinstance(variables, dict):
            raise UserError(f"chat_template_kwargs must be a JSON object, not {excerpt(repr(variables))}")
        variables = without_nulls(variables)
        return template.with_variables(variables) if variables else template


def _schema(given: Any) -> Json:
    """A tool in the form that --tools gives the template: {"type": "function", "function": {"name": ...}}."""
    tool = unpacked(given)
    function = unpacked(tool.get("function") or tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UserError(f'a tool needs a "name" and "parameters", but one is {excerpt(repr(given))}')
    if "parameters" in function:
        function = function | {"parameters": unpacked(function["parameters"])}
    function = without_nulls(function, but_for=("default", "const"))  # nowhere else can a schema hold null
    if tool.get("function"):
        return {key: value for key, value in tool.items() if value is not None} | {"function": function}
    return {"type": "function", "function": {key: x for key, x in function.items() if key != "type"}}


def _without_foreign_nulls(call: Json, tools: Schemas) -> Json:
    """A file that was once Parquet gives each call the arguments of all the other tools, as nulls."""
    arguments = call["arguments"]
    for tool in tools:
        declared = lookup(tool, "function.parameters.properties")
        if lookup(tool, "function.name") == call["name"] and isinstance(declared, dict):
            arguments = {name: x for name, x in arguments.items() if x is not None or name in declared}
    return call | {"arguments": arguments}
