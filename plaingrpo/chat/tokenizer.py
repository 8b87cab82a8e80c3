"""Text to ids and back: a model's tokenizer.json, and the tokens that its configs give a role."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken

from plaingrpo import UserError
from plaingrpo.chat.source import Source
from plaingrpo.console import excerpt

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")  # in transformers' order
# These frame a text or an image, also where no config gives them that role.
_FRAMING = re.compile(r"</?s>|<image>|<fake_token_around_image>|<global-img>|<row_\d+_col_\d+>")


def _token(entry: Any, special: bool) -> AddedToken:
    """A config gives a token as its text, or as a dict of its text and its flags."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    flags = {
        name: fields[name] for name in ("lstrip", "rstrip", "single_word", "normalized") if name in fields
    }
    return AddedToken(fields["content"], special=special, **flags)


class Tokenizer:
    """It reads tokenizer.json at first use, since a replay needs none."""

    def __init__(self, source: Source) -> None:
        self.exists = "tokenizer.json" in source.files
        self._source = source
        self._config = source.json("tokenizer_config.json")
        if "added_tokens_decoder" not in self._config:
            self._config |= source.json("special_tokens_map.json")
        self.named: dict[str, str] = {}  # such as {"eos_token": "<|im_end|>"}
        for name, token in self._config.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                self.named[name] = text

    @cached_property
    def _library(self) -> tokenizers.Tokenizer:
        name = self._source.name
        if not self.exists:
            raise UserError(f"{name} has no tokenizer.json: save a fast tokenizer into it")
        try:
            tokenizer = tokenizers.Tokenizer.from_buffer(self._source.files["tokenizer.json"])
            self._add_listed_tokens(tokenizer)
        except Exception as error:  # the library raises the base class
            raise UserError(f"{name}: cannot read tokenizer.json and its configs ({error})") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _add_listed_tokens(self, tokenizer: tokenizers.Tokenizer) -> None:
        """As in transformers, what the configs list is a token. A new one gets the next free id."""
        config = self._config
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            extra = extra.values()
        roles = sorted(self.named, key=[*_ROLES, *self.named].index)
        special = [_token(config[role], special=True) for role in roles]
        special += [_token(entry, special=True) for entry in extra]

        listed = config.get("added_tokens_decoder")
        if listed is None:  # an older format
            texts = {token.content for token in special}
            older = self._source.json("added_tokens.json")
            listed = {n: {"content": text, "special": text in texts} for text, n in older.items()}
            for n in tokenizer.get_added_tokens_decoder():
                listed.pop(n, None)
        tokenizer.add_tokens(
            [_token(listed[n], listed[n].get("special", False)) for n in sorted(listed, key=int)]
        )

        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([token for token in special if token.content not in added])

    def as_json(self) -> bytes:
        """A tokenizer.json that also has the tokens which only the configs list."""
        return self._library.to_str().encode()

    def encode(self, text: str) -> list[int]:
        """The ids of just this text, with no BOS."""
        return self._checked(text, self._library.encode(text, add_special_tokens=False)).ids

    def encodings(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """The same for many texts at once, with each token's place in its text."""
        return list(map(self._checked, texts, self._library.encode_batch(texts, add_special_tokens=False)))

    def _checked(self, text: str, encoding: tokenizers.Encoding) -> tokenizers.Encoding:
        """A tiny model knows a few words, and would read any other as <unk>. Real ones spell it out."""
        if isinstance(self._library.model, tokenizers.models.WordLevel):
            for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
                if token == "<unk>" != text[start:end]:
                    raise UserError(
                        f"{self._source.name} has no token for {excerpt(repr(text[start:end]))}. "
                        "Leave that out, or use a model that has it."
                    )
        return encoding

    def decode(self, ids: Sequence[int], without: set[int]) -> str:
        shown = [token for token in ids if token not in without]
        return self._library.decode(shown, skip_special_tokens=False)

    def id_of_named(self, name: str) -> int | None:
        """The id of a named token such as "eos_token"."""
        if not self.exists or name not in self.named:
            return None
        return self._library.token_to_id(self.named[name])

    @cached_property
    def automatic_bos(self) -> int | None:
        """The BOS, if the tokenizer is set to put one in front of every text."""
        bos = self.id_of_named("bos_token")
        added = self._library.encode("").ids
        if added and (added[0] == bos or (bos is None and added[0] != self.id_of_named("eos_token"))):
            return added[0]
        return bos if self._config.get("add_bos_token") is True else None

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        """The tokens that were added to the learned vocabulary."""
        return self._library.get_added_tokens_decoder()

    @cached_property
    def special(self) -> set[int]:
        return {n for n, token in self.added.items() if token.special}

    @cached_property
    def markers(self) -> set[int]:
        """The tokens that give a chat its structure: the special ones, and those in angle brackets."""
        return self.special | {n for n, token in self.added.items() if re.fullmatch(r"<\S+>", token.content)}

    @cached_property
    def hidden(self) -> set[int]:
        """The special tokens that are no part of a reply's text, whatever the chat template."""
        with_a_role = {self.id_of_named(role) for role in _ROLES}
        return {n for n in self.special if n in with_a_role or _FRAMING.fullmatch(self.added[n].content)}
