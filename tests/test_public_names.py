"""The names in docs/library.md are a promise, and its examples run."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

from helpers import ROOT, run

PROMISED = Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines()
WHOLE_RUNS = ("train", "evaluate", "main", "Loaded", "config_of")  # their examples would take a minute


def parameters(signature):
    return re.findall(r"(?:\(|, )\**(\w+)", signature)


@pytest.mark.parametrize("line", PROMISED, ids=lambda line: line.partition("(")[0])
def test_a_released_name_is_where_it_was_and_takes_the_same_arguments(line):
    thing = pkgutil.resolve_name(line.partition("(")[0])
    then = parameters(line)
    if then and not line.endswith("Config(**options)"):
        assert list(inspect.signature(thing).parameters)[: len(then)] == then


@pytest.mark.slow
def test_the_examples_in_the_tables_run():
    page = (ROOT / "docs/library.md").read_text("utf-8").split("## Your own loop")[1]
    script = page.split("<<'END'\n")[1].split("END\n")[0]
    tables = page.split("### The tools")[0]
    run(
        {"task": "sort", "sft_steps": 20, "max_steps": 1, "num_generations_eval": 1, "output_dir": "runs/low"}
    )
    names = {"plaingrpo": import_module("plaingrpo")}
    for module in ("model", "sampler", "fast", "models"):
        exec(f"from plaingrpo.{module} import *", names)
    exec(script, names)
    examples = re.findall(r"^\| `(\w+).* \| `(.*)` \|$", tables, re.MULTILINE)
    assert len(examples) > 35
    for name, example in examples:
        if name not in WHOLE_RUNS:
            exec(example, names)
