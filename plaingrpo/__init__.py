"""GRPO in pure PyTorch. The algorithm is in plaingrpo.grpo, .model, .sampler and .collate."""

from pathlib import Path as _Path

__version__ = "0.1.0"

# A wheel holds those four files in this folder. A clone keeps them one level up, where people read them.
if not _Path(__file__).with_name("grpo.py").exists():
    __path__.append(str(_Path(__file__).resolve().parent.parent))


class UserError(ValueError):
    """A problem that the user can fix. The command line prints its message and exits with status 2."""
