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

__all__ = ["answer", "countdown", "exact", "numeric", "numeric_and_finished", "overlong", "think_format"]
