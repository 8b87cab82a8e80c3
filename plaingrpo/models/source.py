"""A model's files, found and read, before any weight is loaded."""

import hashlib
import json
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.model import ModelConfig, read_config, weight_files
from plaingrpo.models.hub import model_folder
from plaingrpo.program import refusals
from plaingrpo.run_folder import run_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors")
_BASE_DIGEST = "base_weights.json"  # in our adapters: the weights that they were trained on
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

    def json(self, file: str) -> dict[str, Any]:
        """The content of one of the files. Empty if there is no such file."""
        try:
            content = json.loads(self.files.get(file, b"{}"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name}: {file} is not valid JSON ({error})") from error
        if not isinstance(content, dict):
            raise UserError(f"{self.name}: {file} must hold one JSON object")
        return content

    @property
    def config(self) -> dict[str, Any]:
        """config.json as it stands, in a dict that the caller may change."""
        return self.json("config.json")

    @property
    def decoder(self) -> ModelConfig:
        """The decoder that config.json describes."""
        with refusals(f"{self.name}: "):
            return read_config(self.decoder_settings)

    @property
    def decoder_settings(self) -> dict[str, Any]:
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
        (adapter / _BASE_DIGEST).write_text(json.dumps({"sha256": self.weights_digest}))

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


def open_source(name: str, revision: str | None = None, is_base: bool = False) -> Source:
    """The model or adapter in a folder or on the hub. The base of an adapter must be a whole model."""
    folder = model_folder(name, weights=False, revision=revision)
    source = read_source(name, folder)
    is_adapter = (folder / ADAPTER_CONFIG).exists() and not is_base
    is_checkpoint = (folder / "state.json").exists() and not source.files
    if run_file.is_run(folder) or is_checkpoint:
        command = shlex.join(["plaingrpo", "export", name, "FOLDER"])
        raise UserError(
            f"{name} is a run folder or a checkpoint. Name the final/ of a run that has finished, or a "
            f"FOLDER with its newest model, from: {command}"
        )
    if "config.json" in source.files:
        _ = source.decoder  # it refuses an unsupported model, before any download of the weights
    elif not is_adapter:
        raise UserError(f"{name} is not a model folder: it has no config.json")

    if not Path(name).expanduser().is_dir():
        source.commit = folder.name  # the hub's cache names a folder by its commit
    source.folder = model_folder(name, weights=True, revision=source.commit).absolute()
    return _with_base(source, source.folder) if is_adapter else source


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    files = {file.name: file.read_bytes()} if file.exists() else {}
    return Source(str(file.parent), files).json(file.name)


def _with_base(adapter: Source, folder: Path) -> Source:
    """The model that an adapter names, but with the adapter's own tokenizer and template, if it has them."""
    config = read_json(folder / ADAPTER_CONFIG)
    name = str(config.get("base_model_name_or_path") or folder.parent)  # verl's lie inside their base
    revision = None if Path(name).expanduser().is_dir() else config.get("revision")
    try:
        base = open_source(name, revision, is_base=True)
    except UserError as error:
        raise UserError(
            f"{adapter.name} is an adapter, and its base model cannot be opened. Correct "
            f"base_model_name_or_path in its adapter_config.json, or mend this: {error}"
        ) from error
    trained_on = read_json(folder / _BASE_DIGEST).get("sha256")
    if trained_on and trained_on != base.weights_digest:
        raise UserError(
            f"the base of the adapter {adapter.name} has been replaced: {name} no longer holds the weights "
            f"that it was trained on. Take its run's final/, or delete its {_BASE_DIGEST} to accept that."
        )

    if adapter.files.get("chat_template.jinja"):
        base = base.with_template(adapter.files["chat_template.jinja"])
    own_files = {file: content for file, content in adapter.files.items() if file != "config.json"}
    base_name = name if base.commit else str(base.folder)
    return replace(
        adapter,
        files=base.files | own_files,
        folder=base.folder,
        adapter=folder,
        base=(base_name, base.commit),
    )
