"""Where each option's value comes from. Each layer overrides those before it:

    defaults    of Config, or of a subclass
    task        the recipe of --task
    preset      the objective of --like
    run         a stored run's options, on --resume or when --config is its config.json
    file        a recipe in --config
    flags       or the keywords of Config

A value that is new may also displace what a lower layer says of other options: a new --model displaces the
old model's --model_revision. A value that is only repeated displaces nothing.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plaingrpo import UserError, Values
from plaingrpo.config.checking import checked
from plaingrpo.config.fields import OBJECTIVE
from plaingrpo.config.options import declared, defaults
from plaingrpo.config.presets import PRESETS
from plaingrpo.run_folder import run_file

# The rest of a run's config.json.
NOT_OPTIONS = ("format_version", "versions", "inputs", "ranks", "derived")

# Turning the first on displaces the second, which is another way to say the same thing.
_ALTERNATIVES = {
    "num_train_epochs": "max_steps",
    "logging_steps": "logging_each_epoch",
    "eval_steps": "eval_each_epoch",
    "save_steps": "save_each_epoch",
    "steps_per_generation": "generation_batch_size",
    "generation_batch_size": "steps_per_generation",
    "eval_file": "eval_holdout",
    "eval_holdout": "eval_file",
    "prompt_column": "prompt_template",
    "prompt_template": "prompt_column",
    "chat_template": "chat_template_path",
    "chat_template_path": "chat_template",
}
# Any change to the first displaces the second, which was chosen for its old value. `like` has the objective.
_DETAILS = {"model": "model_revision", "loss_type": "normalizer"}
# With other data, a task's own files do not apply. A replay also has its own length.
_OF_A_TASKS_DATA = {"train_file": ["eval_file"], "replay": ["train_file", "eval_file", "max_steps"]}
_DATA = ("task", "train_file", "eval_file", "sft_file", "resume")


def resolve(
    config: Any,
    flags: Values,
    *,
    file: Values | None = None,
    run: Values | None = None,
    known_faults: Iterable[str] = (),
    default_task: str | None = None,
) -> Values:
    """The value of every option. Only `resume` reads the disk. `default_task` applies if no data is named."""
    default = defaults(config)
    # From the top down, since the upper layers say which run, task and preset lie under them.
    file = file or {}
    chosen = _without(file, _beaten(config, named_by(config, file) | file, flags)) | flags
    chosen = checked(config, chosen, known_faults)

    is_open = chosen.keys() != default.keys()  # a copy of a resumed Config has nothing left to read
    stored = (
        _resumed_options(config, chosen) if chosen.get("resume") and is_open else _stored_options(config, run)
    )
    chosen = _without(stored, _beaten(config, _set_in(config, stored), chosen)) | chosen

    if default_task and not _names_data(default | chosen):
        chosen["task"] = default_task
    named = named_by(config, default | chosen)
    beaten = _beaten(config, named, chosen)
    recipe = config.recipes.get((default | chosen)["task"], {})
    for name, others in _OF_A_TASKS_DATA.items():
        if chosen.get(name) not in (None, recipe.get(name)):
            beaten += others
    return default | _without(named, beaten) | chosen


def _without(values: Values, names: list[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def named_by(config: Any, options: Values) -> Values:
    """The task's layer and the preset's. No option is in both."""
    recipe: Values = config.recipes.get(str(options.get("task")), {})
    preset = PRESETS.get(str(options.get("like")), {})
    return recipe | preset | {"like": options.get("like")}


def _beaten(config: type, lower: Values, upper: Values) -> list[str]:
    """The options that `upper` displaces from `lower`."""
    beaten = []
    for name, value in upper.items():
        if value == lower.get(name):
            continue
        if name == "like":
            beaten += [other for other, option in declared(config).items() if option.topic == OBJECTIVE]
        elif name in _DETAILS:
            beaten.append(_DETAILS[name])
        elif name in _ALTERNATIVES and value:
            beaten.append(_ALTERNATIVES[name])
    return beaten


def _names_data(values: Values) -> bool:
    return any(values[name] for name in _DATA) or bool(values["replay"] and values["model"])


# ---------------------------------------------------------------------------- a stored run


def _stored_options(config: type, run: Values | None) -> Values:
    """The options in a run's config.json that another run would repeat."""
    if not run:
        return {}
    derived = run.get("derived", [])
    inputs = run.get("inputs", {})
    if not isinstance(derived, list) or not isinstance(inputs, dict):
        raise UserError("that config has a format_version, but no run wrote it. A recipe has none")
    options = _without(run, [*NOT_OPTIONS, *derived, "output_dir", "resume"])
    added = sorted(options.keys() - declared(config).keys())
    if added and inputs.get("program"):
        raise UserError(f"that run has the added option --{added[0]}: use the program that started it")
    options.setdefault("drop_tied_groups", False)  # an older run kept them, whatever its preset says now
    return checked(config, options)


def _set_in(config: type, stored: Values) -> Values:
    """A run stores its defaults too. To give `num_train_epochs` at its default is no repeat, but a choice."""
    unset = [name for name in _ALTERNATIVES if stored.get(name) == declared(config)[name].default]
    return _without(stored, unset)


def _resumed_options(config: type, chosen: Values) -> Values:
    """A run's own options. On another number of ranks, the batch flags follow to keep the global batch."""
    if chosen.get("output_dir") is None:
        raise UserError("--resume needs the run's folder as --output_dir")
    folder = Path(chosen["output_dir"]).expanduser()
    if not os.path.exists(folder):
        raise UserError(f"there is no run to resume in {folder}: check the path, or start without --resume")
    run = run_file.read_run(folder)
    options = _stored_options(config, run)

    processes = int(os.environ.get("WORLD_SIZE", 1))
    if options.get("sampler_ranks", 0) >= processes:
        options["sampler_ranks"] = 0
    trainers_then = run.get("ranks", 1)
    trainers_now = processes - (options | chosen).get("sampler_ranks", 0)
    batch_options = ("gradient_accumulation_steps", "per_device_train_batch_size")
    if trainers_now < 1 or trainers_now == trainers_then or chosen.keys() & batch_options:
        return options

    options["steps_per_generation"] = None
    options["generation_batch_size"] = run["generation_batch_size"]
    for name in batch_options:
        over_all_ranks = options[name] * trainers_then
        if over_all_ranks % trainers_now == 0:
            options[name] = over_all_ranks // trainers_now
            break
    return options
