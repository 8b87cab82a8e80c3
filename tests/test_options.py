"""Where each option's value comes from: defaults, a task, a preset, a stored run, a recipe and flags."""

import builtins
import io
import json
import os
import shutil
from dataclasses import asdict, dataclass, make_dataclass, replace
from pathlib import Path

import pytest

from plaingrpo import UserError
from plaingrpo.command import read_flags
from plaingrpo.config import Config
from plaingrpo.config.options import declared
from plaingrpo.config.presets import PRESETS
from plaingrpo.grpo import train

from helpers import Folder, command, flags, run


def read(recipe, words="", config=Config):
    Path("recipe.json").write_text(json.dumps(recipe), "utf-8")
    return read_flags(config, ["--config", "recipe.json", *words.split()])


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"like": "verl", "beta": 0.04}, "--like verl"),
        ({"model": "a/b", "model_revision": "v1"}, "--model a/b"),
        ({"model_name_or_path": "a/b", "model_revision": "v1"}, "--model a/b"),
        ({"model": "a/b", "model_revision": "v1"}, "--model_name_or_path a/b"),
        ({"task": "addition", "model_revision": "v1"}, "--model HuggingFaceTB/SmolLM2-135M-Instruct"),
        ({"loss_type": "grpo", "normalizer": "sum"}, "--loss_type grpo"),
        ({"like": "slime", "normalizer": "sum"}, "--loss_type grpo"),
        ({"num_train_epochs": 1, "max_steps": 7}, "--num_train_epochs 1"),
        ({"save_steps": 5, "save_strategy": "epoch"}, "--save_steps 5"),
    ],
)
def test_a_flag_that_repeats_a_value_changes_nothing(recipe, words):
    assert read(recipe, words) == read(recipe)


@pytest.mark.parametrize(
    ("recipe", "words", "now"),
    [
        ({"like": "dapo", "beta": 0.04}, "--like verl", {"beta": 0.001}),
        ({"model": "a/b", "model_revision": "v"}, "--model c", {"model_revision": None}),
        ({"normalizer": "sum"}, "--loss_type grpo", {"normalizer": None}),
        ({"like": "verl"}, "--loss_type grpo", {"normalizer": None}),
        ({"max_steps": 7}, "--num_train_epochs 1", {"max_steps": -1}),
        ({"eval_holdout": 4}, "--eval_file e.csv", {"eval_holdout": 0}),
    ],
)
def test_a_new_value_displaces_what_was_chosen_for_the_old(recipe, words, now):
    cfg = read(recipe, words)
    assert {name: getattr(cfg, name) for name in now} == now


def test_each_layer_overrides_those_below_it():
    recipe = {"task": "sort", "like": "verl", "beta": 0.04, "max_steps": 9, "seed": 1}
    cfg = read(recipe, "--seed 2")
    assert cfg.epsilon == 0.2  # the default
    assert cfg.learning_rate == 5e-4  # the task's
    assert cfg.delta == 3.0  # the preset's
    assert (cfg.beta, cfg.max_steps) == (0.04, 9)  # the recipe's
    assert cfg.seed == 2


@pytest.mark.parametrize("like", PRESETS)
def test_replace_keeps_a_preset_and_never_changes_it(like):
    for old in PRESETS.keys() - {like} | {None}:
        with pytest.raises(UserError, match="new Config"):
            replace(Config(like=old), seed=1, like=like)
    with pytest.raises(UserError, match="new Config"):
        replace(Config(like=like), like=None)
    assert replace(Config(like=like, beta=0.5), seed=1, like=like) == Config(like=like, beta=0.5, seed=1)
    assert Config(**asdict(Config(like=like, beta=0.5))) == Config(like=like, beta=0.5)


