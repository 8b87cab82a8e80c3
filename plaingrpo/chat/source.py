"""A model's small files, which hold its configs, its tokenizer and its chat template."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

from plaingrpo import Json, UserError
from plaingrpo.model import ModelConfig, read_config, weight_files
from plaingrpo.program import refusals

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors")
BASE_DIGEST = "base_weights.json"  # in our adapters: the weights that they were trained on
_FOR_OTHER_TOKENIZERS = ("added_tokens.json", "vocab.json", "merges.txt")
_FOR_IMAGES = ("preprocessor_config.json", "processor_config.json")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *_FOR_OTHER_TOKENIZERS,
    *_FOR_IMAGES,
)


@dataclass
class Source:
    """A model's files other than its weights."""

    name: str
    files: dict[str, bytes]
    folder: Path | None = None  # that holds its weights; None if they exist only in memory
    is_built_in: bool = False
    commit: str | None = None  # on the hub
    adapter: Path | None = None  # the folder of a LoRA adapter that goes on top of the weights
    base: tuple[str, str | None] | None = None  # the name and commit of the model under that adapter

    def json(self, file: str) -> Json:
        """The content of one of the files. Empty if there is no such file."""
        try:
            content = json.loads(self.files.get(file, b"{}"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name}: {file} is not valid JSON ({error})") from error
        if not isinstance(content, dict):
            raise UserError(f"{self.name}: {file} must hold one JSON object")
        return content

    @property
    def config(self) -> Json:
        """config.json as it stands, in a dict that the caller may change."""
        return self.json("config.json")

    @property
    def decoder(self) -> ModelConfig:
        """The decoder that config.json describes."""
        with refusals(f"{self.name}: "):
            return read_config(self.decoder_settings)

    @property
    def decoder_settings(self) -> Json:
        """The part of config.json that describes the decoder."""
        config = self.config
        if not self.has_vision:
            return config
        of_both = {"tie_word_embeddings": None, "quantization_config": None, "is_causal": True}
        outer = {name: config.get(name, default) for name, default in of_both.items()}
        inner = config.get("text_config")
        inner = inner if isinstance(inner, dict) else {}
        outer["is_causal"] = outer["is_causal"] and inner.get("is_causal", True)
        return {"model_type": "llama"} | inner | outer

    @property
    def has_vision(self) -> bool:
        return self.config.get("model_type") == "idefics3"

    @cached_property
    def weights_digest(self) -> str:
        """Of the weights without any adapter. It is taken once, when a run begins."""
        with refusals():
            return "".join(map(file_digest, weight_files(self.folder) if self.folder else []))

    def fingerprint(self) -> str:
        """A digest of the files that we read. Others may appear at any time, as in the hub's shared cache."""
        return self._digest(self.files.keys() - self._unread())

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a run stored this for these files. Some stored runs also count unread files."""
        unread = self._unread()
        seen = [names for n in range(len(unread) + 1) for names in combinations(unread, n)]
        return any(self._digest(self.files.keys() - names) == stored for names in seen)

    def _unread(self) -> set[str]:
        names = set(_FOR_OTHER_TOKENIZERS)
        if not self.has_vision:
            names.update(_FOR_IMAGES)
        if "added_tokens_decoder" in self.json("tokenizer_config.json"):  # it then names the tokens itself
            names.add("special_tokens_map.json")
        return names & self.files.keys()

    def _digest(self, names: set[str]) -> str:
        weights = self.weights_digest
        if self.adapter:
            weights += "".join(file_digest(self.adapter / name) for name in ADAPTER_FILES)
        small_files = b"".join(self.files[name] for name in sorted(names))
        return hashlib.sha256(small_files + weights.encode()).hexdigest()

    def write_all_but_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.files.keys() - {"config.json"}:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(self.files[name])

    def mark_as_base(self, adapter: Path) -> None:
        """Note in an adapter's folder that it belongs on these weights."""
        (adapter / BASE_DIGEST).write_text(json.dumps({"sha256": self.weights_digest}), "utf-8")

    def with_template(self, template: bytes) -> "Source":
        """With this chat template, in place of all that it has."""
        files = {name: content for name, content in self.files.items() if "chat_template" not in name}
        for name in ("tokenizer_config.json", "processor_config.json"):
            settings = self.json(name)
            if settings.pop("chat_template", None):
                files[name] = json.dumps(settings, indent=2).encode()
        files["chat_template.jinja"] = template
        return replace(self, files=files)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_source(name: str, folder: Path) -> Source:
    """The small files in a folder."""
    paths = [path for pattern in _SMALL_FILES for path in folder.glob(pattern)]
    return Source(name, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})


def read_json(file: Path) -> Json:
    """Empty if there is no such file."""
    files = {file.name: file.read_bytes()} if file.exists() else {}
    return Source(str(file.parent), files).json(file.name)
