import pytest

from plaingrpo import core, grpo
from plaingrpo.tasks import built_in

from helpers import run


@pytest.mark.parametrize("task", ["sort", "addition", "shapes"])
def test_held_out_prompts_never_occur_in_training(task):
    train, held = (
        {(row.get("prompt"), row.get("question"), row.get("image")) for row in rows}
        for rows in built_in.task_of(grpo.Config(task=task)).rows()
    )
    assert len(held) >= 100
    assert not train & held


@pytest.mark.slow
def test_sort(capsys):
    before, after = run({"task": "sort", "eval_steps": 1000}).series("eval_reward")
    assert before <= 0.5
    assert after >= 0.95
    out = capsys.readouterr().out
    for words in ("    before  ", "250 supervised", "250 updates", "greedy", "--learning_rate 0.0005"):
        assert words in out


@pytest.mark.slow
def test_a_built_in_model_resumes_without_a_second_warm_up(monkeypatch):
    monkeypatch.setattr(built_in.Guess, "warm_up", lambda _: (10, 0.0))
    options = {
        "task": "guess",
        "lr_scheduler_type": "constant",
        "beta": 0.1,
        "logging_steps": 1,
        "eval_steps": 2,
    }
    whole = run(options, max_steps=4)
    run(options, max_steps=2, output_dir="out")
    monkeypatch.setattr(core, "warm_up", None)
    run({"output_dir": "out", "resume": True, "max_steps": 4}).assert_identical(whole)
