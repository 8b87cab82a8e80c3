"""How the small Config of grpo.py, or of a copy, joins the Config that has every option."""

from dataclasses import MISSING, fields, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plaingrpo import AnyPath, UserError
from plaingrpo.config import config
from plaingrpo.program import SHIPPED, Program, open_program
from plaingrpo.tasks.built_in import recipes_of


def _joined(base: Any, program: Program) -> Any:
    """`base`, with the fields and methods that the program has added and the defaults that it has changed."""
    if not {"Config", "SORT"} <= vars(program.head).keys():
        raise UserError(
            f"{program.file} lacks Config or SORT at its top: start from a copy of today's grpo.py"
        )
    small = program.head.Config
    ours = {field.name: field for field in fields(base)}
    changed = []
    for field in fields(small):
        if field.name in ours and field.default not in (MISSING, ours[field.name].default):
            changed.append((field.name, ours[field.name].type, field.default))
    added = {*vars(small), *small.__annotations__} - (set(dir(base)) - {"__post_init__"})
    if program is SHIPPED and not changed and not added:
        return base

    def check_both(self: Any) -> None:
        base.__post_init__(self)
        if hasattr(small, "__post_init__"):
            small.__post_init__(self)

    namespace = {"program": program, "recipes": recipes_of(program), "__post_init__": check_both}
    return make_dataclass("Config", changed, bases=(base, small), namespace=namespace, frozen=True)


Config = config.Config
if not TYPE_CHECKING:  # the grpo.py of a clone may be edited too
    Config = _joined(Config, SHIPPED)


def config_of(file: AnyPath) -> type[Config]:
    """The Config of an edited copy of grpo.py. `train` and the others then run that copy's code."""
    program = open_program(Path(file).expanduser())
    return Config if program is SHIPPED else _joined(Config, program)
