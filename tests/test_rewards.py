import asyncio
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from plaingrpo import UserError, rewards
from plaingrpo.collate import Completion, Rollout
from plaingrpo.config import Config
from plaingrpo.data import open_tasks
from plaingrpo.models import open_model

from helpers import run, write_model, write_rows


def test_text_answers():
    assert rewards.exact([" 007\n", "7", "a"], ["007", "007", None]) == [1, 0, None]
    assert rewards.answer(["paris.", "\\boxed{ \\pi/2 }", "Rome"], ["Paris", "\\pi/2", "Paris"]) == [1, 1, 0]
    assert rewards.numeric_and_finished(["7", "7", "8"], ["7"] * 3, ["stop", "length", "stop"]) == [1, 0, 0]


def scores(model, rows, replies, reason="stop", **options):
    """What a run's rewards give these replies to the first row."""
    if not isinstance(rows, str):
        rows = write_rows("rows.jsonl", [{"prompt": "Q"} | row for row in rows])
    cfg = Config(model=str(model), train_file=str(rows), max_completion_length=8, **options)
    task, _ = open_tasks(cfg, open_model(cfg).chat)
    rollouts = [Rollout(0, 0) for _ in replies]
    for rollout, reply in zip(rollouts, replies, strict=True):
        ids = task.chat.encode(reply)
        rollout.turns.append(Completion(task.prompt(rollout), ids, [0.0] * len(ids), reason))
    return [score for each in task.scores(rollouts) for score in each.values()]


def test_a_run_tells_the_default_reward_of_a_cut(model):
    assert scores(model, [{"answer": "12"}], ["12", "#### 12\n"], "length") == [0, 1]


def test_a_stop_string_is_no_part_of_an_answer(model):
    replies = [" Lima\nQ:", " Lima\nQ: ", "<answer>Lima</answer>", "Cusco\nQ: Lima"]
    options = {"stop_strings": ["\nQ:", "</answer>"]}
    assert scores(model, [{"answer": "Lima"}], replies, "stop_string", **options) == [1, 1, 1, 0]
    assert scores(model, [{"answer": "Lima"}], replies[:1], "stop_string", reward=["exact"], **options) == [1]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"answers": ["Elbe", "Labe"]}, None),
        ({"answers": "['Elbe', 'Labe']"}, None),
        ({"answers": [{"text": "Elbe", "answer_start": 3}, {"text": "Labe", "answer_start": 9}]}, None),
        ({"answers": {"text": ["Elbe", "Labe"], "answer_start": [3, 9]}}, None),
        ({"answers": {"text": ["Elbe", "Labe"]}}, "answers.text"),
        ({"Golden_Answers": ["Elbe", "Labe"]}, "golden_answers"),
        ({"answer": {"value": "Elbe", "aliases": ["Elbe", "Labe"]}}, "answer.aliases"),
    ],
)
def test_a_name_can_say_that_any_item_is_right(model, row, column):
    assert scores(model, [row], ["Elbe", "It is the Labe.", "ElbeLabe"], answer_column=column) == [1, 1, 0]


@pytest.mark.parametrize(
    ("golds", "options", "cause"),
    [
        (["a", ["a", "b"]], {}, "row 2: .* list of texts"),
        (["Oslo", "Bern"], {"reward": ["numeric"]}, "no use"),
        (
            ["I would say that it all depends on you.", "Here is a poem about the deep blue sea."],
            {},
            "sentence",
        ),
    ],
)
def test_golds_that_the_reward_cannot_judge_are_refused(model, golds, options, cause):
    with pytest.raises(UserError, match=cause):
        scores(model, [{"answer": gold} for gold in golds], [], **options)


def test_a_table_of_lists_is_as_unclear_as_the_lists(model):
    Path("rows.csv").write_text("prompt,answer\nQ,\"['a', 'b']\"\n", "utf-8")
    with pytest.raises(UserError, match="list of texts"):
        scores(model, "rows.csv", [])


def test_expressions_as_golds_get_no_note(model, capsys):
    assert scores(model, [{"answer": "x^2"}, {"answer": "\\sqrt{2}"}], ["x^{2}"]) == [1]
    assert "Note:" not in capsys.readouterr().out


def test_think_format():
    texts = ["<think>a\nb</think>7", "a\nb</think>7", "<think>a", "<think>a</think><think>"]
    assert rewards.think_format(texts) == [1, 0, 0, 0]
    assert rewards.think_format(texts[:2], ["assistant\n<think>\n"] * 2) == [0, 1]


def test_overlong():
    assert rewards.overlong([[0] * n for n in (1, 80, 90, 100)], 100) == [0, 0, -0.5, -1]


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("<answer>(8 - 2) / 3 * 5 = 10</answer>", 1),
        ("So 5 × (8 - 2) ÷ 3", 1),
        ("**(8 - 2) / 3 * 5** = 10", 1),
        ("(8 - 2) / 3 * 5 (each number once)", 1),
        ("It works (with (8 - 2) / 3 * 5). The answer is 10.", 1),
        ("$\\boxed{(8 - 2) \\div 3 \\times 5}$ - done", 1),
        ("<think>(8 - 2) / 3 * 5", 0),
        ("8 + 2 + 3 + 5 or (8 - 2) / 3 * 5", 0),
        ("-(8 - 2) / 3 * 5", 0),
        ("0.8 + 2 * 3 + 5", 0),
        ("8 + 2", 0),
        ("5 * 2 + 8 - 8 + 3 - 3", 0),
        ("8 ** 5 ** 3 ** 2", 0),
        ("8 / (5 - 3 - 2)", 0),
        ("(" * 5000 + "8 + 2", 0),
        ("open('ran', 'w').write('x') * 10", 0),
    ],
)
def test_countdown(completion, score):
    assert (
        rewards.countdown([completion] * 2, [[8.0, 2.0, 3.0, 5.0], "[8, 2, 3, 5]"], [10.0, "10"])
        == [score] * 2
    )
    assert not Path("ran").exists()