def test_a_config_reads_a_file_only_when_it_is_made_to_resume(base, monkeypatch):
    folder = run(base, max_steps=1, beta=0.5).path
    resumed = Config(resume=True, output_dir=folder, max_steps=2)
    with pytest.raises(UserError, match="no run to resume"):
        Config(resume=True, output_dir="absent")

    with monkeypatch.context() as patch:
        for module, name in [(builtins, "open"), (io, "open"), (os, "stat")]:
            patch.setattr(module, name, None)
        Config(**base)
        longer = replace(resumed, max_steps=3)
    assert (resumed.beta, resumed.max_steps) == (0.5, 2)
    assert (longer.beta, longer.max_steps) == (0.5, 3)


@pytest.mark.parametrize("kind", ["model", "recipe", "list", "empty"])
def test_resume_says_that_another_kind_of_folder_is_no_run_folder(model, capsys, kind):
    Path("folder").mkdir()
    if kind == "model":
        shutil.copytree(model, "folder", dirs_exist_ok=True)
    elif kind != "empty":
        Path("folder/config.json").write_text('{"beta": 0.1}' if kind == "recipe" else "[1]", "utf-8")
    before = sorted(Path("folder").iterdir())

    assert command("--resume", "--output_dir", "folder") == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "no run folder" in message
    assert sorted(Path("folder").iterdir()) == before


def test_a_run_under_verl_names_the_newer_preset(base, capsys):
    assert command(*flags(base | {"like": "verl", "max_steps": 1})) == 0
    assert capsys.readouterr().out.count("--like verl_0_9") == 1


@pytest.mark.parametrize("like", ["open_instruct", "prime_rl"])
def test_a_run_from_before_drop_tied_groups_resumes_as_it_began(base, like):
    """A run that stored no such option kept tied groups under these presets."""
    assert Config(like=like).drop_tied_groups
    options = base | {"like": like, "drop_tied_groups": False, "lr_scheduler_type": "constant"}
    stored = run(options, max_steps=1, output_dir="old").path / "config.json"
    content = json.loads(stored.read_text("utf-8"))
    del content["drop_tied_groups"]
    stored.write_text(json.dumps(content), "utf-8")

    for words in (["--config", str(stored)], ["--resume", "--output_dir", "old"]):
        assert not read_flags(Config, words).drop_tied_groups
        assert not read_flags(Config, [*words, "--like", like]).drop_tied_groups
    assert command("--resume", "--output_dir", "old", "--like", like, "--max_steps", 3) == 0
    Folder("old").assert_identical(run(options))


@dataclass(frozen=True)
class Mine(Config):
    top_entropy_quantile: float = 1.0  # TRL's, which we refuse
    warmup_ratio: float = 0.0  # which we translate
    log_completions: bool = False  # which we pass over


def test_your_options_win_over_what_we_make_of_trls(capsys):
    options = {"top_entropy_quantile": 0.2, "warmup_ratio": 0.1, "log_completions": True}
    expected = Mine(task="sort", **options)
    assert read(options, config=Mine) == expected
    assert read_flags(Mine, flags(options)) == expected
    assert expected.warmup_steps == 0
    assert capsys.readouterr().out == ""


Derived = make_dataclass(
    "Derived",
    [("epsilon", float, 0.3), ("max_turns", int, 2), ("bonus", float, 0.0)],
    bases=(Config,),
    frozen=True,
)


def test_a_new_default_keeps_the_options_help_and_rules():
    assert declared(Derived)["max_turns"] == declared(Config)["max_turns"]._replace(default=2)
    with pytest.raises(UserError, match="at least 0"):
        Derived(epsilon=-1)


def test_new_defaults_and_fields_pass_through_a_recipe_flags_and_a_resume(base, capsys):
    options = base | {"loss_type": "sapo", "max_steps": 1, "output_dir": "out"}
    cfg = read(options, "--bonus 0.5", Derived)
    assert (cfg.epsilon, cfg.bonus) == (0.3, 0.5)
    list(train(cfg))
    assert "does nothing" not in capsys.readouterr().out  # nobody chose that epsilon

    resumed = read_flags(Derived, "--resume --output_dir out --max_steps 2".split())
    assert resumed == Derived(resume=True, output_dir="out", max_steps=2)
    assert (resumed.epsilon, resumed.bonus) == (0.3, 0.5)
    assert list(train(resumed))[-1]["step"] == 2
