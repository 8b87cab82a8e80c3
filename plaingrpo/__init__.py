"""GRPO in pure PyTorch. The reference's four files are plaingrpo.core, .model, .sampler and .collate."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

__version__ = "0.1.0"

Json = dict[str, Any]  # a JSON object, such as a config.json, a line of a log or a message
Values = dict[str, Any]  # options by name
Tensors = dict[str, "Tensor"]  # by name
AnyPath = str | os.PathLike[str]

# PyTorch has no one type for this error. These are its words on CUDA, Linux, Windows and MPS.
_NO_MEMORY = re.compile("(?i)out of memory|allocate memory|not enough memory|invalid buffer size")


class UserError(ValueError):
    """A problem that the user can fix. The command line prints its message and exits with status 2."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows these lines in place of a traceback."""
        return [f"error: {self}"]


@contextmanager
def out_of_memory(what: str) -> Iterator[None]:
    """Around a block, or as a decorator: if memory runs out, raise a UserError that says `what` to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        raise UserError(f"out of memory. Lower {what}.") from error


def on_first_use(modules: dict[str, str]) -> Callable[[str], object]:
    """A room's `__getattr__` for its public names, so that importing one of its files imports no other."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(name)
        return getattr(import_module(f"plaingrpo.{modules[name]}"), name)

    return find
