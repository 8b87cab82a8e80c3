"""The flags of a training run, and their --help."""

import os
import sys
from collections.abc import Sequence
from typing import TypeVar

from plaingrpo import UserError, __version__, console
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import COMMANDS, Parser, add_option
from plaingrpo.config import Config
from plaingrpo.config.from_flags import from_flags
from plaingrpo.config.options import declared

started_as: list[str] = []  # how Python was told to run this program, once it has read its own flags

_AnyConfig = TypeVar("_AnyConfig", bound=Config)
_COMMON = (
    "task model train_file eval_file reward num_generations max_completion_length learning_rate max_steps "
    "output_dir resume"
).split()
_USAGE = f"""python grpo.py [options]
       plaingrpo [options]
       plaingrpo {"|".join(COMMANDS)} ..."""
_EXAMPLES = """\
python grpo.py                      learn to sort digits, offline
python grpo.py --explain            follow one step with its real numbers
python grpo.py --task addition      improve SmolLM2-135M at sums
python grpo.py --config examples/own-data.yaml --train_file data.csv
python grpo.py --config recipe.yaml a TRL recipe
python grpo.py --resume --output_dir runs/mine

--a_b and --a-b both work, and a switch takes --flag, --flag true or --flag
false. With no data, the task is sort. A task's recipe replaces the defaults
shown here, and flags override it. TRL's other options are translated, or
refused with a reason. Among them, --dataset_name, --dataset_config,
--dataset_train_split and --dataset_test_split find a data set on the hub."""


def read_flags(config: type[_AnyConfig], argv: Sequence[str] | None = None) -> _AnyConfig:
    """The command line as a Config, or as your subclass of it. After --help or a mistake, it exits."""
    with exit_status():
        parser = _usual_parser(config)
        usual_help = parser.format_help()
        parser.add_options(declared(Config).keys() - _COMMON)
        flags = parser.flags(argv, keep_unknown=True)
        wanted = flags.pop("help")
        if wanted:
            console.say(parser.format_help() if wanted == "all" else usual_help)
            raise SystemExit(0)
        path = flags.pop("config")
        cfg = from_flags(config, flags, path)
        if argv is None:
            started_as[:] = _how_started()
        return cfg


def _how_started() -> list[str]:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec:
        return ["-m", spec.name.removesuffix(".__main__")]
    return [os.path.abspath(sys.argv[0])]


def _usual_parser(config: type) -> Parser:
    """It has the options that most people need, and any that the program has added."""
    parser = Parser(prog="plaingrpo", usage=_USAGE, description="GRPO in pure PyTorch.", add_help=False)
    parser.config = config
    for name in declared(config).keys() & {"config", "help", "version"}:
        raise UserError(f"--{name} belongs to the command itself: give your option another name")

    common = parser.add_argument_group("The options that most people need")
    for name in _COMMON:
        add_option(common, name, declared(config)[name])
    common.add_argument("--config", metavar="FILE", help="a recipe in YAML or JSON, or a run's config.json")

    commands = "\n".join(f"plaingrpo {name:<10}{about}" for name, about in COMMANDS.items())
    parser.add_argument_group("Other commands, each with its own --help", commands)
    examples = parser.add_argument_group("examples", _EXAMPLES)
    examples.add_argument(
        "-h",
        "--help",
        nargs="?",
        const="usual",
        metavar="all",
        help="show this text; --help all shows every option",
    )
    examples.add_argument("--version", action="version", version=f"plaingrpo {__version__}")
    parser.add_options(declared(config).keys() - declared(Config).keys())
    return parser
