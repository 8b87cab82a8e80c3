import json
import re
import sys
from pathlib import Path

import pytest

from plaingrpo.command import read_flags
from plaingrpo.config.options import declared
from plaingrpo.grpo import Config

import helpers
from helpers import ROOT, Folder, flags, python, run


def parse(words):
    return vars(read_flags(Config, words))


def test_flag_spellings():
    options = parse(
        "--max-steps=3 --beta 1e-2 --resume false --eval_greedy --shuffle-dataset False --top_k none".split()
    )
    assert [options[name] for name in ("max_steps", "beta", "eval_greedy", "shuffle_dataset")] == [
        3,
        0.01,
        True,
        False,
    ]
    assert parse(["--reward_weights", "-1e-3", "-.5"])["reward_weights"] == [-0.001, -0.5]
    assert parse(["--reward_weights", "-1", "2", "--system_prompt", "--a b"])["reward_weights"] == [-1, 2]


def test_a_task_brings_its_recipe_and_flags_override_it():
    assert (parse([])["task"], parse([])["max_completion_length"]) == ("sort", 6)
    assert parse(["--learning_rate", "1e-6"])["learning_rate"] == 1e-6
    assert parse(["--num_train_epochs", "1"])["max_steps"] == -1
    own = parse(["--train_file", "x.csv"])
    assert (own["task"], own["max_completion_length"], own["learning_rate"]) == (None, 512, 1e-6)


def test_a_runs_config_repeats_it_and_flags_override_it(base):
    first = run(base)
    assert helpers.command(*["--config", str(first.path / "config.json"), "--output_dir", "again"]) == 0
    Folder("again").assert_identical(first)
    assert helpers.command(*["--config", "again/config.json", "--gradient_accumulation_steps", "2"]) == 0
    [fresh] = Path("runs").iterdir()
    assert json.loads((fresh / "config.json").read_text("utf-8"))["generation_batch_size"] == 16


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--learning_rat 1", "--learning_rate?"),
        ("--use_vllm", "our own sampler"),
        ("--fp16", "bfloat16"),
        ("--loss_type vespo", "one of grpo"),
        ("--max_steps many", "whole number"),
        ("--temperature 0", "above 0"),
        ("--beta nan", "finite"),
        ("--num_generations 1", "at least 2"),
        ("--sync_ref_model", "without --beta"),
        ("--lora_r 2 --lora_target_modules lm_head", "q_proj"),
        ("--train_file absent.csv", "no such file"),
        ("--model ./absent", "neither a folder"),
        ("--model .", "no config.json"),
        ("--device cuda", "cannot compute"),
        ("--config absent.json", "cannot read"),
        ("--max_steps 0", "needs --eval_file"),
        ("--eval_steps 2", "needs --eval_file"),
        ("--resume --output_dir absent", "no run to resume"),
        ("--output_dir train.jsonl", "cannot make"),
        ("--sampler_ranks 1", "torchrun"),
        ("--seed 1 stray", "'stray'"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(base, capsys, words, cause):
    assert helpers.command(*flags(base) + words.split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert cause in message
    assert not Path("runs").exists()


def test_an_unknown_option_is_refused_in_python_too():
    with pytest.raises(ValueError, match="top_entropy_quantile"):
        Config(top_entropy_quantile=0.1)


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--nonsense", 2)])
def test_help_and_flag_errors_do_not_wait_for_torch(flag, status):
    done = python("-X", "importtime", ROOT / "grpo.py", flag)
    assert done.returncode == status
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_help_starts_with_examples_and_covers_every_option(capsys):
    with pytest.raises(SystemExit):
        parse(["--help", "all"])
    out = capsys.readouterr().out
    assert out.index("examples:") < out.index("\nObjective:") < out.index("(default: dapo)")
    assert all(option.help for option in declared(Config).values())
    assert "--chat_template_kwargs JSON" in out
    assert all(f"--{name}" in out for name in declared(Config))


@pytest.mark.parametrize(
    ("words", "other"),
    [
        ("--eval_greedy", "eval_file"),
        ("--num_generations_eval 2", "eval_file"),
        ("--pass_threshold 0.5", "eval_file"),
        ("--max_turns 2", "env"),
        ("--ref_model_sync_steps 2", "sync_ref_model"),
        ("--use_bias_correction_kl false", "beta"),
    ],
)
def test_an_option_that_does_nothing_gets_a_note(base, capsys, words, other):
    assert helpers.command(*flags(base), *words.split()) == 0
    [note] = [line for line in capsys.readouterr().out.splitlines() if "does nothing" in line]
    assert re.findall(r"--\w+", note) == [words.split()[0], f"--{other}"]


COMMANDS = ["audit", "diff", "export", "generate", "report"]


def test_help_starts_with_a_dozen_options_and_names_the_commands(capsys):
    assert helpers.command("--help") == 0
    first, rest = capsys.readouterr().out.split("examples:")
    assert "--help all" in rest
    assert "--beta" not in rest
    shown = re.findall(r"^  --(\w+)", first, re.MULTILINE)
    assert len(shown) == 12
    assert {"model", "train_file", "reward", "config"} <= set(shown)
    assert all(f"plaingrpo {name} " in first for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help_and_statuses(capsys, name):
    before = list(sys.argv)
    assert helpers.command(name, "--help") == 0
    assert capsys.readouterr().out.startswith(f"usage: plaingrpo {name}")
    assert helpers.command(name, "--nonsense") == 2
    assert sys.argv == before


def test_a_command_runs_as_a_module_too():
    done = python("-m", "plaingrpo", "report", "absent")
    assert done.returncode == 2
    assert re.match("error: .*absent", done.stderr)


def test_a_misspelt_command_gets_its_name(capsys):
    assert helpers.command("reprot", "runs/a") == 2
    assert "report" in capsys.readouterr().err
