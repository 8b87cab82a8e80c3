import importlib
import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from plaingrpo import core, grpo
from plaingrpo.explain.layout import spans

import helpers
from helpers import flags, run, write_rows


def explained(options, capsys):
    capsys.readouterr()
    assert helpers.command(*[*flags(options), "--explain"]) == 0
    return capsys.readouterr().out


def test_its_numbers_are_those_of_the_first_training_step(base, capsys):
    base |= {"per_device_train_batch_size": 4, "beta": 0.1}
    done, out = run(base, max_steps=1), explained(base, capsys)
    words = " ".join(out.split())
    assert " ".join(f"{A:+.4f}" for A in done.rollouts[0]["advantages"]) in words
    assert f"{done.series('loss')[0]:.6g}" in stage(out, 10)
    assert f"{done.series('grad_norm')[0]:.6g}" in stage(out, 11)
    stages = re.findall(r"^\d+\. .*\[(?:plaingrpo/)?(\w+)(?:\.py)?: ([\w.]+)\]$", out, re.MULTILINE)
    assert len(stages) == 13
    assert not Path("runs").exists()
    for module, name in stages:
        assert callable(
            reduce(
                getattr,
                name.split("."),
                importlib.import_module(f"plaingrpo.{module.replace('grpo', 'core')}"),
            )
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("base", {"loss_type": "cispo", "importance_sampling_level": "sequence", "lora_r": 2, "beta": 0.1}),
        ("base", {"loss_type": "bnpo", "per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}),
        ("base", {"max_completion_length": 1, "mask_truncated_completions": True, "reward": ["exact"]}),
        ("base", {"train_file": "wide.jsonl", "max_completion_length": 30}),
        ("base", {"replay": "replay.jsonl", "num_generations": 2}),
        ("pictures", {}),
        ("episodes", {}),
    ],
)
def test_it_fits_80_columns_with_any_model_data_and_loss(kind, options, request, capsys):
    write_rows("wide.jsonl", [{"question": "漢字\x1b[0m" * 50 + "x" * 200}])
    write_rows(
        "replay.jsonl", [{"prompt_ids": [20], "completion_ids": [[2], [30] * 40], "rewards": [1e9, None]}]
    )
    out = explained(request.getfixturevalue(kind) | options, capsys)
    assert stage(out, 13)
    assert "\x1b" not in out
    assert max(map(len, out.partition("1. Prompt")[2].splitlines())) <= 80


def stage(out, number):
    return re.search(rf"^{number}\. .*?(?=\n\n|\Z)", out, re.MULTILINE | re.DOTALL)[0]


def last_columns(out, number, count):
    """The numbers at the end of a table's lines, after its header."""
    lines = stage(out, number).split("     i ")[1].splitlines()[1:]
    words = {"yes": 1.0, "no": 0.0}
    return [[float(words.get(x, x)) for x in line.split()[-count:]] for line in lines]


def test_it_prints_the_equations_of_grpo_py_and_numbers_that_follow_from_them(base, capsys):
    out = explained(base | {"beta": 0.1}, capsys)
    equations = re.findall(r"^ +\((\d)\) \w+ +(.*)", core.__doc__, re.MULTILINE)
    assert len(equations) == 5
    assert "variants.py" not in out
    assert all(" ".join([f"({n})", *formula.split()]) in " ".join(out.split()) for n, formula in equations)

    R = np.array(stage(out, 3).splitlines()[-1].split(), float)
    A = np.array(stage(out, 4).splitlines()[-1].split(), float)
    assert pytest.approx((R - R.mean()) / (R.std(ddof=1) + 1e-4), abs=1e-3) == A
    tokens = sum(trained for [trained] in last_columns(out, 2, 1))
    tables = [last_columns(out, 8, 5), last_columns(out, 9, 2), last_columns(out, 13, 4)]
    for [a, *fresh], weighed, [ratio, _, policy, kl] in zip(*tables, strict=True):
        assert fresh == pytest.approx([1, 0, -a, 0], abs=1e-9)
        assert weighed == pytest.approx([1 / tokens, -a / tokens], rel=2e-3)
        assert policy == pytest.approx(-min(ratio * a, np.clip(ratio, 0.8, 1.2) * a), rel=2e-3)
        assert kl == pytest.approx(
            ratio * (1 / ratio + np.log(ratio) - 1), rel=5e-3, abs=1e-3
        )  # π_ref is π_old


def test_it_quotes_no_equation_that_an_option_replaces_and_blames_no_flag_on_the_user(capsys):
    out = " ".join(explained({"task": "sort", "sft_steps": 0, "like": "dr_grpo"}, capsys).split())
    assert set(re.findall(r"stands in for [a-z ]*\((\d)\)", out)) == {"1", "5"}
    assert "std R" not in out
    assert "you set" not in out


def test_a_context_is_shown_with_its_gaps():
    assert [spans(indices) for indices in ([], [4], [0, 1, 2, 5, 7, 8])] == ["none", "4", "0-2,5,7-8"]


def test_it_shows_each_tokens_own_advantage_and_weight(base, capsys):
    """The edit is in the loop itself."""
    line = "                batch = policy.weigh(rollouts)\n"
    added = [
        "place = torch.arange(1.0, batch.loss_mask.shape[1] + 1).double()",
        "batch.advantages = place.where(batch.loss_mask, torch.nan)",
        "batch.weights = (10 * place).where(batch.loss_mask, torch.nan)",
    ]
    mine = helpers.write_copy({line: line + "".join(f"                {x}\n" for x in added)})
    grpo.main(mine(**base, explain=True))
    out = capsys.readouterr().out
    advantages = [a for a, *_ in last_columns(out, 8, 4)]
    assert advantages[0] == 1
    assert max(advantages) > 1
    assert "nan" not in out
    assert last_columns(out, 9, 2) == [[10 * a, -10 * a * a] for a in advantages]
    means = [f"{(trained + 1) / 2:+.4f}" for [trained] in last_columns(out, 2, 1)]
    assert stage(out, 4).splitlines()[-1].split() == means
