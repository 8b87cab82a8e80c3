"""What course.ipynb needs beside the student's code: batches of attempts, a loop, and pictures."""

import copy
import random
import re
from collections.abc import Callable, Iterable, Iterator
from statistics import mean
from typing import NamedTuple

import torch
from assignment import TINY_ROWS, Ids, reward
from torch import Tensor

from plaingrpo.grpo import log_probs
from plaingrpo.model import Transformer
from plaingrpo.models import Loaded
from plaingrpo.sampler import Sampling, sample

P = 16  # prompts in a batch
G = 8  # completions of each
LONGEST = 8  # tokens in a completion

Reward = Callable[[str, str], float]  # of a completion's text, and the right answer
Step = Callable[[Transformer, torch.optim.Optimizer, Ids, Ids, Tensor], None]  # it learns from one batch


class Attempts(NamedTuple):
    """A batch. Each list has N = P G entries, and a prompt's G attempts stand together."""

    prompts: Ids
    completions: Ids
    texts: list[str]  # of the completions
    answers: list[str]  # the right ones

    def rewards(self, reward: Reward) -> Tensor:
        """[P, G]"""
        return torch.tensor(list(map(reward, self.texts, self.answers)), dtype=torch.float64).view(P, G)


def attempts(loaded: Loaded, seed: str) -> Attempts:
    """The model tries each of P random sums G times."""
    model, chat = loaded
    rows = [row for row in random.Random(seed).sample(TINY_ROWS, P) for _ in range(G)]
    prompts = [chat.encode(row["prompt"]) for row in rows]
    seeds = [f"{seed} {n}" for n in range(P * G)]
    how = Sampling(max_new_tokens=LONGEST, stop_ids=chat.stop_ids, batch_size=P * G)
    completions = [completion.ids for completion in sample(model, prompts, seeds, how)]
    return Attempts(
        prompts, completions, list(map(chat.decode, completions)), [row["answer"] for row in rows]
    )


def practise(
    start: Loaded,
    weigh: Callable[[Tensor], Tensor],
    step: Step,
    reward: Reward = reward,
    batches: int = 25,
    seed: int = 0,
) -> Iterator[Attempts]:
    """Train a copy of the starting model, and yield each batch that it wrote."""
    model = copy.deepcopy(start.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for number in range(batches):
        batch = attempts(Loaded(model, start.chat), f"{seed} {number}")
        A = weigh(batch.rewards(reward)).flatten()  # [N]: how hard to push each completion up
        step(model, optimizer, batch.prompts, batch.completions, A)
        yield batch


def reusing(loss: Callable[..., Tensor], times: int, epsilon: float) -> Step:
    """A step that uses its batch several times. `loss` takes the arguments of `clipped_loss`."""

    def step(model: Transformer, optimizer: torch.optim.Optimizer, prompts: Ids, ids: Ids, A: Tensor) -> None:
        first = None
        for _ in range(times):
            logps, _, mask = log_probs(model, prompts, ids)
            first = logps.detach() if first is None else first
            loss(logps, first, A, mask, epsilon).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


# ---------------------------------------------------------------------------- pictures


def accuracy(batch: Attempts) -> float:
    """Share of right answers"""
    return mean(
        answer in re.findall(r"\d+", text) for text, answer in zip(batch.texts, batch.answers, strict=True)
    )


def length(batch: Attempts) -> float:
    """Characters in a completion"""
    return mean(map(len, batch.texts))


def variety(batch: Attempts) -> float:
    """Different completions in a group"""
    return mean(len(set(batch.texts[start : start + G])) for start in range(0, P * G, G))


def draw(runs: dict[str, Iterable[Attempts]], *measures: Callable[[Attempts], float]) -> None:
    """Make the runs, and draw a panel for each measure. Its docstring is the title."""
    from matplotlib import pyplot

    try:
        made = {label: list(batches) for label, batches in runs.items()}
    except NotImplementedError:
        print("The picture waits for the functions above.")
        return
    size = (4.8 * len(measures), 3.4)
    _, panels = pyplot.subplots(1, len(measures), figsize=size, squeeze=False, layout="constrained")
    for axes, measure in zip(panels[0], measures, strict=True):
        for label, batches in made.items():
            axes.plot(list(map(measure, batches)), label=label)
        axes.set(title=measure.__doc__, xlabel="batches sampled", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
    panels[0][0].legend()
    pyplot.show()