@pytest.mark.parametrize("prompt", ["Q", [{"role": "user", "content": "Q"}]])
def test_a_reward_is_called_as_trl_calls_it(base, prompt):
    calls = []

    def reward(**arguments):
        calls.append(arguments | {"step": arguments["trainer_state"].global_step})
        arguments["log_metric"]("mine", 0.25)
        arguments["log_extra"]("note", list("abcdefgh"))
        return np.arange(8)

    rows = write_rows("rows.jsonl", [{"prompt": prompt, "Tags": [n], "solution": "007"} for n in range(2)])
    done = run(base, train_file=rows, reward=reward, max_steps=2, shuffle_dataset=False)
    texts = [text for line in done.rollouts[:2] for text in line["completions"]]
    assert [call["step"] for call in calls] == [0, 1]
    assert calls[0]["prompts"] == [prompt] * 8
    assert calls[0]["completions"] == [
        t if prompt == "Q" else [{"role": "assistant", "content": t}] for t in texts
    ]
    assert calls[0]["Tags"] == [[0]] * 4 + [[1]] * 4
    assert calls[0]["solution"] == ["007"] * 8
    assert done.series("mine") == [0.25] * 2
    assert done.rollouts[1]["extra"][0] == {"note": "e"}


def test_async_rewards_are_awaited_together(base):
    ready = asyncio.Event()

    async def waits(completions, **_):
        await asyncio.wait_for(ready.wait(), 30)
        return torch.ones(len(completions))

    async def signals(completions, value, **_):
        ready.set()
        return [value] * len(completions)

    async def in_a_notebook():
        return run(base, reward=[waits, partial(signals, value=2)])

    done = asyncio.run(in_a_notebook())
    assert done.series("reward") == [3] * 3
    assert done.series("rewards/signals/mean") == [2] * 3


def test_a_reward_that_changes_its_arguments_changes_nothing_else(base):
    def meddles(prompts, tags, completion_ids, **_):
        for prompt, tag, ids in zip(prompts, tags, completion_ids, strict=True):
            assert (len(prompt), tag) == (1, [1])
            assert ids
            prompt.append({"role": "assistant", "content": "mine"}), tag.clear(), ids.clear()
        return [0] * len(prompts)

    rows = write_rows("rows.jsonl", [{"prompt": [{"role": "user", "content": "Q"}], "tags": [1]}] * 2)
    assert run(base, train_file=rows, reward=[meddles, meddles]).series("reward") == [0] * 3


def test_the_format_reward_sees_the_tag_that_the_template_opened(base, monkeypatch):
    model, seen = write_model("m", template="{{ messages[0].content }}<think>"), []
    rows = write_rows("rows.jsonl", [{"question": "Q"}] * 2)
    run(base, model=model, train_file=rows, reward=lambda prompt_texts: seen.extend(prompt_texts) or [0] * 8)
    assert set(seen) == {"Q<think>"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", r"raised ZeroDivisionError.*mine\.py, line 2"),
        ("[1]", "returned 1 values"),
        ("None", "returned None for 8"),
        ("['1'] * 8", "returned '1'"),
        ("[float('inf')] * 8", "returned inf"),
    ],
)
def test_a_failing_reward_is_named_with_its_step_and_costs_no_checkpoint(base, body, cause):
    code = "def score(completion_ids, trainer_state):\n  return {} if trainer_state.global_step == 2 else {}"
    good = "[sum(ids) for ids in completion_ids]"
    base |= {"reward": ["mine.py:score"], "save_steps": 1}
    Path("mine.py").write_text(code.format(body, good), "utf-8")
    with pytest.raises(UserError, match=f"'score', at step 2, {cause}"):
        run(base, output_dir="out")
    Path("mine.py").write_text(code.format(good, good), "utf-8")
    run({"output_dir": "out", "resume": True}).assert_identical(run(base))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": ["nope"]}, "one of answer"),
        ({"reward": ["absent.py:f"]}, "there is no file"),
        ({"reward": ["countdown"]}, "needs 'nums'"),
        ({"reward_weights": [1, 2]}, "2 values"),
        ({"reward": None, "train_file": "bare.jsonl"}, "needs 'answer'"),
    ],
)
def test_an_unusable_reward_is_refused_before_training(base, options, cause):
    write_rows("bare.jsonl", [{"prompt": "Q"}] * 2)
    with pytest.raises(UserError, match=cause):
        run(base | options, output_dir="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "reward",
    [lambda queries, prompts, labels, **_: 0, lambda args, sample: 0, lambda solution_str, gold: 0],
    ids=["OpenRLHF", "slime", "nearly verl"],
)
def test_another_trainers_reward_is_told_our_signatures(base, reward):
    with pytest.raises(UserError, match=r"\(completions, .*\(data_source, "):
        run(base, reward=reward)
