"""Drives the real TRL on fixed completions, and our trainer on the same."""

import itertools
from types import SimpleNamespace

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from plaingrpo import core
from plaingrpo.model import stored_name

import helpers


def run_trl(model, rows, completions, rewards, options, monkeypatch, prepare=lambda trainer: None):
    """Returns its records, gradients, weights, and each group's prompt ids."""
    monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    feed, seen = itertools.cycle(completions), SimpleNamespace(grads=[], prompts=[])

    class Fixed(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            seen.prompts += prompt_ids[:: self.num_generations]
            return [list(next(feed)) for _ in prompt_ids], None, None

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model=None, **kwargs):
            seen.grads.append({n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None})

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = GRPOConfig("trl", use_cpu=True, bf16=False, activation_checkpointing=False, **quiet | options)
    trainer = Fixed(str(model), rewards, args, Dataset.from_list(rows), callbacks=[Watch()])
    trainer.model.get_input_embeddings().padding_idx = None  # we give the pad token its true gradient
    prepare(trainer)
    trainer.train()
    seen.records = [record for record in trainer.state.log_history if "loss" in record]
    seen.weights = {name: p.detach() for name, p in trainer.model.named_parameters()}
    return seen


def run_ours(options, monkeypatch):
    """As `run_trl`. Gradients are taken where TRL's are: just before the optimizer steps."""
    grads, make = [], core.make_optimizer

    def watched(model, cfg):
        named = {stored_name(model, name): p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = make(model, cfg)
        optimizer.register_step_pre_hook(
            lambda *_: grads.append({n: p.grad.clone() for n, p in named.items()})
        )
        return optimizer

    monkeypatch.setattr(core, "make_optimizer", watched)
    done = helpers.run(options)
    return SimpleNamespace(records=done.records(), grads=grads, weights=done.weights, folder=done)


def distance(ours, theirs, start=None):
    """Of two dicts of tensors, relative to the size of the second, or of its change from `start`."""
    assert ours.keys() == theirs.keys()
    error = sum((ours[name].double() - x).square().sum() for name, x in theirs.items())
    size = sum((x.double() - (start[name] if start else 0)).square().sum() for name, x in theirs.items())
    return float(torch.sqrt(error / size)) if error else 0.0
