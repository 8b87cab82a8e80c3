"""config.json: the options and inputs that a run was started with."""

import platform
from dataclasses import asdict, replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from plaingrpo import Json, __version__
from plaingrpo.chat.source import file_digest
from plaingrpo.config import Config
from plaingrpo.data.demonstrations import Demonstrations
from plaingrpo.edits import digest
from plaingrpo.model import Transformer
from plaingrpo.models.lora import adapter_options
from plaingrpo.models.weights import dtype_of
from plaingrpo.plan import Plan
from plaingrpo.program import edited_neighbours
from plaingrpo.rewards.functions import name_of
from plaingrpo.run_folder.run_file import FORMAT_VERSION
from plaingrpo.tasks.task import Task

_LIBRARIES = ("torch", "numpy", "safetensors", "tokenizers")
_PATHS = ("model", "replay", "chat_template_path", "sft_file", "train_file", "eval_file")
_FUNCTIONS = ("env", "compute_metrics", "reward", "tools")


def describe(
    cfg: Config, plan: Plan, ranks: int, model: Transformer, task: Task, held_out: list[Task], start: Path
) -> Json:
    """The content of config.json. Paths from the directory `start` become absolute, to work from anywhere."""
    options = asdict(cfg)
    del options["_preset"]  # it is no option
    inputs = _inputs(task, held_out)
    inputs["program"] = cfg.program.file.name
    if cfg.eval_holdout and not cfg.replay:
        inputs["data_before_the_split"] = _before_the_split(task, held_out)
    source = task.chat.source
    if source.folder is None and not source.is_built_in:  # it was passed in, and came with its precision
        options |= {"model": None, "dtype": dtype_of(model)}
        if not cfg.lora_r:
            options |= adapter_options(model)
        inputs["arguments"] = ["model", *inputs["arguments"]]
    # These two are pinned, so that a later edit on the hub, or a later day, changes nothing.
    options["model_revision"] = source.commit if options["model"] else None
    if task.chat.is_dated:
        options["chat_template_date"] = task.chat.template.day.isoformat()
    for name in _PATHS + _FUNCTIONS:
        options[name] = _absolute(options[name], start, name in _FUNCTIONS)
    options |= _data_files(options, task, held_out)

    # What the run makes of options that were left open. Another run from this file leaves them open again.
    in_use = {
        "generation_batch_size": plan.batch_size,
        "steps_per_generation": plan.batch_size // (cfg.per_device_train_batch_size * ranks),
        "num_generations_eval": cfg.num_generations,
        "device": model.device.type,
    }
    derived = {name: value for name, value in in_use.items() if options[name] is None}
    versions = {"plaingrpo": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in _LIBRARIES}
    rest = {"derived": list(derived), "ranks": ranks, "versions": versions, "inputs": inputs}
    return {"format_version": FORMAT_VERSION} | options | derived | rest


def _inputs(task: Task, held_out: list[Task]) -> Json:
    """Digests and names, by which a resumed run knows that it has the same inputs."""
    functions = task.functions
    shown = _demonstrations(task)
    return {
        "model": task.chat.source.fingerprint(),
        "train_data": task.data.fingerprint(),
        "eval_data": " ".join(held.data.fingerprint() for held in held_out) or None,
        "rewards": list(functions.scorer.functions),
        "env": name_of(functions.env) if functions.env else None,
        "tools": list(functions.tools.functions) if functions.tools else None,
        "sft_data": None if shown is None else shown.fingerprint(),
        "is_chat": task.chat.has_chats,
        **task.data.reading,
        "code": _code(task),
        "earlier_functions": [],
        "is_held_out": all(held.data.is_held_out for held in held_out),
        "arguments": functions.arguments,
        "stop_ids": sorted(task.chat.stop_ids),
    }


def _code(task: Task) -> dict[str, str]:
    """Digests of the user's files that the run uses, and of the rewards that were passed from Python."""
    code = task.functions.digests | {file.name: file_digest(file) for file in edited_neighbours.values()}
    if task.functions.arguments:
        for name, function in task.functions.scorer.functions.items():
            if not str(getattr(function, "__module__", None)).startswith("plaingrpo."):
                code[name] = digest(function, "")
    return code


def _before_the_split(task: Task, held_out: list[Task]) -> str:
    """A digest of the data that no seed changes, though the seed chooses the rows of --eval_holdout."""
    problems = sorted([*task.data, *held_out[0].data], key=lambda problem: problem.number)
    shown = _demonstrations(task)
    files = [Path(origin) for origin in shown.origins] if shown else []
    whole = replace(task.data, problems=problems).fingerprint()
    return sha256(" ".join([whole, *map(file_digest, filter(Path.is_file, files))]).encode()).hexdigest()


def _demonstrations(task: Task) -> Demonstrations | None:
    return task.warm_up_data if isinstance(task.warm_up_data, Demonstrations) else None


def _data_files(options: Json, task: Task, held_out: list[Task]) -> Json:
    """The files that were really read, where an option gave a pattern or a name on the hub."""
    shown = _demonstrations(task)
    read = {
        "sft_file": [] if shown is None else shown.origins,
        "train_file": task.data.origins,
        "eval_file": [origin for held in held_out for origin in held.data.origins],
    }
    found = {}
    for name, files in read.items():
        if options[name] and files:
            found[name] = files if len(files) > 1 else files[0]
    return found


def _absolute(value: Any, start: Path, is_function: bool = False) -> Any:
    """What names no file, such as a model on the hub or a built-in reward, stays as it is."""
    if not value:
        return value
    if isinstance(value, list):
        return [_absolute(x, start, is_function) for x in value]
    if is_function:
        file, _, name = value.rpartition(":")
        return f"{_absolute(file, start)}:{name}" if file.endswith(".py") else value
    found = start / Path(value).expanduser()
    return str(found) if found.exists() else value
