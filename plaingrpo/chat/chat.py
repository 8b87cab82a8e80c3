"""Prompts to ids, and ids to text: the tokenizer and the chat template together, with BOS and stop ids."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import Any

from plaingrpo import Json, Tensors, UserError
from plaingrpo.chat.images import Picture, Processor, check_picture
from plaingrpo.chat.messages import Messages, Prompt, clean_messages, place_images
from plaingrpo.chat.source import Source
from plaingrpo.chat.template import MARK, Schemas, Template, find_templates
from plaingrpo.chat.tokenizer import Tokenizer
from plaingrpo.config import Config
from plaingrpo.console import count

_NEXT_TURN = {"role": "user", "content": MARK}


class Chat:
    """A model's tokenizer and chat template. `load` returns one.

    A Chat never changes. The methods named `with_...` return another, which shares the tokenizer.
    """

    def __init__(
        self,
        source: Source,
        variables: Json | None = None,
        bare: bool = False,
        splitting: bool = False,
    ) -> None:
        """`variables` go to the template. With `bare`, it adds no system message of its own."""
        self.source = source
        self.sizes = source.decoder
        self.tokenizer = Tokenizer(source)
        self.variables = variables or {}
        template = Template(source.name, find_templates(source), self.tokenizer.named, bare, date.today())
        self.template = template.with_variables(self.variables)
        self.has_chats = self.template.text is not None  # `with_data` narrows this to what the data holds
        self.processor = Processor(source, splitting) if source.has_vision else None

    def _with(self, **changes: Any) -> "Chat":
        other = copy(self)
        vars(other).update(changes)
        return other

    def with_template(self, template: Template) -> "Chat":
        return self._with(template=template)

    def with_tools(self, tools: Schemas | None) -> "Chat":
        return self.with_template(self.template.with_tools(tools))

    def with_date(self, day: date) -> "Chat":
        return self.with_template(replace(self.template, day=day))

    def with_stop_ids(self, ids: Iterable[int]) -> "Chat":
        return self._with(stop_ids=set(ids))

    def with_data(self, has_chats: bool) -> "Chat":
        """If all prompts are plain text, the token that ends a turn ends no reply."""
        return self._with(has_chats=has_chats, stop_ids=self._stop_ids(has_chats))

    @property
    def tools(self) -> Schemas | None:
        """Those that every prompt shows."""
        return self.template.tools

    @property
    def is_dated(self) -> bool:
        return any("strftime_now" in text for text in self.template.texts.values())

    # ------------------------------------------------------------------------ text and ids

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that training gives this `prompt`: a string as it is, or messages through the template."""
        return self.prompt_ids(prompt, [])

    def prompt_ids(self, prompt: Prompt, images: list[Any]) -> list[int]:
        if not isinstance(prompt, str):
            prompt, images = place_images(clean_messages(prompt), images)
        text = self.template.prompt_text(prompt)
        text = self.show_pictures(text, self.pictures(images, Path()))
        return self.add_bos(self.tokenize(text))

    def tokenize(self, text: str) -> list[int]:
        """The ids of just this text: no template, and no BOS."""
        return self.tokenizer.encode(text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The text of these ids, as rewards see it. With `special`, the tokens that frame it show too."""
        if not self.tokenizer.exists:
            return ""
        return self.tokenizer.decode(ids, without=set() if special else self._framing)

    @cached_property
    def _framing(self) -> set[int]:
        """The special tokens that end a reply or set turns apart. Any other is a tag of the model's own."""
        tokenizer = self.tokenizer
        between_turns = {*self._stop_ids(has_chats=True), *self._after_reply([_NEXT_TURN])}
        tags = {n for n, token in tokenizer.added.items() if token.content.startswith("</")}  # </answer>
        return tokenizer.hidden | ((tokenizer.special & between_turns) - tags)

    def token_id(self, name: str) -> int | None:
        """The id of a named token such as "eos_token"."""
        return self.tokenizer.id_of_named(name)

    def add_bos(self, ids: list[int]) -> list[int]:
        """Exactly one BOS in front, on a model that uses one."""
        bos = self.tokenizer.automatic_bos
        if bos is None and "bos_token" in self.template.texts.get("default", ""):
            bos = self.token_id("bos_token")
        if bos is None:
            return ids
        return [bos, *dropwhile(lambda token: token == bos, ids)]

    def bridge(self, last_id: int, messages: Messages, is_chat: bool) -> list[int]:
        """The ids from a sampled reply, through the messages sent back, to the start of the next reply."""
        if not is_chat:
            return self.tokenize("".join(message["content"] for message in messages))
        ids = self.tokenize(self.template.after_reply(messages, opening=True))
        has_ended_its_turn = ids[:1] == [last_id] and last_id in self.tokenizer.markers
        return ids[1:] if has_ended_its_turn else ids

    @cached_property
    def stop_ids(self) -> set[int]:
        """The ids that end a reply. For a model with a chat template, that includes the end of a turn."""
        return self._stop_ids(self.has_chats and self.tokenizer.exists)

    def _stop_ids(self, has_chats: bool) -> set[int]:
        """The model's EOS ids, the tokenizer's, and for chats the token that ends an assistant turn."""
        config = self.source.json("generation_config.json") or self.source.config
        declared = config.get("eos_token_id")
        ids = set(declared) if isinstance(declared, list) else {declared}
        ids.add(self.token_id("eos_token"))
        if has_chats:  # a template may end its last turn in another way than the earlier ones
            added = self.tokenizer.added
            for ending in (self._after_reply([]), self._after_reply([_NEXT_TURN])):
                ids.update([n for n in ending if n in added and added[n].content.strip()][:1])
        return {token for token in ids if token is not None}

    def _after_reply(self, messages: Messages) -> list[int]:
        """The ids between a reply's text and the next message's. Empty if the template refuses the chat."""
        try:
            return self.tokenize(self.template.after_reply(messages, opening=False).partition(MARK)[0])
        except UserError:
            return []

    # ------------------------------------------------------------------------ images

    def pictures(self, images: list[Any], folder: Path) -> Sequence[Picture]:
        """Read and check a row's images. Relative paths start at `folder`."""
        if images and self.processor is None:
            raise UserError(f"it has an image, but {self.source.name} is a text-only model")
        return tuple(check_picture(image, folder) for image in images)

    def pixels(self, pictures: Sequence[Picture]) -> Tensors:
        """The image arguments of the model for one sequence. There are none without pictures."""
        if self.processor is None or not pictures:
            return {}
        return self.processor.tensors(list(pictures))

    def show_pictures(self, text: str, pictures: Sequence[Picture]) -> str:
        """The text, with each <image> replaced by the tokens that stand for its picture."""
        if self.processor is None:
            return text
        text, *pieces = text.split("<image>")
        if len(pieces) != len(pictures):
            raise UserError(f"the prompt has {len(pieces)} <image> marks for {count(len(pictures), 'image')}")
        for picture, piece in zip(pictures, pieces, strict=True):
            text += self.processor.placeholder(picture) + piece
        return text


# ---------------------------------------------------------------------------- under a run's options


def chat_for(source: Source, cfg: Config) -> Chat:
    return under_options(Chat(_with_template(source, cfg)), cfg)


def under_options(chat: Chat, cfg: Config) -> Chat:
    """A new Chat, which obeys these options. Where they are silent, it is like the given one."""
    source = _with_template(chat.source, cfg)
    if not chat.processor and (cfg.image_splitting or cfg.train_vision_tower):
        raise UserError(f"--image_splitting and --train_vision_tower need a vision model, not {source.name}")
    variables = chat.variables | (cfg.chat_template_kwargs or {})
    bare = chat.template.is_bare if cfg.system_prompt is None else cfg.system_prompt == ""
    splitting = cfg.image_splitting or (chat.processor is not None and chat.processor.splitting)
    day = date.fromisoformat(cfg.chat_template_date) if cfg.chat_template_date else chat.template.day
    return Chat(source, variables, bare, splitting).with_date(day)


def _with_template(source: Source, cfg: Config) -> Source:
    """With the template that the options give, if any, in place of the model's own."""
    name = cfg.chat_template_path or ""
    if not name and not cfg.chat_template:
        return source
    try:
        text = cfg.chat_template or Path(name).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"--chat_template_path {name} must be a file in UTF-8: {error}") from error
    if "messages" not in text or "{" not in text or name.endswith(".json"):
        raise UserError(
            "--chat_template takes the text of a jinja template, which reads `messages`. "
            "--chat_template_path takes a file that holds only such a text."
        )
    return source.with_template(text.encode())
