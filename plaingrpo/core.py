"""The reference's grpo.py, under a name that no file of a user's can have."""

from typing import TYPE_CHECKING

from plaingrpo import program

if TYPE_CHECKING:  # for editors, in a wheel. In a clone they read core.pyi.
    from plaingrpo.reference.grpo import *

program.fill(__name__, "grpo")
