"""Records a run from outside: the reward function sees the samples, and torch's hooks see the optimizer."""

import copy
import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from plaingrpo import UserError
from plaingrpo.audit.card.scenarios import EOS, PAD, Scenario
from plaingrpo.model import Transformer

EVAL_REWARD = 100.0  # far above any in training, so that it shows wherever it is mixed in


class Sample(NamedTuple):
    """A completion that the trainer had scored."""

    prompt: str
    completion: str  # both without special tokens
    reward: float  # NaN is unscored


class Watcher:
    """Its methods are the reward function and the two hooks."""

    def __init__(self, scenario: Scenario, start: Transformer) -> None:
        self.scenario = scenario
        self.start = start
        self.models: list[Transformer] = []  # for each update: ours, with the trainer's weights and gradients
        self.batches: list[list[Sample]] = []
        self.optimizers: set[Optimizer] = set()
        self.faults: list[str] = []  # by their ids
        self.has_evaluated = False
        self._waiting: list[Sample] = []  # scored since the last update
        self._names: list[str] = []  # ours, of the optimizer's parameters
        self._left: dict[str, float] | None = {}  # the checksums after the last step, and None during one

    def reward(self, prompt: str, completion: str) -> float | None:
        """A hash of the prompt and the first token. So completions that share tokens share a reward."""
        prompt = _plain(prompt)
        completion = _plain(completion)
        if prompt.startswith("E"):
            self.has_evaluated = True
            return EVAL_REWARD
        draw = zlib.crc32((prompt + completion[:1]).encode())
        reward = self.scenario.reward_scale * (draw % 97) / 97
        if self.scenario.tie and (not self._waiting or prompt == self._waiting[0].prompt):
            reward = self.scenario.tie
        if self.scenario.has_unscored and draw % 4 == 0:
            reward = math.nan
        self._waiting.append(Sample(prompt, completion, reward))
        return None if math.isnan(reward) else reward

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._left is None:  # a subclass's step has called its parent's
            return
        self.faults += [fault for fault, x in self._left.items() if x != _checksums(optimizer)[fault]]
        self._left = None
        if any(abs(x["lr"] - self.scenario.options["learning_rate"]) > 1e-6 for x in optimizer.param_groups):
            self.faults.append("optimizer=rate")
        self.optimizers.add(optimizer)
        if self._waiting:
            self.batches.append(self._waiting)
            self._waiting = []

        theirs = _parameters(optimizer)
        self._names = self._names or [self._name_of(p) for p in theirs]
        model = copy.deepcopy(self.start).double()
        for name, p in zip(self._names, theirs, strict=True):
            ours = model.get_parameter(name)
            ours.copy_(p)
            ours.grad = None if p.grad is None else p.grad.to(ours, copy=True)
        self.models.append(model)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._left = _checksums(optimizer)

    def _name_of(self, theirs: Tensor) -> str:
        for name, p in self.start.named_parameters():
            if torch.equal(theirs.to(p), p):
                return name
        raise UserError("the optimizer's weights are not job.model's: train them as they are, in float32")


def _plain(text: str) -> str:
    """Trainers differ in whether they decode special tokens."""
    return text.replace(EOS, "").replace(PAD, "")


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _checksums(optimizer: Optimizer) -> dict[str, float]:
    """Of what must not change between two steps, each under the fault that a change would be."""
    state = [x for of_one in optimizer.state.values() for x in of_one.values() if torch.is_tensor(x)]
    kept = {"optimizer=weights": _parameters(optimizer), "optimizer=state": state}
    return {fault: math.fsum(x.double().norm().nan_to_num().item() for x in xs) for fault, xs in kept.items()}
