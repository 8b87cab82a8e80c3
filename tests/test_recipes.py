"""A recipe that was written for TRL."""

import json
import os
import pkgutil
import subprocess
from pathlib import Path

import pytest

from plaingrpo.command import read_flags
from plaingrpo.grpo import Config

from helpers import Folder, command, flags, require_posix, run

RECIPE = """\
# as people write them
model_name_or_path: me/model
dataset_name: me/data
dataset_config: main
bf16: true
learning_rate: 1e-6
warmup_ratio: 0.1
gradient_checkpointing: true
use_peft: true
lora_dropout: 0
use_cpu: true
use_vllm: false
optim: adamw_torch
run_name: first
log_completions: true
eval_strategy: no
save_strategy: epoch
report_to: none
chat_template_date: 2026-01-31
"""


def read(text, *words, name="recipe.yaml", encoding="utf-8"):
    Path(name).write_text(text, encoding)
    return read_flags(Config, ["--config", name, *words])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_is_translated_with_one_note(capsys, encoding):
    assert read(RECIPE, encoding=encoding) == Config(
        model="me/model",
        train_file="hf://datasets/me/data#main/train",
        dtype="bfloat16",
        learning_rate=1e-6,
        warmup_steps=0.1,
        activation_checkpointing=True,
        lora_r=16,
        lora_alpha=32,
        lora_target_modules=["q_proj", "v_proj"],
        device="cpu",
        run_name="first",
        save_each_epoch=True,
        chat_template_date="2026-01-31",
    )
    said = capsys.readouterr().out
    assert said.count("Note:") == 1
    assert "--dtype bfloat16" in said
    assert "log_completions" in said


def test_flags_win_in_either_spelling():
    cfg = read(RECIPE, "--dtype", "float32", "--model_name_or_path", "other", "--lora_r", "4")
    assert (cfg.dtype, cfg.model, cfg.lora_r, cfg.lora_alpha) == ("float32", "other", 4, 32)
    more = "reward_funcs: [accuracy, format]"
    cfg = read(RECIPE + more, "--lora_r", "0", "--save_steps", "1", "--reward", "exact")
    assert (cfg.lora_r, cfg.save_each_epoch, cfg.reward) == (0, False, ["exact"])


@pytest.mark.parametrize("name", ["recipe.json", "recipe.yml"])
def test_all_that_would_change_a_number_is_refused_at_once(capsys, name):
    bad = {"use_vllm": True, "optim": "sgd", "lora_dropout": 0.1, "repetition_penalty": 1.1, "betta": 1}
    with pytest.raises(SystemExit, match="2"):
        read(json.dumps(bad | {"use_peft": True, "epsilon": -1}), "--fp16", name=name)
    said = capsys.readouterr().err
    assert "7 options" in said
    assert all(f"--{x} " in said for x in [*bad, "epsilon", "fp16"])
    assert "--beta?" in said
    assert "AdamW" in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("beta: 1\nbeta: 2", "twice"),
        ("- beta", "one mapping"),
        ("beta: [", "cannot read"),
        ("bf16: true\ndtype: float64", "give only one"),
    ],
)
def test_a_broken_recipe_names_its_fault(capsys, text, cause):
    with pytest.raises(SystemExit, match="2"):
        read(text)
    assert cause in capsys.readouterr().err


