"""Training with every option: set a run up, and hand it to `train` in grpo.py.

The loop is not here. It is in the grpo.py of the reference, which this package knows as plaingrpo.core.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from plaingrpo import Json, UserError, supervised
from plaingrpo.config import Config, config_of
from plaingrpo.core import log_probs, mode
from plaingrpo.edits import refuse_edits
from plaingrpo.explain.stages import explain
from plaingrpo.journal.journal import Journal
from plaingrpo.logged import LoggedPlan, LoggedPolicy
from plaingrpo.models.opening import Loaded, open_model
from plaingrpo.objective import advantages, grpo_loss, token_weights
from plaingrpo.plan import learning_rate
from plaingrpo.policy import Policy
from plaingrpo.program import refusals
from plaingrpo.ranks.ranks import join_ranks
from plaingrpo.tasks.opening import open_tasks
from plaingrpo.variants import Loss

__all__ = [
    "Config",
    "Loss",
    "Policy",
    "advantages",
    "config_of",
    "evaluate",
    "grpo_loss",
    "learning_rate",
    "log_probs",
    "main",
    "make_optimizer",
    "mode",
    "token_weights",
    "train",
]


def train(
    cfg: Config,
    *,
    model: Loaded | None = None,
    train_dataset: Sequence[Mapping[str, Any]] | None = None,
    eval_dataset: Sequence[Mapping[str, Any]] | None = None,
    reward: Sequence[Callable[..., Any]] | Callable[..., Any] = (),
    compute_metrics: Callable[..., Json] | None = None,
    env: Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
) -> Generator[Json, None, None]:
    """Train, write the run folder, and yield each metric record. An argument overrides its option."""
    with join_ranks(cfg) as ranks, Journal(cfg, ranks) as journal, refusals():
        refuse_edits(cfg, ["main"], "the package, when there are flags,", "Run the file without flags")
        cfg = cfg.for_ranks(ranks.trainers)
        decoder, chat = open_model(cfg, model, ranks)
        task, held_out = open_tasks(
            cfg, chat, train_dataset, eval_dataset, reward, compute_metrics, env, tools
        )
        plan = LoggedPlan(cfg, task.data.epoch_size or len(task), ranks.trainers, len(task.data.groups))
        plan.journal = journal
        journal.open(cfg, plan, decoder, task, held_out)
        journal.add_warm_up(supervised.prepare(decoder, journal.demonstrations(), cfg, ranks))

        policy = LoggedPolicy.of(decoder, cfg, ranks)
        policy.plan = plan
        policy.journal = journal
        loop = cfg.program.module.train(policy, task, held_out[0] if held_out else None, plan)
        yield from journal.follow(loop, policy)
        journal.finish()


def evaluate(cfg: Config, **arguments: Any) -> Json:
    """The evaluation record of a run with no updates. It takes `train`'s arguments, and saves no model."""
    if isinstance(cfg, Config):  # `train` refuses anything else
        cfg = replace(cfg, max_steps=0)
        arguments["model"] = supervised.untouched(arguments.get("model"), cfg)  # evaluating trains nothing
    with closing(train(cfg, **arguments)) as records:
        for record in records:
            return record
        raise UserError("there is nothing to evaluate: give eval_dataset, eval_file or eval_holdout")


def main(cfg: Config) -> None:
    """What `python grpo.py` does once its flags are read: train, or explain one step."""
    if cfg.explain:
        explain(cfg)
        return
    for _record in train(cfg):
        pass


def make_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    """The optimizer that a run would give this model: AdamW, with weight decay on the matrices only."""
    return cfg.program.module.make_optimizer(model, cfg)
