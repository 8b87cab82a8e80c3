"""--sft_file: which tokens are trained, and how the warm-up fits into a run."""

import json
from pathlib import Path

import pytest
import torch

from plaingrpo import UserError, core
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import load, open_model

import helpers
from helpers import Folder, close, run, write_rows


def turn(role, content):
    return {"role": role, "content": content}


ASK, REPLY = turn("user", "Q"), turn("assistant", "A")
ONE = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>\n]"
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}


def marked(model, row, **options):
    """The text of each example, with the trained parts in brackets."""
    cfg = Config(model=str(model), sft_file=write_rows("sft.jsonl", [row]), max_steps=0, **options)
    chat, texts = open_model(cfg).chat, []
    for example in next(iter(open_tasks(cfg, chat)[0].demonstrations())):
        words = [chat.decode([token], special=True) for token in example["input_ids"]]
        text = "".join(f"[{x}]" if on else x for x, on in zip(words, example["completion_mask"], strict=True))
        texts.append(text.replace("][", ""))
    return texts


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "2+2=", "completion": 4}, "2+2=[4<|im_end|>]"),
        ({"prompt": "2+2=", "completion": "4<|im_end|>"}, "2+2=[4<|im_end|>]"),
        ({"question": "Q", "answer": "A"}, ONE),
        ({"problem": "Q", "solution": "A", "answer": "only the result"}, ONE),
        ({"instruction": "Q", "input": "", "output": "A"}, ONE),
        ({"prompt": [ASK], "completion": [REPLY]}, ONE),
        ({"prompt": json.dumps([ASK]), "completion": json.dumps([REPLY])}, ONE),
        ({"messages": [ASK, REPLY], "answer": "only the result"}, ONE),
        ({"problem": "P", "solution": "S", "messages": [ASK, REPLY]}, ONE),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE),
        ({"messages": [ASK, REPLY, ASK, REPLY, ASK]}, ONE * 2),
        ({"prompt": [ASK, REPLY, ASK], "completion": "A"}, ONE.replace("[", "").replace("]", "") + ONE),
        ({"prompt": [ASK, turn("assistant", "So ")], "completion": "A"}, ONE.replace("[", "So [")),
        (
            {"messages": [ASK, CALL]},
            ONE.replace("A", '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'),
        ),
    ],
)
def test_only_the_assistants_tokens_are_trained(model, row, expected):
    assert marked(model, row) == [expected]


def test_a_template_that_rewrites_history_gives_an_example_for_each_turn():
    template = helpers.TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content[-1] }}")
    model, thought = helpers.write_model("m", template=template, bos=True), turn("assistant", "hm A")
    last = ONE.replace("A", "hm A")
    first = "<s>" + ONE.replace("[", "").replace("]", "")
    assert marked(model, {"messages": [ASK, thought, ASK, thought]}) == ["<s>" + last, first + last]


def test_column_flags_count_only_where_they_fit_if_there_is_other_data(model):
    assert marked(model, {"question": "Q", "solution": "S", "answer": "A"}, answer_column="answer") == [ONE]
    with pytest.raises(UserError, match="no column 'answr'"):
        marked(model, {"question": "Q", "answer": "A"}, answer_column="answr")
    options = {"prompt_template": "{text}", "answer_column": "gold"}
    options["train_file"] = write_rows("train.jsonl", [{"text": "T", "gold": "1"}])
    assert marked(model, {"text": "Q", "gold": "A"}, **options) == [ONE]
    assert marked(model, {"messages": [ASK, REPLY]}, **options) == [ONE]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK]}, "no reply"),
        ({"prompt": "Q", "completion": " "}, "no reply"),
        ({"prompt": "Q", "completion": "A" * 3000}, "3002 tokens"),
        ({"prompt": "Q", "completion": "\ud800"}, "surrogate"),
        ({"prompt": "Q", "completion": {"a": 1}}, "a list or an object"),
    ],
)
def test_a_row_that_cannot_be_used_is_named(model, row, cause):
    with pytest.raises(UserError, match=f"sft.jsonl, row 1.*{cause}"):
        marked(model, row)


