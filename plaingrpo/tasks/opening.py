"""From options and arguments to a run's tasks. Everything is checked before any training."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.chat.chat import Chat, under_options
from plaingrpo.config import Config
from plaingrpo.config.options import as_list
from plaingrpo.console import say
from plaingrpo.data.data import Data, joined
from plaingrpo.data.demonstrations import Demonstrations, read_demonstrations
from plaingrpo.data.held_out import HeldOut, hold_out, say_left_out
from plaingrpo.data.loader import Loader
from plaingrpo.data.migration import READING, THIRD_READING, resuming
from plaingrpo.data.paths import label_of
from plaingrpo.data.replay import read_replay
from plaingrpo.data.unread import check_unread
from plaingrpo.episodes.tools import Toolbox
from plaingrpo.rewards.arguments import BUILT_IN
from plaingrpo.rewards.functions import Finder, Function
from plaingrpo.rewards.gold_checks import check_golds
from plaingrpo.rewards.scoring import Scorer, default_reward
from plaingrpo.run_folder.run_file import read_run
from plaingrpo.tasks import built_in
from plaingrpo.tasks.idle_options import note_idle_options
from plaingrpo.tasks.task import Functions, Task

_Rows = Iterable[Mapping[str, Any]] | None


def open_tasks(
    cfg: Config,
    chat: Chat,
    train_dataset: _Rows = None,
    eval_dataset: _Rows = None,
    reward: Sequence[Function] | Function = (),
    compute_metrics: Function | None = None,
    env: Function | None = None,
    tools: Sequence[Function] = (),
) -> tuple[Task, list[Task]]:
    """The training task, and a held-out one for each evaluation file. The arguments are those of `train`.

    `chat` stays as it is. The tasks get their own, with the run's options and tools.
    """
    start = Path.cwd()  # the user's files may change directory as they load
    folder = Path(str(cfg.output_dir)).expanduser().absolute()
    stored: Json = read_run(folder)["inputs"] if cfg.resume else {"reading": READING}
    reading = stored.get("reading", 1)
    chat = under_options(chat, cfg)
    if reading < THIRD_READING and not cfg.chat_template_date:
        chat = chat.with_date(date.fromtimestamp((folder / "config.json").stat().st_mtime))

    reward = _listed("reward", reward)
    tools = _listed("tools", tools)
    datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
    passed = {"reward": reward, "tools": tools, "compute_metrics": compute_metrics, "env": env}
    arguments = [name for name, rows in datasets.items() if rows is not None]
    arguments += [name for name, given in passed.items() if given]

    finder = Finder()  # A function that was passed stands in for its option.
    evaluates = cfg.eval_file or cfg.eval_holdout or cfg.task or eval_dataset is not None
    if evaluates or not cfg.replay:  # a replay alone runs none of the user's code
        reward = reward or [finder.find("reward", spec, BUILT_IN) for spec in cfg.reward or []]
        if cfg.env and not env:
            env = finder.find("env", cfg.env, built_in.ENVIRONMENTS)
    if cfg.compute_metrics and not compute_metrics:
        compute_metrics = finder.find("compute_metrics", cfg.compute_metrics, {})
    tools = tools or [finder.find("tools", spec, {}) for spec in cfg.tools or []]
    toolbox = Toolbox(tools) if tools else None
    if toolbox:
        toolbox.check_template(chat)
        chat = chat.with_tools(toolbox.schemas)

    loader = Loader(cfg, chat, start, reading, stored)
    with resuming(folder, reading):
        rows, held, held_out = _read(loader, train_dataset, eval_dataset)
        train = read_replay(start / Path(cfg.replay).expanduser(), loader, held_out) if cfg.replay else rows
        _check_options(cfg, train, held, compute_metrics)
        demonstrations = read_demonstrations(loader, held_out) if cfg.sft_file else None
        scored = held if cfg.replay or not train else [train, *held]
        scorer = Scorer((reward or [default_reward(scored[0])]) if scored else [], cfg)
        for data in scored:
            scorer.check(data)
        for data, reader in loader.loaded if scored else []:
            for function in scorer.functions.values():
                check_golds(function, data, reader.table.is_all_text)
            if not env:  # an environment gets the whole row, and may show any of it
                check_unread(reader, data.problems, scorer.columns())

    warm_up: Demonstrations | Data | None = demonstrations
    if warm_up is None and chat.source.is_built_in:
        warm_up = rows
    found = {"eval_file": held, "env": env or cfg.env or tools, "sft_file": warm_up is not None}
    note_idle_options(cfg, chat, found | dict.fromkeys(arguments))

    has_chats = any(data.has_chats for data in scored)
    chat = chat.with_data(has_chats or (demonstrations is not None and demonstrations.has_chats))
    train = replace(train, chat=chat, reading={"reading": reading, "columns": loader.columns})
    functions = Functions(scorer, env, toolbox, compute_metrics, finder.digests, arguments)
    evaluations = [
        Task(chat, cfg, replace(data, chat=chat), functions, label=label, is_for_evaluation=True)
        for data, label in zip(held, _labels(held), strict=True)
    ]
    return Task(chat, cfg, train, functions, warm_up), evaluations


# ---------------------------------------------------------------------------- the user's functions


def _listed(name: str, given: Sequence[Function] | Function) -> list[Function]:
    functions = [given] if callable(given) else list(given)
    if not all(map(callable, functions)):
        raise UserError(f"{name}= takes functions. Give names and file.py:function to Config({name}=...).")
    return functions


# ---------------------------------------------------------------------------- the data


def _read(loader: Loader, train_dataset: _Rows, eval_dataset: _Rows) -> tuple[Data, list[Data], HeldOut]:
    """The rows to train on, the rows of each evaluation, and the questions that nothing may train on."""
    cfg = loader.cfg
    if eval_dataset is not None and cfg.eval_holdout:
        raise UserError("give eval_dataset or --eval_holdout, not both: each names the evaluation data")
    has_own_rows = bool(cfg.train_file) or train_dataset is not None
    if has_own_rows and loader.chat.source.is_built_in:
        raise UserError(f"the model of --task {cfg.task} knows only that task's words: name a --model")

    made = None if has_own_rows else built_in.task_of(cfg).rows()
    if train_dataset is not None:
        train = loader.dataset("train_dataset", train_dataset, "train")
    elif cfg.train_file and (cfg.eval_holdout or not cfg.replay):
        train = joined([loader.file(name, "train") for name in as_list(cfg.train_file)])
    elif made:
        train = loader.dataset(f"Task {cfg.task}", made[0], "train")
    else:
        train = Data("no data", loader.chat)

    held = []
    if cfg.eval_holdout:
        if not train:
            raise UserError("--eval_holdout takes its rows from --train_file, and there is none")
        # A template that writes the date must not change which rows are held out.
        by_text = loader.chat.is_dated and loader.reading >= THIRD_READING
        train, taken = hold_out(train, cfg.eval_holdout, cfg.seed, by_text)
        held = [taken]
    elif eval_dataset is not None:
        held = [loader.dataset("eval_dataset", eval_dataset, "eval")]
    elif cfg.eval_file:
        held = [loader.file(name, "eval") for name in as_list(cfg.eval_file)]
    elif made:
        held = [loader.dataset("Evaluation", made[1], "eval")]

    trained_files = {(loader.start / name).resolve() for name in as_list(cfg.train_file)}
    for data in held:
        is_one_file = not cfg.eval_holdout and (loader.start / data.name).resolve() in trained_files
        if is_one_file or (not data.origins and data.rows == train.rows):
            data.is_held_out = False
            say(f"The rows of {data.name} are the training rows, so their score is not a held-out one.")
    held_out = HeldOut(held, train)
    kept = [problem for problem in train if problem not in held_out]
    say_left_out(train.name, len(train), len(kept))
    return replace(train, problems=kept), held, held_out


def _labels(held: list[Data]) -> list[str]:
    """The files' names, with their folders or else their order where that is needed to tell them apart."""
    if len(held) == 1:
        return [""]
    for parts in (1, 2):
        labels = [label_of(data.name, parts) for data in held]
        if all(labels) and len(set(labels)) == len(held):
            return labels
    return [f"{label}_{n}" for n, label in enumerate(labels, 1)]


# ---------------------------------------------------------------------------- checks


def _check_options(cfg: Config, train: Data, held: list[Data], compute_metrics: Function | None) -> None:
    if cfg.max_steps and not train:
        raise UserError("there is nothing to train on: give --train_file or --task, or else --max_steps 0")
    for_evaluation = {
        "max_steps 0": not cfg.max_steps and not cfg.sft_file,
        "compute_metrics": compute_metrics,
        "eval_steps": cfg.eval_steps,
        "eval_each_epoch": cfg.eval_each_epoch,
        "load_best_model_at_end": cfg.load_best_model_at_end,
    }
    for name, is_set in for_evaluation.items():
        if is_set and not held:
            raise UserError(f"--{name} is for evaluation, so it needs --eval_file or --eval_holdout")
    if cfg.batch_eval_metrics and not compute_metrics:
        raise UserError("--batch_eval_metrics needs --compute_metrics")