def test_strategies_by_epoch_and_resume_from_checkpoint(base, eval_file, capsys):
    base |= {f"{kind}_strategy": "epoch" for kind in ("logging", "eval", "save")} | {"eval_file": eval_file}
    base |= {"lr_scheduler_type": "constant"}
    assert command(*flags(base | {"max_steps": 7, "output_dir": "whole"})) == 0
    steps = [[record["step"] for record in Folder("whole").records(mode)] for mode in ("train", "eval")]
    assert steps == [[3, 6, 7], [0, 3, 6, 7]]
    assert sorted(path.name[-1] for path in Path("whole").glob("checkpoint-*")) == ["3", "6", "7"]

    assert command(*flags(base | {"max_steps": 6, "output_dir": "out"})) == 0
    assert command("--resume_from_checkpoint", "out/checkpoint-3") == 2
    assert "the newest checkpoint" in capsys.readouterr().err
    assert command("--resume_from_checkpoint", "out/checkpoint-6", "--max_steps", "7") == 0
    Folder("out").assert_identical(Folder("whole"))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("dataset_prompt_column: task", {"prompt_column": "task"}),
        ("dataset_prompt_column: prompt", {"prompt_template": "{prompt}"}),  # which makes a user's turn
        ("chat_template: '{{ messages }}'", {"chat_template": "{{ messages }}"}),
        ("bf16: true\ntorch_dtype: float32", {"dtype": "bfloat16"}),
        ("torch_dtype: float32\nbf16: true", {"dtype": "bfloat16"}),
        ("bf16: true\ndtype: float32", {"dtype": "bfloat16"}),
        ("bf16: false\ntorch_dtype: bfloat16", {"dtype": "bfloat16"}),
        ("full_determinism: true", {"full_determinism": True}),
        ("fsdp: true", {"fsdp": True}),
        ("fsdp: full_shard auto_wrap", {"fsdp": True}),
        ("fsdp: [shard_grad_op]", {"fsdp": True}),
        ("fsdp: no_shard", {}),
        ("fsdp: ''\nfsdp_config: {cpu_offload: true}", {}),
        (
            "fsdp: true\nfsdp_config: {fsdp_version: 2, activation_checkpointing: true}",
            {"fsdp": True, "activation_checkpointing": True},
        ),
        ("max_steps: 0100", {"max_steps": 100}),
        ("max_steps: 089", {"max_steps": 89}),
        ("max_steps: 1_000", {"max_steps": 1000}),
        ("max_steps: 1e3", {"max_steps": 1000}),
        ("max_steps: '12'\nbeta: '1e-2'", {"max_steps": 12, "beta": 0.01}),
        ("bf16: 'true'\nuse_vllm: 'False'\nwarmup_ratio: '0.1'", {"dtype": "bfloat16", "warmup_steps": 0.1}),
        ("beta: null", {}),
        ("env: my.py:reply", {"env": "my.py:reply"}),
        ("env: {}", {}),
        ("run_name: 12:30", {"run_name": "12:30"}),
        ("beta: &small 0.1\nepsilon: *small", {"beta": 0.1, "epsilon": 0.1}),
    ],
)
def test_a_line_means_what_its_writer_meant(text, options):
    assert read(text) == Config(task="sort", **options)


def test_a_name_after_one_of_trls_flags_stays_text():
    cfg = read_flags(Config, "--dataset_name a/b --dataset_config 1.10 --dataset_prompt_column 0".split())
    assert (cfg.train_file, cfg.prompt_column) == ("hf://datasets/a/b#1.10/train", "0")


def test_an_inline_template_renders_the_prompts(base):
    Path("recipe.yaml").write_text("chat_template: 'Q: {{ messages[-1].content }}'", "utf-8")
    Path("chats.jsonl").write_text(8 * '{"prompt": [{"role": "user", "content": "Why?"}]}\n', "utf-8")
    options = base | {"train_file": "chats.jsonl", "max_steps": 1, "output_dir": "out"}
    assert command("--config", "recipe.yaml", *flags(options)) == 0
    assert "Q: Why?" in Path("out/rollouts.jsonl").read_text("utf-8")


def test_variables_are_refused_with_lines_that_set_them_in_a_shell(capsys):
    require_posix()
    variables = {"RECIPE_SIGN": -1, "RECIPE_WORDS": "it's $(touch made); `touch made` é \\ !x"}
    with pytest.raises(SystemExit, match="2"):
        read(json.dumps({"env": variables}), "--env", "my.py:reply")
    assert not variables.keys() & os.environ.keys()

    _, *lines = capsys.readouterr().err.splitlines()
    script = "\n".join([*lines, *(f"printenv {name}" for name in variables)])
    shown = subprocess.check_output(["sh", "-c", script], encoding="utf-8")
    assert shown.splitlines() == [str(value) for value in variables.values()]
    assert not Path("made").exists()


CORRECTION = "vllm_importance_sampling_correction"
TRLS = "log_completions: true\n"  # a name that only TRL has


@pytest.mark.parametrize(
    ("text", "idle"),
    [
        ("top_p: 0.9", f"{CORRECTION}: true"),
        ("use_vllm: false", f"{CORRECTION}: true\nvllm_importance_sampling_cap: 2"),
        ("like: dapo\nuse_vllm: false", f"{CORRECTION}: true"),
        (TRLS, "lora_r: 8\nlora_alpha: 4\nlora_target_modules: [q_proj]"),
        (TRLS, "lora_dropout: 0.05\nuse_dora: true\nlora_modules_to_save: [lm_head]"),
        ("use_peft: false", "lora_r: 8\nuse_rslora: true"),
        (TRLS, "eval_steps: 7\neval_delay: 3\nbatch_eval_metrics: true"),
        ("dataset_name: a/b", "dataset_test_split: test"),
        (TRLS, "data_seed: 1\nlabel_smoothing_factor: 0.1\ntrain_sampling_strategy: sequential"),
    ],
)
def test_what_is_idle_in_trl_is_idle_here_and_is_named(capsys, text, idle):
    assert read(f"{text}\n{idle}") == read(text)
    said = capsys.readouterr().out
    assert all(line.partition(":")[0] in said for line in idle.splitlines())


