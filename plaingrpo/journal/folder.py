"""Opens a run's folder, for a new run or for one that resumes.

A resumed run must compute what the unbroken one would, so any change to its numbers is refused.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plaingrpo import Json, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.source import Source
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.model_folders import keep_model_files
from plaingrpo.config import Config
from plaingrpo.config.options import declared
from plaingrpo.console import say, warn
from plaingrpo.journal.progress import Progress
from plaingrpo.ranks.ranks import Ranks
from plaingrpo.report import one_run
from plaingrpo.run_folder import disk, run_file, scripts

_CHECKERS = {"answer", "numeric", "numeric_and_finished", "math", "countdown"}
_OTHER_ROWS = "changed, unless an older release began this run and read it otherwise"
_UPDATE_SIZE = "completions in an update (per_device_train_batch_size × gradient_accumulation_steps × ranks)"


@contextmanager
def claimed(cfg: Config, config: Json, chat: Chat, start: Path) -> Iterator[None]:
    """Lock the folder, name it in `config`, and write its first files. At the end, write its report."""
    label = re.sub(r"[^\w.-]+", "-", cfg.run_name or cfg.task or "run")
    folder = disk.claim(start, cfg.output_dir, label, cfg.resume)
    config["output_dir"] = str(folder)
    with disk.locked(folder):
        if cfg.resume:
            _check_resume(folder, config, cfg, chat.source)
        else:
            write_config(config)
        if not disk.checkpoints(folder):
            scripts.keep_program(folder, cfg.program.source, None)
        keep_model_files(folder, chat, "model" in config["inputs"]["arguments"])
        say(f"Run folder: {folder}")
        try:
            yield
        finally:
            one_run.write_or_warn(folder)


def write_config(config: Json) -> None:
    disk.write(Path(config["output_dir"], "config.json"), json.dumps(config, indent=2).encode() + b"\n")


def newest_checkpoint(folder: Path, ranks: Ranks) -> Checkpoint | None:
    """The newest one that rank 0 sees, which every rank must see too."""
    found = ranks.from_main([path.name for path in disk.checkpoints(folder)])
    if not found:
        return None
    path = folder / found[-1]
    if not path.exists():
        raise UserError(f"rank {ranks.rank} cannot see {path}")
    return Checkpoint(path)


def progress_so_far(saved: Checkpoint | None, now: Json, ranks: Ranks) -> Progress:
    """Code may change on --resume, since that may be the fix for a crash. So it goes on record in `now`."""
    if saved is None or saved.is_in_warm_up:
        return Progress()
    progress = Progress.from_json(saved.content["progress"])
    earlier = ranks.from_main(_earlier_functions(run_file.read_run(saved.path.parent), now, progress.step))
    now["inputs"]["earlier_functions"] = earlier
    if earlier and earlier[-1]["until"] == progress.step and not progress.update:
        progress.take_record()  # so that no mean holds scores of both
    return progress


# ---------------------------------------------------------------------------- what may differ on --resume


def _check_resume(folder: Path, now: Json, cfg: Config, model: Source) -> None:
    then = run_file.read_run(folder)
    changes = _changed_options(then, now, type(cfg)) or _changed_inputs(then, now, model)
    if changes:
        raise UserError(
            f"cannot resume: {'; '.join(changes)}. Undo that, or start a new run from the model that "
            "`plaingrpo export` makes of this one. A run that began in Python needs the same arguments."
        )
    if (folder / "final").exists() and then["max_steps"] and not disk.checkpoints(folder):
        raise UserError(
            f"{folder} is a finished run with no checkpoint. Start a new run with --model "
            f"{folder / 'final'}, or move final/ away to train this one again from the start."
        )
    copies = scripts.programs(folder)
    if copies and not scripts.same_program(copies[-1], cfg.program.source):
        warn(f"the script has changed: {cfg.program.file.name} differs from {copies[-1]}.")


def _changed_options(then: Json, now: Json, kind: type) -> list[str]:
    old = _numerics(then, kind)
    changes = []
    for name, value in _numerics(now, kind).items():
        if old.get(name) != value:
            changes.append(f"{name} was {old.get(name)!r} and is now {value!r}")
    return changes


def _numerics(config: Json, kind: type) -> Json:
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


def _changed_inputs(then: Json, now: Json, model: Source) -> list[str]:
    origin = now["train_file"] or now["task"] or "the rows that were passed"
    or_template = ", or its template has" if now["chat_template_path"] or now["chat_template"] else ""
    words = {
        "model": f"the model's files have changed{or_template}",
        "rewards": "the reward functions are others (--reward)",
        "env": "the environment is another (--env)",
        "tools": "the tools are others (--tools)",
        "sft_data": f"the demonstrations ({now['sft_file']}) have {_OTHER_ROWS}",
        "train_data": f"the training data ({now['replay'] or origin}) has {_OTHER_ROWS}",
        "eval_data": f"the evaluation data ({now['eval_file'] or origin}) has {_OTHER_ROWS}",
    }
    changed = [name for name in words if then["inputs"].get(name) != now["inputs"][name]]
    if "model" in changed and model.has_fingerprint(then["inputs"]["model"]):  # an older kind of it
        changed.remove("model")
    return [words[name] for name in changed]


def _earlier_functions(then: Json, now: Json, step: int) -> list[Json]:
    """Each set of functions that scored the run before those of now, and the update until which it did."""
    earlier = [x for x in then["inputs"].get("earlier_functions", []) if x["until"] <= step]
    is_edited = not set(then["inputs"]["code"].values()) <= set(now["inputs"]["code"].values())
    # Runs without this entry were scored by an answer checker with other rules.
    had_other_rules = "earlier_functions" not in then["inputs"] and _CHECKERS & {*then["inputs"]["rewards"]}
    if step and (is_edited or had_other_rules):
        earlier.append({"until": step, "reward": then["reward"], "code": then["inputs"]["code"]})
    return earlier
