"""The reference's model.py, under a name that no file of a user's can have."""

from typing import TYPE_CHECKING

from plaingrpo import program

if TYPE_CHECKING:  # for editors, in a wheel. In a clone they read model.pyi.
    from plaingrpo.reference.model import *

program.fill(__name__, "model")