@pytest.mark.parametrize(
    ("text", "words", "name", "value"),
    [
        ("lora_r: 8", "", "lora_r", 8),
        ("model: a/b\nbf16: true\nlora_r: 8", "", "lora_r", 8),
        (f"task: sort\n{CORRECTION}: true", "", CORRECTION, True),
        (f"like: open_instruct\nuse_vllm: false\n{CORRECTION}: false", "", CORRECTION, False),
        (f"use_vllm: false\n{CORRECTION}: true", f"--{CORRECTION}", CORRECTION, True),
        (TRLS + "lora_r: 8", "--use_peft", "lora_r", 8),
        (TRLS + "lora_r: 8", "--lora_r 8", "lora_r", 8),
        (TRLS + "eval_strategy: steps\neval_steps: 7", "", "eval_steps", 7),
        (TRLS, f"--use_vllm false --{CORRECTION}", CORRECTION, False),
    ],
)
def test_a_switch_a_flag_or_a_recipe_of_our_own_makes_it_count(text, words, name, value):
    assert getattr(read(text, *words.split()), name) == value


def test_trls_length_penalty_keeps_the_lengths_that_its_script_fixes(base):
    cfg = read("reward_funcs: [get_soft_overlong_punishment]")
    [spec] = cfg.reward
    penalty = pkgutil.resolve_name(spec)
    assert penalty([[1] * n for n in (5, 1024, 1152, 1280, 2000)]) == [0, 0, -0.5, -1, -1]
    done = run(base, reward=cfg.reward, max_steps=1)
    assert done.series("rewards/soft_overlong_punishment_reward/mean") == [0]


def test_another_code_page_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        read("system_prompt: Сколько", encoding="cp1251")
    assert "UTF-8" in capsys.readouterr().err


def laughs(levels):
    """Each level names the one before it nine times."""
    lines = ["chat_template_kwargs:", "  a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    for n in range(1, levels):
        lines.append(f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]")
    return "\n".join(lines)


DEEP = "[" * 5000 + "]" * 5000
REFUSED = {
    "deep": ("chat_template_kwargs: {a: " + DEEP + "}", "32 levels"),
    "cycle": ("chat_template_kwargs: &a {b: *a}", "holds itself"),
    "merged cycle": ("chat_template_kwargs: &a {<<: *a}", "holds itself"),
    "aliases": (laughs(9), "alias"),
    "large": ("run_name: " + "x" * 300_000, "250,000"),
    "integer key": ("chat_template_kwargs: {1: a}", "JSON"),
    "integer option": ("1: a", "one mapping"),
    "list as key": ("[a]: b", "unhashable key"),
    "set": ("chat_template_kwargs: {a: !!set {b, c}}", "JSON"),
    "bytes": ("chat_template_kwargs: {a: !!binary aGk=}", "JSON"),
    "infinity": ("chat_template_kwargs: {a: .inf}", "JSON"),
    "python": ("beta: !!python/name:math.pi", "line 1"),
    "wrong tag": ("beta: !!bool maybe", "!! tag"),
    "digits": ("seed: " + "9" * 5000, "cannot read"),
    "rank": ("lora_r: 1000000000", "8,192"),
    "epochs": ("num_train_epochs: 1e308", "1,000,000,000"),
    "fraction": ("max_steps: 2.5", "a whole number"),
    "no limit": ("max_completion_length: null", "needs a number"),
    "no clipping": ("max_grad_norm: null", "needs a number"),
    "offloaded": ("fsdp: true\nfsdp_config: {fsdp_offload_params: true}", "no offloading"),
    "dropout": ("model: a/b\nlora_r: 4\nlora_dropout: 0.1", "dropout"),
    "odd variable": ("env: {'A;b': 1}", "environment variable"),
    "odd value": ('env: {A: "\\e[2J"}', "environment variable"),
    "offload": ("fsdp: full_shard offload", "leave out offload"),
    "tab": ("reward:\n\t- exact", "line 2, column 1"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_strange_recipe_gets_one_short_message(capsys, case):
    text, cause = REFUSED[case]
    with pytest.raises(SystemExit, match="2"):
        read(text)
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert len(message) < 400


@pytest.mark.parametrize("depth", [40, 5000])
def test_deep_json_is_refused_in_a_file_and_in_a_flag(capsys, depth):
    kwargs = '{"a": ' * depth + "1" + "}" * depth
    Path("deep.json").write_text('{"chat_template_kwargs": ' + kwargs + "}", "utf-8")
    assert command("--config", "deep.json") == 2
    assert command("--chat_template_kwargs", kwargs) == 2
    assert capsys.readouterr().err.count("32 levels") == 2


def test_the_limits_hold_in_python_too():
    cycle = {}
    cycle["a"] = cycle
    for kwargs in (cycle, {1: "a"}, {"a": {"b"}}):
        with pytest.raises(ValueError, match="chat_template_kwargs"):
            Config(chat_template_kwargs=kwargs)
