"""The built-in rewards. Each follows TRL's convention, so your own reward can call them."""

from plaingrpo.rewards._answers import UNCLEAR_LIST as UNCLEAR_LIST
from plaingrpo.rewards._answers import Solution as Solution
from plaingrpo.rewards._answers import gold_text as gold_text
from plaingrpo.rewards._answers import golds as golds
from plaingrpo.rewards._built_in import (
    answer,
    countdown,
    exact,
    numeric,
    numeric_and_finished,
    overlong,
    think_format,
)
from plaingrpo.rewards._built_in import math as math
from plaingrpo.rewards._finding import thought_is_open as thought_is_open

# `math` is left out, so that `import *` does not hide Python's module of that name.
__all__ = ["answer", "countdown", "exact", "numeric", "numeric_and_finished", "overlong", "think_format"]
