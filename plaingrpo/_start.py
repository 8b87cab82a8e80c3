"""Opens a run: checks every input, claims the folder, and tidies up however the run ends."""

import importlib.metadata
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from plaingrpo import UserError, __version__, _checkpoint, _folder, _tasks
from plaingrpo._console import Interrupted, count, say, warn, write
from plaingrpo._data import Data
from plaingrpo._episodes import Episodes
from plaingrpo._functions import Function, Functions, absolute, name_of
from plaingrpo._lora import check_targets
from plaingrpo._options import FORMAT_VERSION, read_config
from plaingrpo._plan import Plan, batch_sizes
from plaingrpo._ranks import Ranks
from plaingrpo._run import Run, out_of_memory, write_config
from plaingrpo._scoring import BUILT_IN, Scorer, default_reward
from plaingrpo._setup import make_trainable, open_data, open_model, pick_device
from plaingrpo.report import write_report
from plaingrpo.sampler import Sampling

if TYPE_CHECKING:
    from plaingrpo.grpo import Config


@contextmanager
def open_run(
    cfg: "Config",
    reward: Sequence[Function] | Function = (),
    compute_metrics: Function | None = None,
    env: Function | None = None,
) -> Iterator[Run]:
    ranks = Ranks(cfg.sampler_ranks, cfg.ddp_timeout)
    device = pick_device(cfg.device, cfg.dtype, int(os.environ.get("LOCAL_RANK", 0)), ranks.world > 1)
    with ExitStack() as stack:
        stack.enter_context(ranks.joined(device))
        with out_of_memory("the size of the model"):
            run, demonstrations = _prepare(
                cfg, ranks, device, [reward] if callable(reward) else list(reward), compute_metrics, env
            )
        stack.callback(run.scorer.close)
        if not cfg.explain:
            _open_folder(run, stack)
        restored = cfg.resume and run.folder is not None and _folder.checkpoints(run.folder)
        if run.chat.source.folder is None and not restored:
            run.warm_up_seconds = _tasks.warm_up(run, demonstrations)
        with out_of_memory("the size of the model, or use --lora_r"):
            run.reference = make_trainable(run.model, cfg, ranks.trains)
        stack.callback(run.close_bar)
        if not cfg.explain and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(
                    signal.signal, number, signal.signal(number, partial(_ask_to_stop, run)) or signal.SIG_DFL
                )
        yield run


def _prepare(
    cfg: "Config",
    ranks: Ranks,
    device: torch.device,
    rewards: list[Function],
    compute_metrics: Function | None,
    env: Function | None,
) -> tuple[Run, Data]:
    """All that can fail on the user's input, the quick checks first. Also returns the warm-up's data."""
    size, _ = batch_sizes(cfg, ranks.trainers)
    if size != cfg.per_device_train_batch_size:
        warn(
            f"batch size {cfg.per_device_train_batch_size} × accumulation {cfg.gradient_accumulation_steps} "
            f"× {count(ranks.trainers, 'rank')} is no multiple of num_generations {size}, so "
            f"per_device_train_batch_size is set to {size}."
        )
        cfg = replace(cfg, per_device_train_batch_size=size)
    if cfg.warmup_steps and cfg.lr_scheduler_type == "constant":
        warn("as in TRL, the constant schedule has no warm-up. For one, use constant_with_warmup.")
    if cfg.loss_type == "cispo" and (cfg.delta or cfg.epsilon != type(cfg).epsilon):
        warn("as in TRL, cispo uses neither --epsilon nor --delta. Its cap is --epsilon_high.")
    if cfg.loss_type == "cispo" and cfg.epsilon_high is not None and cfg.epsilon_high <= 1:
        warn(f"as in TRL, cispo's cap is --epsilon_high itself, so {cfg.epsilon_high:g} caps nearly all.")
    check_targets(cfg.lora_target_modules)
    for name in ("train_file", "eval_file", "replay"):
        path = getattr(cfg, name)
        unused = name == "train_file" and cfg.replay and not cfg.eval_holdout
        if path and not unused and not path.startswith("hf://") and not Path(path).expanduser().exists():
            raise UserError(f"--{name} {path}: there is no such file")

    functions, sampled = Functions(), not cfg.replay or bool(cfg.eval_file or cfg.eval_holdout or cfg.task)
    if sampled:
        rewards = rewards or [functions.find("reward", spec, BUILT_IN) for spec in cfg.reward or []]
        env = env or (functions.find("env", cfg.env, _tasks.ENVIRONMENTS) if cfg.env else None)
    if cfg.compute_metrics and not compute_metrics:
        compute_metrics = functions.find("compute_metrics", cfg.compute_metrics, {})

    model, loader = open_model(cfg, device)
    train, held, epoch_size, demonstrations = open_data(cfg, loader)
    scored = [data for data in (None if cfg.replay else train, held) if data]
    if held is None and (compute_metrics or cfg.eval_steps):
        raise UserError(
            f"--{'compute_metrics' if compute_metrics else 'eval_steps'} needs --eval_file or --eval_holdout"
        )
    if cfg.batch_eval_metrics and not compute_metrics:
        raise UserError("--batch_eval_metrics does nothing without --compute_metrics")
    if cfg.replay and (cfg.reward or cfg.reward_weights or cfg.env):
        warn("a replay trains on the recorded turns and rewards. Reward functions only serve its evaluation.")
    scorer = Scorer((rewards or [default_reward(scored[0])]) if scored else [], cfg, loader.chat)
    for data in scored:
        scorer.check(data)
    plan = Plan(cfg, epoch_size, ranks.trainers, len(train) if cfg.replay else None)
    say(str(plan))

    chat = loader.chat
    sampling = Sampling(
        max_new_tokens=cfg.max_completion_length,
        top_k=cfg.top_k,
        top_p=cfg.top_p,
        stop_ids=chat.stop_ids(any(isinstance(prompt, list) for data in scored for prompt in data.prompts)),
        stop_strings=cfg.stop_strings or (),
        decode=partial(chat.decode, special=True) if cfg.stop_strings else None,
        batch_size=cfg.sampler_batch_size,
    )
    episodes = Episodes(env, cfg, chat, model.config.max_position_embeddings)
    run = Run(cfg, plan, ranks, model, chat, sampling, train, held, scorer, episodes, compute_metrics)
    run.config = _describe(run, functions)
    if any(inputs != run.config["inputs"] for inputs in ranks.gather(run.config["inputs"])):
        raise UserError("the ranks see different models, data or reward files: give every node the same")
    return run, demonstrations


