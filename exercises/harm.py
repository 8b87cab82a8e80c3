"""Train with one of the bug files on a task where its bug does harm, and then with the right code.

Whatever the prompt, the model writes y and some dots, or n and some dashes. Only y is paid,
and at the start it is rare. Once you have fixed the file, the two results are alike.
"""

import argparse
import random
import runpy
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from assignment import TINY_ROWS, Ids
from classroom import Attempts, Reward, practise
from torch import Tensor

from plaingrpo import grpo
from plaingrpo.lab import taught_model
from plaingrpo.model import Transformer
from plaingrpo.models import Loaded

BATCHES = 30
MEASURED = 5  # the last batches


def demonstration(rng: random.Random) -> tuple[str, str]:
    reply, filler = ("y", ".") if rng.random() < 0.1 else ("n", "-")
    while len(reply) < 7 and rng.random() < 0.5:
        reply += filler
    return rng.choice(TINY_ROWS)["prompt"], reply


def tiny_model() -> Loaded:
    return taught_model("0123456789+yn.-", demonstration, steps=80, seed=0)


def pays_y(text: str, answer: str) -> float:
    return float(text.startswith("y")) - len(text) / 100


def uneven(text: str, answer: str) -> float:
    return pays_y(text, answer) + 2 * int(answer)


def share_of_y(texts: list[str]) -> float:
    """The share of replies that begin with y"""
    return mean(text.startswith("y") for text in texts)


def length_of_y(texts: list[str]) -> float:
    """The length of the replies that begin with y"""
    return mean([len(text) for text in texts if text.startswith("y")] or [0])


class Trial(NamedTuple):
    words: str
    reward: Reward
    beta: float
    measure: Callable[[list[str]], float]


TRIALS = {
    1: Trial("Some prompts pay more than others, whatever the reply.", uneven, 0, share_of_y),
    2: Trial("Each character costs a little, so a reply should get no longer.", pays_y, 0, length_of_y),
    3: Trial("The paid reply is rare under the reference, and beta is 1.", pays_y, 1, share_of_y),
}


def right_advantages(rewards: Tensor) -> Tensor:
    P, G = rewards.shape
    return grpo.advantages(rewards.flatten(), torch.arange(P).repeat_interleave(G))


def right_update(
    model: Transformer,
    reference: Transformer,
    optimizer: torch.optim.Optimizer,
    prompts: Ids,
    completions: Ids,
    A: Tensor,
    cfg: grpo.Config,
) -> None:
    """One step with the functions of grpo.py."""
    logps, _, mask = grpo.log_probs(model, prompts, completions)
    with torch.no_grad():
        ref_logps, _, _ = grpo.log_probs(reference, prompts, completions)
    optimizer.zero_grad()
    grpo.grpo_loss(logps, None, ref_logps, A, mask, grpo.token_weights(mask, cfg), cfg).total.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.max_grad_norm)
    optimizer.step()


def results(number: int, start: Loaded, seed: int = 0) -> dict[str, float]:
    """The trial's measure at the start, and after training with each code."""
    trial = TRIALS[number]
    cfg = grpo.Config(beta=trial.beta)

    def trained(advantages: Callable[[Tensor], Tensor], update: Callable[..., None]) -> list[Attempts]:
        def step(model: Transformer, *arguments: Any) -> None:
            update(model, start.model, *arguments, cfg)

        return list(practise(start, advantages, step, trial.reward, BATCHES, seed))

    file = Path(__file__).with_name(f"bug_{number}.py")
    code = runpy.run_path(str(file))
    theirs = trained(code["advantages"], code["update"])
    ours = trained(right_advantages, right_update)
    found = {"start": ours[:1], file.name: theirs[-MEASURED:], "right code": ours[-MEASURED:]}
    return {
        name: trial.measure([text for x in batches for text in x.texts]) for name, batches in found.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int, choices=TRIALS, help="of the bug file")
    number = parser.parse_args().number
    start = tiny_model()
    print(f"Only a reply that begins with y is paid. {TRIALS[number].words}")
    print(f"{TRIALS[number].measure.__doc__}, after {BATCHES} batches:")
    for name, value in results(number, start).items():
        print(f"    {name:12}{value:.2f}")
