"""A question that is evaluated is not trained on, by any route."""

import json
from pathlib import Path

import pytest

from plaingrpo import UserError
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import open_model

from helpers import answers_of, run, write_rows


def sums(numbers, **more):
    return [{"question": f"What is {n} + 1?", "answer": str(n + 1)} | more for n in numbers]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def opened(model, **options):
    files = {name: write_rows(f"{name}.jsonl", x) for name, x in options.items() if isinstance(x, list)}
    cfg = Config(model=model, max_completion_length=4, **options | files)
    return open_tasks(cfg, open_model(cfg).chat)


@pytest.mark.parametrize(
    "evaluated",
    [
        sums([1, 2, 9]),
        sums([1, 2], system="Be brief."),
        [{"problem": f" what is  {n} + 1?\n", "solution": f"#### {n + 1}"} for n in (1, 2)],
        [chat(f"What is {n} + 1?", str(n + 1)) for n in (1, 2)],
        [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in (1, 2)],
    ],
)
def test_training_rows_that_ask_an_evaluated_question_are_left_out(model, evaluated, capsys):
    task, [held] = opened(model, train_file=sums([0, 1, 2, 11]), eval_file=evaluated)
    assert answers_of(task.data) == ["1", "12"]
    assert len(held) == len(evaluated)
    assert held.data.is_held_out
    assert "Left out 2 rows" in capsys.readouterr().out


def test_a_glob_that_finds_the_evaluation_file_does_not_train_on_it(model):
    write_rows("a.jsonl", sums([0, 1]))
    task, [held] = opened(model, train_file="*.jsonl", eval_file=write_rows("b.jsonl", sums([2])))
    assert answers_of(task.data) == ["1", "2"]
    assert held.data.is_held_out


def test_a_holdout_leaves_no_twin_with_another_system_message(model):
    rows = sums(range(6)) + sums(range(6), system="Be brief.")
    task, [held] = opened(model, train_file=rows, eval_holdout=2)
    assert not set(answers_of(task.data)) & set(answers_of(held.data))


@pytest.mark.parametrize(
    "rows",
    [
        [chat("How many?", str(n), system=f"Ada keeps {n} goats.") for n in range(6)],
        [chat("What is 0 + 0?", "0", f"Is {n} small?", "yes") for n in range(6)],
        [chat(f"Is {n} small?", "no", "Are you sure?", "yes") for n in range(6)],
    ],
)
def test_a_text_that_different_problems_share_is_no_question(model, rows):
    assert len(opened(model, train_file=rows, eval_holdout=2)[0]) == 4


def test_one_file_as_both_is_trained_on_and_is_not_held_out(model):
    task, [held] = opened(model, train_file=write_rows("a.jsonl", sums([0, 1])), eval_file="./a.jsonl")
    assert len(task) == 2
    assert not held.data.is_held_out


def test_a_copy_of_the_evaluation_file_is_refused(model):
    with pytest.raises(UserError, match="none is left"):
        opened(model, train_file=sums([0, 1]), eval_file=sums([0, 1]))


@pytest.mark.parametrize("template", [None, "Solve this: {question}"])
def test_demonstrations_of_evaluated_questions_are_left_out(model, template):
    shown = [
        chat("What is 1 + 1?", "2", system="Be brief."),
        chat("Hi", "Hello", "What is 2 + 1?", "3", "Thanks", "Bye"),
        chat("What is 12 + 1?", "13"),
    ]
    options = {"max_steps": 0, "prompt_template": template}
    task, _ = opened(model, sft_file=shown, eval_file=sums([1, 2]), **options)
    [example] = next(iter(task.demonstrations()))
    assert "13" in task.chat.decode(example["input_ids"])


def test_a_replay_trains_on_no_other_mode_and_no_evaluated_question(model, capsys):
    encode = open_model(Config(model=model)).chat.encode
    groups = []
    for n, mode in enumerate([" Train", None, "train", "train", "eval", "test", "validation"]):
        ids = encode(chat(f"What is {n} + 1?", system="Be brief." * (n == 3))["messages"])
        groups.append({"mode": mode, "prompt_ids": ids, "completion_ids": [[9], [8]], "rewards": [n, 0]})
        groups[-1]["completions"] = ["\boxed", "\frac"]  # a model may sample any control character
    task, _ = opened(model, replay=groups, eval_file=sums([2, 3]), num_generations=2)
    assert [rollout.reward for group in task.data.groups for rollout in group] == [0, 0, 1, 0]
    out = capsys.readouterr().out
    assert "mode is test" in out
    assert "2 groups whose question" in out


def test_a_run_that_left_rows_out_resumes(base):
    lines = Path(base["train_file"]).read_text("utf-8").splitlines()
    base |= {"eval_file": write_rows("eval.jsonl", [json.loads(lines[0])]), "lr_scheduler_type": "constant"}
    base |= {"eval_steps": 1}
    run(base, output_dir="out", max_steps=1)
    run({"output_dir": "out", "resume": True, "max_steps": 3}).assert_identical(run(base))
