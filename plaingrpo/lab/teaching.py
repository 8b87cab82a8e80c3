"""A tiny model for a made-up task."""

import random
from collections.abc import Callable

from plaingrpo import UserError
from plaingrpo.config import Config
from plaingrpo.core import warm_up
from plaingrpo.models.opening import Loaded, open_from
from plaingrpo.models.tiny import character_model

_EXAMPLES_IN_A_STEP = 64
_LEARNING_RATE = 5e-3


def taught_model(
    characters: str, demonstration: Callable[[random.Random], tuple[str, str]], steps: int, seed: int
) -> Loaded:
    """A one-layer model whose tokens are characters, after supervised steps on 64 (prompt, reply) each."""
    rng = random.Random(seed)
    model, chat = open_from(Config(seed=seed, device="cpu"), character_model(characters))

    def example() -> dict[str, list[int]]:
        prompt, reply = demonstration(rng)
        unknown = set(prompt + reply) - {*characters, "="}
        if unknown:
            raise UserError(
                f"the demonstration {prompt + reply!r} has {min(unknown)!r}: add it to the characters"
            )
        mask = [0] * len(prompt) + [1] * (len(reply) + 1)  # the reply is learnt, and so is <eos>
        return {"input_ids": chat.encode(f"{prompt}{reply}<eos>"), "completion_mask": mask}

    batches = []
    for _ in range(steps):
        batches.append([example() for _ in range(_EXAMPLES_IN_A_STEP)])
    warm_up(model, batches, _LEARNING_RATE)
    return Loaded(model, chat)
