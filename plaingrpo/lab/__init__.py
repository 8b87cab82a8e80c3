"""Small experiments: a tiny model that is taught in seconds, and arms that are compared over seeds."""

from plaingrpo.lab.comparing import compare
from plaingrpo.lab.teaching import taught_model

__all__ = ["compare", "taught_model"]
