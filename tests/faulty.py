"""Kinds of bug that users have reported of other trainers, each planted in the reference by a subclass."""

import copy
from dataclasses import replace

import torch
from carded import Steady

import grpo
import model
import sampler


class DividesByWidth(Steady):
    def weigh(self, rollouts):
        batch = super().weigh(rollouts)
        batch.weights[:] = 1 / batch.loss_mask.shape[1]
        return batch


class OneRatio(Steady):
    """The log-probs are summed before the ratio is taken."""

    def batch_loss(self, logps, batch):
        old = batch.old_logps_or(logps.detach())
        summed = old + (logps - old).where(batch.loss_mask, 0).sum(1, keepdim=True)
        rest = batch.advantages, batch.loss_mask, batch.weights
        policy = grpo.grpo_loss(summed, old, None, *rest, replace(self.cfg, beta=0))
        kl = grpo.grpo_loss(logps, old, batch.ref_logps, 0 * rest[0], *rest[1:], self.cfg)
        return policy._replace(total=policy.total + kl.total)


class OptimizesACopy(Steady):
    def __init__(self, model, cfg):
        super().__init__(model, cfg)
        self.optimizer = grpo.make_optimizer(copy.deepcopy(model), cfg)


class RoundsTies(Steady):
    """A group's mean is added up in float32, and its error is divided by a tiny epsilon."""

    def weigh(self, rollouts):
        batch = super().weigh(rollouts)
        R = batch.rewards.float().view(-1, self.cfg.num_generations).T
        centred = R - sum(R) / len(R)
        std = (centred.square().sum(0) / (len(R) - 1)).sqrt()
        batch.advantages = (centred / (std + 1e-6)).T.flatten().double()
        return batch


class GroupsByPosition(Steady):
    """The prompts are tiled, but neighbours are taken for a group."""

    def roll_out(self, *arguments):
        return sorted(super().roll_out(*arguments), key=lambda rollout: rollout.index)

    def weigh(self, rollouts):
        batch = super().weigh(rollouts)
        batch.advantages = grpo.advantages(
            batch.rewards, torch.arange(len(batch)) // self.cfg.num_generations
        )
        return batch


class MixesUpTheCache(Steady):
    """When a completion stops, the others keep their places in the batch's cache, and so get another's."""

    class Cache(model.KVCache):
        def select(self, rows):
            super().select(rows)
            self.select = lambda rows: None

    def __init__(self, model, cfg):
        super().__init__(model, cfg)
        model.new_cache = lambda rows, length: self.Cache(model, rows, length)


class SeedsAGroupAlike(Steady):
    def add_turn(self, task, rollouts, seed, how):
        seeds = [f"{seed} {rollout.group}" for rollout in rollouts]
        completions = sampler.sample(self.model, list(map(task.prompt, rollouts)), seeds, how)
        return [replace(x, turns=[turn]) for x, turn in zip(rollouts, completions, strict=True)]


class HasAnotherReference(Steady):
    @torch.no_grad()
    def make_reference(self):
        reference = super().make_reference()
        reference.layers[0].mlp.down_proj.weight *= 0.5
        return reference


class InventsEos(Steady):
    def weigh(self, rollouts):
        for rollout in rollouts:
            [turn] = rollout.turns
            if turn.finish_reason == "length":
                turn.ids.append(0)
                turn.logps.append(0.0)
        return super().weigh(rollouts)


class ScoresUnshifted(Steady):
    def forward(self, model, batch):
        for place, b, logps, entropy in super().forward(model, batch):
            logps = torch.zeros_like(logps)
            for n, (prompt, ids) in enumerate(zip(b.prompt_ids, b.completion_ids, strict=True)):
                hidden = model(torch.tensor([prompt + ids]))[0, len(prompt) :]
                logps[n, : len(ids)], _ = model.logps(hidden, torch.tensor(ids), self.cfg.temperature)
            yield place, b, logps, entropy


class HidesTopP(Steady):
    def add_turn(self, task, rollouts, seed, how):
        return super().add_turn(task, rollouts, seed, replace(how, top_p=0.9))


class HidesMinP(Steady):
    def add_turn(self, task, rollouts, seed, how):
        return super().add_turn(task, rollouts, seed, replace(how, min_p=0.05))


class DecaysTheRate(grpo.Policy):
    pass


class KeepsTheGradient(Steady):
    """Its first update is right."""

    def update(self, rate):
        self.optimizer.step()


class FreezesTheEmbedding(Steady):
    def __init__(self, model, cfg):
        model.embed_tokens.requires_grad_(False)
        super().__init__(model, cfg)


class IgnoresBeta(Steady):
    def __init__(self, model, cfg):
        super().__init__(model, replace(cfg, beta=0))


class NestsItsStep(Steady):
    """No fault: an optimizer's subclass, whose step calls the hooks twice."""

    class Optimizer(torch.optim.SGD):
        def step(self):
            super().step()

    def __init__(self, model, cfg):
        super().__init__(model, cfg)
        torch.optim.SGD(model.parameters())  # this puts the hooks on the parent's step too
        self.optimizer = self.Optimizer(model.parameters(), momentum=0.9)
