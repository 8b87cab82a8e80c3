"""The one reward that TRL's script knows by name, but that cannot be imported from TRL ready to call."""

from collections.abc import Sequence
from typing import Any

from plaingrpo.rewards.built_in import overlong

_LIMIT = 1280  # tokens. TRL's script fixes it, whatever max_completion_length is


def soft_overlong_punishment_reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """TRL's get_soft_overlong_punishment: 0 up to 1,024 tokens, then falling evenly to -1 at 1,280."""
    return overlong(completion_ids, _LIMIT)
