"""Loads the four files of the reference, or a user's edited copies of them. Nothing here needs torch.

They import each other as neighbours, `from model import ...`, so that they also run without this package.
Here such a line is read as `from plaingrpo.model import ...`, since a user may have a model.py of their own.
"""

import ast
import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from plaingrpo import UserError

NEIGHBOURS = ("model", "sampler", "collate")

_IN_A_WHEEL = Path(__file__).resolve().with_name("reference")
FOLDER = _IN_A_WHEEL if _IN_A_WHEEL.exists() else _IN_A_WHEEL.parent.parent  # a clone has them at its root

edited_neighbours: dict[str, Path] = {}  # those that this process runs in place of ours


def _parse(file: Path) -> ast.Module:
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except (OSError, SyntaxError) as error:
        raise UserError(f"cannot read {file}: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in NEIGHBOURS:
            node.module = f"plaingrpo.{node.module}"
        for alias in node.names if isinstance(node, ast.Import) else []:
            if alias.name in NEIGHBOURS:
                alias.asname = alias.asname or alias.name
                alias.name = f"plaingrpo.{alias.name}"
    return tree


def _run(statements: list[ast.stmt], file: Path, module: ModuleType) -> ModuleType:
    module.__file__ = str(file)
    exec(compile(ast.Module(statements, []), file, "exec"), vars(module))
    return module


def fill(module_name: str, name: str) -> None:
    """Run the reference's NAME.py inside this module of ours."""
    file = edited_neighbours.get(name, FOLDER / f"{name}.py")
    _run(_parse(file).body, file, sys.modules[module_name])


class Program:
    """grpo.py, or a copy of it. Its `head` is all that stands before the hand-over, and so needs no torch."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._statements = _parse(file).body
        self.source = file.read_bytes()
        head = []
        for statement in self._statements:
            if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
                break
            head.append(statement)
        self.head: Any = self._new_module(head)

    @cached_property
    def module(self) -> Any:
        return import_module("plaingrpo.core") if self is SHIPPED else self._new_module(self._statements)

    def _new_module(self, statements: list[ast.stmt]) -> ModuleType:
        module = ModuleType(f"plaingrpo.core[{self.file}]")
        sys.modules[module.__name__] = module  # dataclasses look for it there
        return _run(statements, self.file, module)


SHIPPED = Program(FOLDER / "grpo.py")


def open_program(file: Path) -> Program:
    """Any copies of model.py, sampler.py and collate.py beside it are used too, from now on."""
    file = file.resolve()
    if file == SHIPPED.file:
        return SHIPPED
    for name in NEIGHBOURS:
        _use_if_edited(name, file.with_name(f"{name}.py"))
    return Program(file)


def _use_if_edited(name: str, file: Path) -> None:
    in_use = edited_neighbours.get(name, FOLDER / file.name)
    if not file.is_file() or file.read_bytes().splitlines() == in_use.read_bytes().splitlines():
        return
    ours = _defined_in(FOLDER / file.name)
    if 2 * len(ours & _defined_in(file)) <= len(ours):  # it is the user's own, and only has the same name
        return
    if f"plaingrpo.{name}" in sys.modules:
        raise UserError(
            f"{file} is edited, but this process has already loaded {in_use}. Call config_of from "
            "plaingrpo.config before you import the rest of plaingrpo, and on one folder's files only."
        )
    edited_neighbours[name] = file


def _defined_in(file: Path) -> set[str]:
    """The names of its functions and classes."""
    return {node.name for node in _parse(file).body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


@contextmanager
def refusals(prefix: str = "") -> Iterator[None]:
    """The reference refuses with a ValueError. Here that is a UserError, which gets no traceback."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, UserError):  # no clause of its own: at exit, this module's names may be gone
            raise
        last: Any = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        is_ours = last.tb_frame.f_globals["__name__"].startswith("plaingrpo.")
        instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
        if is_ours and instruction == "RAISE_VARARGS":  # a `raise`; any other error keeps its traceback
            raise UserError(f"{prefix}{error}") from error
        raise
