"""The reference's sampler.py, under a name that no file of a user's can have."""

from typing import TYPE_CHECKING

from plaingrpo import program

if TYPE_CHECKING:  # for editors, in a wheel. In a clone they read sampler.pyi.
    from plaingrpo.reference.sampler import *

program.fill(__name__, "sampler")