def _describe(run: Run, functions: Functions) -> dict[str, Any]:
    """The content of config.json. Paths are absolute, so that it works from any directory."""
    cfg, plan, options = run.cfg, run.plan, asdict(run.cfg)
    for name in ("model", "train_file", "eval_file", "replay"):
        if options[name] and Path(options[name]).expanduser().exists():
            options[name] = str(Path(options[name]).expanduser().absolute())
    options |= {name: absolute(options[name]) for name in ("env", "compute_metrics") if options[name]}
    options["reward"] = cfg.reward and [absolute(spec) for spec in cfg.reward]
    derived = {
        "generation_batch_size": plan.generation_size,
        "steps_per_generation": plan.generation_size // (plan.batch_size * plan.ranks),
        "num_generations_eval": plan.eval_generations,
        "device": run.model.device.type,
    }
    derived = {name: value for name, value in derived.items() if options[name] is None}
    versions = {
        name: importlib.metadata.version(name) for name in ("torch", "numpy", "safetensors", "tokenizers")
    }
    inputs = {
        "model": run.chat.source.fingerprint(),
        "train_data": run.train_data.fingerprint(),
        "eval_data": run.eval_data and run.eval_data.fingerprint(),
        "rewards": list(run.scorer.functions),
        "env": run.episodes.env and name_of(run.episodes.env),
        "code": functions.digests,
    }
    return (
        {"format_version": FORMAT_VERSION}
        | options
        | derived
        | {
            "derived": list(derived),
            "ranks": plan.ranks,
            "versions": {"plaingrpo": __version__, "python": platform.python_version()} | versions,
            "inputs": inputs,
        }
    )


def _open_folder(run: Run, stack: ExitStack) -> None:
    cfg, name = run.cfg, None
    if run.ranks.is_main:
        folder = _folder.claim(cfg.output_dir, cfg.task or "run", cfg.resume)
        stack.enter_context(_folder.locked(folder))
        name, run.config["output_dir"] = str(folder), str(folder.absolute())
        if cfg.resume:
            then = read_config(folder / "config.json")
            _checkpoint.refuse_changes(then, run.config)
            if (folder / "final").exists() and then["max_steps"] and not _folder.checkpoints(folder):
                raise UserError(
                    f"{folder} is a finished run with no checkpoint. Start a new run with --model "
                    f"{folder / 'final'}, or move final/ away to train this one again from the start."
                )
            if then["inputs"]["code"] != run.config["inputs"]["code"]:  # it may be the fix for a crash
                warn("the files that hold your functions have changed since the run began.")
        else:
            write_config(folder, run.config)
        stack.callback(_report, folder)
        say(f"Run folder: {folder}")
    run.folder = Path(str(run.ranks.from_main(name)))


def _report(folder: Path) -> None:
    """A report that cannot be written must not hide why the run ended, or fail one that went well."""
    try:
        write_report(folder)
    except UserError as error:
        warn(f"there is no report: {error}")


def _ask_to_stop(run: Run, number: int, _frame: object) -> None:
    if run.signal and number == signal.SIGINT:
        raise Interrupted(f"Stopped without saving. {run.how_to_continue()}", number)
    run.signal = number
    with suppress(RuntimeError):  # the signal may have come in the middle of another write
        if run.ranks.is_main:
            write("Saving when this update is done. Press Ctrl-C to stop without saving.", sys.stderr)
