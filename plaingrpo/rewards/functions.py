"""Finds the user's functions, which are named as file.py:function or package.module:function."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from types import ModuleType
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.source import file_digest
from plaingrpo.console import users_code

Function = Callable[..., Any]

_RUN_BY_US: set[str] = set()  # each run reads these modules anew, so that a fixed file takes effect
_DIGEST_AS_IMPORTED: dict[Path, str] = {}  # of each file of the user's that an earlier run has needed


def unwrapped(function: Function) -> Function:
    """The function inside any `functools.partial`."""
    while isinstance(function, partial):
        function = function.func
    return function


def name_of(function: Function) -> str:
    function = unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


class Finder:
    """Runs each file once, so that functions from one file share its state."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}
        self._start = Path.cwd()  # a file may change it while it loads
        self.digests: dict[str, str] = {}  # of the functions' files, and the user's files that those import
        _forget_edited_modules()

    def find(self, flag: str, spec: str, built_in: Mapping[str, Function]) -> Function:
        """The function that `--flag spec` names."""
        if spec in built_in:
            return built_in[spec]
        where = f"--{flag} {spec}"
        place, _, name = spec.rpartition(":")
        if place.endswith(".py"):
            module = self._module_in_file(place, where)
        elif all(part.isidentifier() for part in place.split(".")):
            _search_first(self._start)  # as for `python -m`
            with users_code(f"{where}: importing {place}"):
                module = importlib.import_module(place)
        else:
            others = f", or one of {', '.join(built_in)}" if built_in else ""
            raise UserError(f"{where}: expected file.py:function or package.module:function{others}")

        for file in _with_helpers(_file_of(module)):
            digest = file_digest(file)
            _DIGEST_AS_IMPORTED[file] = digest
            if self.digests.setdefault(file.name, digest) != digest:  # Another file has its name.
                self.digests[f"{file.parent.name}/{file.name}"] = digest
        found: object = module
        for part in name.split("."):
            found = getattr(found, part, None)
        if not callable(found):
            raise UserError(f"{where}: {Path(place).name} has no function named {name!r}")
        return found

    def _module_in_file(self, file: str, where: str) -> ModuleType:
        path = (self._start / Path(file).expanduser()).resolve()
        if not path.is_file():
            raise UserError(f"{where}: there is no file {path}")
        if path not in self._modules:
            with users_code(f"loading {path}"):
                self._modules[path] = _import_file(path)
        return self._modules[path]


def _import_file(path: Path) -> ModuleType:
    """Under the name that Python would give it, so that relative imports and other processes can find it."""
    root = path.parent  # the folder above its outermost package
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    _search_first(path.parent)  # as for a script, its neighbours can be imported
    _search_first(root)
    importlib.invalidate_caches()

    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    package = name.rpartition(".")[0]
    with suppress(Exception):  # a file that needs its broken package will say so itself
        importlib.import_module(package)
    if name in sys.modules and name not in _RUN_BY_US:
        if _file_of(sys.modules[name]) == path:
            return sys.modules[name]
        name = f"_plaingrpo_user_{path.stem}"  # another module has its name

    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    _RUN_BY_US.add(name)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    return module


def _file_of(module: ModuleType) -> Path:
    return Path(getattr(module, "__file__", None) or "").resolve()


def _with_helpers(first: Path) -> list[Path]:
    """A file, and all of the user's own that it imports. It is read, since a function may import late."""
    files = [first] if first.is_file() else []
    for file in filterfalse(_is_installed, files):  # The list grows on the way.
        with suppress(SyntaxError, ValueError):  # It is compiled code, or Python will report the fault.
            files += [helper for helper in dict.fromkeys(_imported_by(file)) if helper not in files]
    return files


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _imported_by(file: Path) -> Iterator[Path]:
    own_folders = [Path(folder) for folder in sys.path if not _is_installed(Path(folder))]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        level = getattr(node, "level", 0)  # the dots of a relative import
        for alias in node.names:
            parts = f"{getattr(node, 'module', '') or ''} {alias.name}".replace(".", " ").split()
            if level:
                yield from _files_along(file.parents[level - 1 : level], parts)
            elif parts[0] not in sys.stdlib_module_names and parts[0] != "plaingrpo":
                yield from _files_along(own_folders, parts)


def _files_along(folders: Sequence[Path], parts: list[str]) -> Iterator[Path]:
    """For a.b, the files of a and of a.b, in any of these folders."""
    for folder in folders:
        for part in parts:
            folder /= part
            yield from (x.resolve() for x in (folder / "__init__.py", Path(f"{folder}.py")) if x.is_file())


def _forget_edited_modules() -> None:
    """Python imports a helper once, so a later run in this process would not run the file that it records."""
    if all(file.is_file() and file_digest(file) == digest for file, digest in _DIGEST_AS_IMPORTED.items()):
        return
    for name, module in list(sys.modules.items()):
        if _file_of(module) in _DIGEST_AS_IMPORTED and not name.startswith(("__main__", "plaingrpo")):
            del sys.modules[name]
    for file in _DIGEST_AS_IMPORTED:
        with suppress(OSError):  # Cached bytecode can miss a quick edit.
            Path(importlib.util.cache_from_source(str(file))).unlink()
    _DIGEST_AS_IMPORTED.clear()


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
