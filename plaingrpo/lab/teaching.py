"""A tiny model for a made-up task."""

import random
from collections.abc import Callable

from plaingrpo import UserError
from plaingrpo.config import Config
from plaingrpo.console import say
from plaingrpo.core import example_log_probs, warm_up
from plaingrpo.models.opening import Loaded, open_from
from plaingrpo.models.tiny import character_model

_EXAMPLES_IN_A_STEP = 64
_EXAMPLES_IN_THE_TEST = 256
_LEARNING_RATE = 5e-3
_SIZE_STEP = 8  # The model has four heads, and each rotates its numbers in pairs.


def taught_model(
    characters: str,
    demonstration: Callable[[random.Random], tuple[str, str]],
    steps: int,
    seed: int,
    hidden_size: int = 32,
    num_hidden_layers: int = 1,
) -> Loaded:
    """A model whose tokens are characters, after supervised steps on 64 (prompt, reply) each.

    It prints how well the model has learnt them.
    """
    if hidden_size % _SIZE_STEP or min(hidden_size, num_hidden_layers) < 1:
        raise UserError("hidden_size must be 8, 16, 24 or so on, and num_hidden_layers at least 1")
    rng = random.Random(seed)
    source = character_model(characters, hidden_size, num_hidden_layers)
    model, chat = open_from(Config(seed=seed, device="cpu"), source)

    def example() -> dict[str, list[int]]:
        prompt, reply = demonstration(rng)
        mask = [0] * len(prompt) + [1] * (len(reply) + 1)  # the reply is learnt, and so is <eos>
        return {"input_ids": chat.encode(f"{prompt}{reply}<eos>"), "completion_mask": mask}

    batches = []
    for _ in range(steps):
        batches.append([example() for _ in range(_EXAMPLES_IN_A_STEP)])
    warm_up(model, batches, _LEARNING_RATE)

    chances = [example_log_probs(model, [example()]).sum().exp().item() for _ in range(_EXAMPLES_IN_THE_TEST)]
    chance = sum(chances) / len(chances)
    say(f"Warm-up: after {steps} steps, {chance:.1%} of sampled replies would equal their demonstration.")
    return Loaded(model, chat)
