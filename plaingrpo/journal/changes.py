"""What may differ on --resume. A resumed run must compute what the unbroken one would."""

from pathlib import Path
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.source import Source
from plaingrpo.config.options import declared
from plaingrpo.console import warn
from plaingrpo.run_folder import disk, scripts

_RunConfig = dict[str, Any]  # the content of a config.json
_CHECKERS = {"answer", "numeric", "numeric_and_finished", "math", "countdown"}
_UPDATE_SIZE = "completions in an update (per_device_train_batch_size × gradient_accumulation_steps × ranks)"


def refuse_changes(then: _RunConfig, now: _RunConfig, kind: type, model: Source, folder: Path) -> None:
    """`kind` is Config, or the program's subclass of it."""
    changes = _changed_options(then, now, kind) or _changed_inputs(then, now, model)
    if changes:
        raise UserError(f"cannot resume: {'; '.join(changes)}. Undo that, or start a new run from final/.")
    if (folder / "final").exists() and then["max_steps"] and not disk.checkpoints(folder):
        raise UserError(
            f"{folder} is a finished run with no checkpoint. Start a new run with --model "
            f"{folder / 'final'}, or move final/ away to train this one again from the start."
        )


def _changed_options(then: _RunConfig, now: _RunConfig, kind: type) -> list[str]:
    old = _numerics(then, kind)
    changes = []
    for name, value in _numerics(now, kind).items():
        if old.get(name) != value:
            changes.append(f"{name} was {old.get(name)!r} and is now {value!r}")
    return changes


def _numerics(config: _RunConfig, kind: type) -> dict[str, Any]:
    """All that the run's numbers depend on, under the names that a message uses."""
    values = {}
    for name, option in declared(kind).items():
        if not option.free:
            values[f"--{name}"] = config.get(name, option.default)
    size = config["per_device_train_batch_size"]
    values[_UPDATE_SIZE] = size * config["gradient_accumulation_steps"] * config["ranks"]
    normalizers = (config.get("normalizer"), config.get("kl_normalizer"))
    if config["loss_type"] == "bnpo" or "micro_batch" in normalizers:  # these depend on the split
        values["--per_device_train_batch_size"] = size
    return values


def _changed_inputs(then: _RunConfig, now: _RunConfig, model: Source) -> list[str]:
    origin = now["train_file"] or now["task"] or "the rows that were passed"
    or_template = ", or its template has" if now["chat_template_path"] or now["chat_template"] else ""
    words = {
        "model": f"the model's files have changed{or_template}",
        "rewards": "the reward functions are others (--reward)",
        "env": "the environment is another (--env)",
        "tools": "the tools are others (--tools)",
        "sft_data": f"the demonstrations have changed ({now['sft_file']})",
        "train_data": f"the training data has changed ({now['replay'] or origin})",
        "eval_data": f"the evaluation data has changed ({now['eval_file'] or origin})",
    }
    changed = [name for name in words if then["inputs"].get(name) != now["inputs"][name]]
    if "model" in changed and model.has_fingerprint(then["inputs"]["model"]):  # an older kind of it
        changed.remove("model")
    return [words[name] for name in changed]


def earlier_functions(then: _RunConfig, now: _RunConfig, step: int) -> list[dict[str, Any]]:
    """Each set of functions that scored the run before those of now, and the update until which it did.

    Code may change on --resume, since that may be the fix for a crash. So it goes on record.
    """
    earlier = [x for x in then["inputs"].get("earlier_functions", []) if x["until"] <= step]
    is_edited = not set(then["inputs"]["code"].values()) <= set(now["inputs"]["code"].values())
    # Runs without this entry were scored by an answer checker with other rules.
    had_other_rules = "earlier_functions" not in then["inputs"] and _CHECKERS & {*then["inputs"]["rewards"]}
    if step and (is_edited or had_other_rules):
        earlier.append({"until": step, "reward": then["reward"], "code": then["inputs"]["code"]})
    return earlier


def note_other_program(then: _RunConfig, now: _RunConfig, source: bytes, folder: Path) -> None:
    """The folder keeps both scripts. A run from format 1 has only the name of its own."""
    old_name = then["inputs"].get("program", "grpo.py")
    name = now["inputs"]["program"]
    copies = scripts.programs(folder)
    is_same = scripts.same_program(copies[-1], source) if copies else name == old_name
    if not is_same:
        warn(f"the script has changed: {name} differs from the {old_name} that trained the run so far.")
