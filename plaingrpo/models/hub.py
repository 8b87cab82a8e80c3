"""Finds models and data files, on disk or on the Hugging Face hub."""

import errno
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.source import ADAPTER_CONFIG, BASE_DIGEST, Source, read_json, read_source
from plaingrpo.console import excerpt
from plaingrpo.run_folder import run_file

_ONE_DATA_FILE = re.compile(r"[^*?[]+\.(?:jsonl?|ndjson|[ct]sv|txt|parquet|gz)")
_SECONDS_BEFORE_A_BAR = 2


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


def _with_base(adapter: Source, folder: Path) -> Source:
    """The model that an adapter names, but with the adapter's own tokenizer and template, if it has them."""
    config = read_json(folder / ADAPTER_CONFIG)
    name = str(config.get("base_model_name_or_path") or folder.parent)  # verl's lie inside their base
    stored = Path(name)
    if stored.is_absolute() and not stored.exists():  # the two may have moved together, as in a golden run
        if folder.parent.name == stored.name:
            name = str(folder.parent)
        elif folder.with_name(stored.name).is_dir() and (folder / BASE_DIGEST).exists():
            name = str(folder.with_name(stored.name))
    revision = None if Path(name).expanduser().is_dir() else config.get("revision")
    try:
        base = open_source(name, revision, is_base=True)
    except UserError as error:
        raise UserError(
            f"{adapter.name} is an adapter, and its base model cannot be opened. Correct "
            f"base_model_name_or_path in its adapter_config.json, or mend this: {error}"
        ) from error
    trained_on = read_json(folder / BASE_DIGEST).get("sha256")
    if trained_on and trained_on != base.weights_digest:
        raise UserError(
            f"the base of the adapter {adapter.name} has been replaced: {name} no longer holds the weights "
            f"that it was trained on. Take its run's final/, or delete its {BASE_DIGEST} to accept that."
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


def model_folder(name: str, weights: bool, revision: str | None = None) -> Path:
    """The folder of a model. From the hub, only its small files are fetched unless you ask for `weights`."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision not in (None, "", "main"):  # which recipes write when they mean none in particular
            raise UserError(f"--model_revision is for models on the hub, and {name} is a folder")
        return Path(path)
    if os.path.isfile(path) or not _is_hub_name(name):
        raise UserError(
            f"--model {excerpt(name, 200)} is neither a folder nor a hub name such as owner/model"
        )

    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class SlowOnly(tqdm):
        """No bar for files that are cached already."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["delay"] = _SECONDS_BEFORE_A_BAR
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    wanted = ["*.json", "*.jinja"]
    if weights:
        wanted += ["model*.safetensors", "adapter_model.safetensors"]
    with _downloading(f"the model {name} (no folder has that name)"):
        # A mirror may announce one commit and hold another. So ask which one a file really comes from.
        with suppress(EntryNotFoundError):  # an adapter has no config.json
            config = Path(hf_hub_download(name, "config.json", revision=revision))
            revision = config.parent.name
        folder = snapshot_download(
            name, revision=revision, allow_patterns=wanted, ignore_patterns="onnx/*", tqdm_class=SlowOnly
        )
    return Path(folder)


def data_files(name: str, repository: str, revision: str | None, *wanted: str) -> Path:
    """Download a data set's files, folders or globs. Returns its root, which is named by its commit."""
    from huggingface_hub import hf_hub_download, snapshot_download

    if not _is_hub_name(repository):
        raise UserError(f"cannot get {name}: {repository} is not a hub name such as owner/data")
    options: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
    with _downloading(name):
        if len(wanted) == 1 and _ONE_DATA_FILE.fullmatch(wanted[0]):
            file = Path(hf_hub_download(repository, wanted[0], **options))
            return file.parents[wanted[0].count("/")]
        patterns = []
        for path in filter(None, wanted):
            patterns += [path, f"{path}/*", path.replace("**/", "")]  # the hub's ** needs a folder to match
        return Path(snapshot_download(repository, allow_patterns=patterns or None, **options))


def _is_hub_name(name: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    from huggingface_hub import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its retry notices would bury our one message
    try:
        yield
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise UserError(f"cannot get {name}: {_reason(error)}.") from error
    finally:
        logging.set_verbosity(verbosity)


def _reason(error: BaseException | None) -> str:
    """Why a download failed, from the first error in the chain of causes that tells."""
    if error is None:
        return "it is not cached, and the hub cannot be reached. Check the network, or give a path"
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", 0)
    if status == 429 or status >= 500:
        return f"the hub is busy or has a fault ({status}). Try again later; logging in raises its rate limit"
    if status >= 400:
        return "the hub does not serve it. Check its name and revision, and if it is gated, run hf auth login"
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return f"the cache cannot be used ({error}). Fix that, or set HF_HOME to another folder"
    return _reason(error.__cause__)
