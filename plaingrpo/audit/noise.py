"""Random numbers that are the same on every machine, and with every version of torch."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def noise(seed: str, shape: Sequence[int]) -> Tensor:
    """Uniform in (-1, 1], in float64: the seed's hash, cut into pieces."""
    integers = np.frombuffer(hashlib.shake_128(seed.encode()).digest(8 * math.prod(shape)), "<u8")
    integers = integers >> np.uint64(64 - 53)  # a float64 holds 53 bits
    uniform = torch.from_numpy((integers + 1.0) / 2.0**53)
    return (2 * uniform - 1).view(*shape)
