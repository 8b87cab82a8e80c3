"""The built-in rewards. Each follows TRL's convention, so your own reward can call them."""

from plaingrpo.rewards.built_in import (
    answer,
    countdown,
    exact,
    numeric,
    numeric_and_finished,
    overlong,
    think_format,
)
from plaingrpo.rewards.built_in import math as math

# `math` is left out, so that `import *` does not hide Python's module of that name.
__all__ = ["answer", "countdown", "exact", "numeric", "numeric_and_finished", "overlong", "think_format"]
