"""Messages to text: a model's chat template, with all that goes into it beside the messages."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.utils
from jinja2.sandbox import ImmutableSandboxedEnvironment

from plaingrpo import Json, UserError
from plaingrpo.chat.messages import (
    REASONING_KEYS,
    Messages,
    Prompt,
    in_parts,
    text_of,
    with_calls_in_text,
    with_text,
)
from plaingrpo.chat.source import Source

MARK = "PLAINGRPO0MARK"  # stands in for a message, to find what the template writes around it
_OPEN = "PLAINGRPO0OPEN"  # where a reply is to go on
HELLO = {"role": "user", "content": "Hi"}

Schemas = list[Json]  # of tools, in JSON Schema


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """As in transformers. Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Namespace(jinja2.utils.Namespace):
    """As in transformers, it stores no name with an underscore, which could stand in for Python's own."""

    def __init__(self, /, *pairs: Any, **members: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **members).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            _raise(f"a namespace cannot hold {name}, which starts with an underscore")
        super().__setitem__(name, value)


def _dict(*pairs: Any, **members: Any) -> dict[Any, Any]:
    """A template from the hub gets this function, and not Python's own class."""
    return dict(*pairs, **members)


vars(_dict)["fromkeys"] = dict.fromkeys


@lru_cache(maxsize=8)
def _compile(text: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.add_extension("jinja2.ext.loopcontrols")
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "dict": _dict, "namespace": _Namespace}
    # {% generation %} only marks assistant text for other libraries; an always-true block does the same.
    text = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", text)
    text = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", text)
    return environment.from_string(text)


def find_templates(source: Source) -> dict[str, str]:
    """A model's templates by name. As in transformers, files of their own go before those in a config."""
    in_files = {}
    for path, content in source.files.items():
        if path.startswith("additional_chat_templates/"):
            in_files[path.partition("/")[2].removesuffix(".jinja")] = content.decode()
    if "chat_template.jinja" in source.files:
        in_files["default"] = source.files["chat_template.jinja"].decode()

    if "chat_template.json" in source.files:
        found = source.json("chat_template.json").get("chat_template")
    elif "default" in in_files:
        return in_files
    else:
        found = source.json("tokenizer_config.json").get("chat_template")
    if not isinstance(found, list):
        return in_files | {"default": found} if found else {}
    named = {entry["name"]: entry["template"] for entry in found}
    if "default" not in named:
        raise UserError(f"{source.name} has several chat templates, and none is named 'default'")
    return named | in_files


@dataclass(frozen=True)
class Template:
    model_name: str
    texts: dict[str, str]  # the jinja, by name; empty if the model has no template
    variables: Json
    is_bare: bool  # it must add no system message of its own
    day: date  # for templates that write today's date
    tools: Schemas | None = None

    @property
    def text(self) -> str | None:
        """The jinja in use. Some models keep a second template for chats with tools."""
        if self.tools and self.texts.get("tool_use"):
            return self.texts["tool_use"]
        return self.texts.get("default") or None

    def mentions(self, word: str) -> bool:
        return word in (self.text or "")

    def with_tools(self, tools: Schemas | None) -> "Template":
        return replace(self, tools=tools)

    def with_variables(self, variables: Json) -> "Template":
        for name in variables:
            if not any(re.search(rf"\b{re.escape(name)}\b", text) for text in self.texts.values()):
                raise UserError(f"chat_template_kwargs: the template of {self.model_name} never uses {name}")
        return replace(self, variables=self.variables | variables)

    def render(self, messages: Messages, opening: bool) -> str:
        """Run the template. With `opening`, it starts the assistant's next turn."""
        if not self.mentions("tool_calls"):
            messages = [with_calls_in_text(message) for message in messages]
        if self._reads_only_parts:
            messages = [in_parts(message) for message in messages]
        return self._run(messages, opening)

    def _run(self, messages: Messages, opening: bool) -> str:
        if self.text is None:
            raise UserError(f"{self.model_name} has no chat template, so its prompts must be plain strings")
        variables = {"strftime_now": self.day.strftime, "tools": None, "documents": None} | self.variables
        if self.tools:
            variables["tools"] = self.tools
        try:
            return _compile(self.text).render(variables, messages=messages, add_generation_prompt=opening)
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the chat template failed: {error}") from error

    def chat_text(self, messages: Messages, opening: bool) -> str:
        """As `render`, but a bare template's own system message is left out."""
        if not self.is_bare or self.tools or messages[0]["role"] == "system" or not self._adds_system_message:
            return self.render(messages, opening)
        system = [{"role": "system", "content": MARK}]
        text = self.render(system + messages, opening).removeprefix(self.render(system, False))
        if MARK in text:
            raise UserError('this chat template needs a system message: drop --system_prompt ""')
        return text

    def prompt_text(self, prompt: Prompt) -> str:
        """The text that a reply follows."""
        if isinstance(prompt, str):
            return prompt
        last = prompt[-1]
        if last["role"] != "assistant" or last.get("tool_calls"):
            return self.chat_text(prompt, opening=True)
        marked = with_text(last, text_of(last["content"]) + _OPEN)
        text = self.chat_text([*prompt[:-1], marked], opening=False)
        if _OPEN not in text:
            raise UserError(
                "the chat template drops the assistant's last turn, so a reply cannot continue it"
            )
        return text.partition(_OPEN)[0]

    def after_reply(self, messages: Messages, opening: bool) -> str:
        """What the template writes after a reply's text: the end of that turn, and then these messages."""
        return self.render(after_any_reply(messages), opening).partition(MARK)[2]

    # ------------------------------------------------------------------------ what it reads, found by trying

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether it shows reasoning that a message holds beside its content."""
        reply = {"role": "assistant", "content": "Hello"} | dict.fromkeys(REASONING_KEYS, MARK)
        return MARK in self.attempt([HELLO, reply])

    @cached_property
    def _reads_only_parts(self) -> bool:
        """SmolVLM's template writes nothing for a content that is a string."""
        message = {"role": "user", "content": MARK}
        for form in (message, in_parts(message)):
            with suppress(UserError):
                if MARK in self._run([form], opening=False):
                    return form is not message
        return False

    @cached_property
    def _adds_system_message(self) -> bool:
        return "system" in self.render([HELLO], opening=False).lower()

    def attempt(self, messages: Messages) -> str:
        """The text, which is empty if the template refuses these messages."""
        try:
            return self.render(messages, opening=False)
        except UserError:
            return ""


def after_any_reply(messages: Messages) -> Messages:
    """A short chat in which these messages answer a reply, whose text is MARK."""
    return [HELLO, {"role": "assistant", "content": MARK}, *messages]