@pytest.fixture
def shown(base):
    rows = [{"prompt": f"shown {n}", "completion": "yes" * (n + 1)} for n in range(5)]
    options = {"sft_file": write_rows("sft.jsonl", rows), "sft_batch_size": 3, "sft_learning_rate": 1e-2}
    return base | options | {"lr_scheduler_type": "constant", "beta": 0.1}


def test_the_first_loss_is_the_mean_over_reply_tokens_and_grpo_starts_from_the_result(shown):
    alone = run(
        {name: shown[name] for name in shown if "sft" in name or name in ("model", "dtype")}, max_steps=0
    )
    losses = [line["loss"] for line in helpers.lines(alone.path / "warm-up.jsonl")]
    assert len(losses) == 6
    assert losses[-1] < losses[0]

    model, chat = load(shown["model"], "float64")
    rows = [
        (chat.encode(x["prompt"]), [*chat.encode(x["completion"]), 2]) for x in helpers.lines("sft.jsonl")
    ]
    expected = -torch.cat([helpers.plain_logps(model, *row) for row in rows]).mean().item()
    first = run(shown, sft_batch_size=5, per_device_train_batch_size=4, max_steps=0)
    assert helpers.lines(first.path / "warm-up.jsonl")[0]["loss"] == pytest.approx(expected, abs=1e-10)

    later = {name: x for name, x in shown.items() if "sft" not in name} | {"model": str(alone.path / "final")}
    run(shown).assert_identical(together := run(later))
    assert together.series("kl")[0] == 0 < together.series("kl")[1]


@pytest.mark.parametrize("more", [{}, {"lora_r": 2}])
@pytest.mark.parametrize("stop", [0, 2])
def test_a_resume_does_not_repeat_it(shown, monkeypatch, more, stop):
    whole = run(shown | more)
    run(shown | more, max_steps=stop, output_dir="out")
    monkeypatch.setattr(core, "take_step", counted(updates := [], core.take_step))
    run({"output_dir": "out", "resume": True, "max_steps": 3}).assert_identical(whole)
    assert len(updates) == 3 - stop
    write_rows("sft.jsonl", [{"prompt": "other", "completion": "no"}])
    with pytest.raises(UserError, match=r"demonstrations .*changed"):
        run({"output_dir": "out", "resume": True, "max_steps": 4})


def counted(calls, function):
    return lambda *arguments: (calls.append(1), function(*arguments))


def test_with_lora_only_the_adapter_learns(shown):
    before = dict(load(shown["model"], "float64").model.named_parameters())
    after = run(shown, lora_r=2, lora_target_modules=["v_proj"], max_steps=0).weights
    moved = {name for name, x in after.items() if not torch.equal(x, before[name.removeprefix("model.")])}
    assert {name.split(".")[-2] for name in moved} == {"v_proj"}


def test_pictures_reach_the_model(pictures):
    def warmed_up(names):
        rows = [{"question": "Look", "images": images, "answer": "it"} for images in names]
        return run(pictures, sft_file=write_rows("sft.jsonl", rows), max_steps=0, sft_steps=1)

    runs = [warmed_up([[first], [], ["a.png", "b.png"]]) for first in ("a.png", "c.png")]
    assert len({helpers.lines(x.path / "warm-up.jsonl")[0]["loss"] for x in runs}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("samplers", [0, 1])
def test_ranks_share_a_step(shown, samplers):
    shown |= {"sft_batch_size": 5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    split = {"gradient_accumulation_steps": 2 + 2 * samplers, "sampler_ranks": samplers, "output_dir": "out"}
    helpers.run_on_ranks(2, shown | split)
    close(Folder("out").weights, run(shown).weights)


def test_held_out_prompts_are_not_demonstrated(base, capsys):
    run(base, sft_file=base["train_file"], eval_holdout=2, sft_batch_size=1, max_steps=0, output_dir="out")
    assert "Left out 2 rows" in (said := capsys.readouterr().out)
    assert "--learning_rate does nothing" in said
    assert len(helpers.lines(Path("out/warm-up.jsonl"))) == 3 * 4
