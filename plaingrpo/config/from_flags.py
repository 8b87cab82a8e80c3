"""From a command line's flags, and its --config file, to a Config. Notes say what became of the options."""

import os
import shlex
from pathlib import Path
from typing import Any, TypeVar

from plaingrpo import UserError, Values
from plaingrpo.config import trl
from plaingrpo.config.checking import from_text
from plaingrpo.config.config import Config
from plaingrpo.config.layers import resolve
from plaingrpo.config.options import Option, as_flags, declared
from plaingrpo.config.reading import read_config
from plaingrpo.console import excerpt, warn

_AnyConfig = TypeVar("_AnyConfig", bound=Config)
_NULL_IS_NO_LIMIT = ("max_completion_length", "max_grad_norm")  # to TRL's users. Here null means "not set"


def from_flags(config: type[_AnyConfig], flags: Values, path: str | None) -> _AnyConfig:
    """`path` is that of --config. With no data, the task is sort."""
    options = declared(config)  # type: ignore[arg-type]
    content = {} if path is None else read_config(Path(os.path.expanduser(path)))
    if isinstance(content.get("env"), dict):  # as text, it is our --env
        _refuse_variables(content.pop("env"))
    run = content if "format_version" in content else None
    recipe = {} if run else _typed(config, content)
    flags = _typed(config, flags)
    recipe = trl.without_idle(recipe, recipe | flags, trl.is_trls(recipe, options))
    flags = trl.without_idle(flags, recipe | flags, is_for_trl=False)

    # A flag that repeats the recipe is dropped. Otherwise it replaces the recipe's line, even a wrong one.
    flags = {name: value for name, value in flags.items() if name not in recipe or recipe[name] != value}
    recipe = {name: value for name, value in recipe.items() if name not in flags}
    given = recipe | flags
    of_recipe = trl.translate(recipe, given, options)
    of_flags = trl.translate(flags, given, options)

    translated = of_recipe.options | of_flags.options
    if path and translated.get("resume") and "output_dir" not in translated:
        of_recipe.options["output_dir"] = str(Path(path).parent)
    faults = of_recipe.faults + of_flags.faults
    faults += [f"--{name} needs a number" for name in _NULL_IS_NO_LIMIT if given.get(name, 0) is None]
    values = resolve(
        config, of_flags.options, file=of_recipe.options, run=run, known_faults=faults, default_task="sort"
    )
    _note_translations(of_recipe.became | of_flags.became)
    return config(**values)


def _refuse_variables(variables: dict[Any, Any]) -> None:
    """A recipe's variables could send the user's token to another hub, and a resumed run would lack them."""
    lines = []
    for name, value in variables.items():
        # A shell takes only such names, and a terminal would not show other values as they are.
        if not (str(name).isascii() and str(name).isidentifier() and str(value).isprintable()):
            raise UserError(
                f"a recipe sets no environment variable, such as {excerpt(repr(name))}: take env out of it"
            )
        lines.append(f"export {name}={shlex.quote(str(value))}")
    if lines:
        advice = (
            "a recipe sets no environment variable: take env out of it. "
            "If you trust these lines, run them in your shell first, also before a resume:"
        )
        raise UserError("\n  ".join([advice, *lines]))


def _typed(config: type, options: Values) -> Values:
    """A number or switch in quotes, or after one of TRL's flags, is that number or switch."""
    typed = {}
    for name, value in options.items():
        option = declared(config).get(name)
        if option is None:
            typed[name] = trl.from_text(name, value)
        elif isinstance(value, list):
            typed[name] = [_typed_item(name, option, item) for item in value]
        else:
            typed[name] = _typed_item(name, option, value)
    return typed


def _typed_item(name: str, option: Option, value: Any) -> Any:
    if isinstance(value, str):
        return from_text(name, option, value)
    if option.kind is int and isinstance(value, float) and value.is_integer():  # such as max_steps: 1e3
        return int(value)
    return value


def _note_translations(became: dict[str, Values]) -> None:
    lines = []
    for theirs, ours in became.items():
        if ours:
            lines.append(f"{theirs} is {excerpt(as_flags(ours), 300)}")
    idle = [theirs for theirs, ours in became.items() if not ours]
    if idle:
        lines.append(f"accepted, and changing no number: {', '.join(idle)}")
    if lines:
        warn("\n  ".join(["of TRL's options, unless a flag overrides them,", *lines]))
