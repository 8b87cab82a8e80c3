import gc
import weakref

import pytest

from plaingrpo import UserError
from plaingrpo.grpo import Config, evaluate
from plaingrpo.journal.metrics import pass_at_k
from plaingrpo.models import load

import helpers
from helpers import close, run, write_rows


def test_evaluation_leaves_training_bit_identical_and_lands_in_its_own_records(base, eval_file):
    base |= {"dtype": "float32", "beta": 0.1, "num_iterations": 2}
    plain, evaluated = run(base), run(base, eval_file=eval_file, eval_steps=1, eval_greedy=True)
    close(evaluated.weights, plain.weights, 0)
    assert evaluated.records("train") == plain.records()
    assert [record["step"] for record in evaluated.records("eval")] == [0, 1, 2, 3]
    assert all(
        name.startswith("eval_") for r in evaluated.records("eval") for name in r.keys() - {"step", "mode"}
    )
    assert not any(name.startswith("eval") for record in plain.records() for name in record)
    assert {line["mode"] for line in evaluated.rollouts if line["prompt"].startswith("held")} == {"eval"}


def test_every_row_counts_once_whatever_the_batch_size(base):
    base |= {
        "eval_file": write_rows("e.jsonl", [{"prompt": "q", "score": x} for x in (0, 0, 1)]),
        "max_steps": 0,
    }
    base |= {"train_file": None, "num_generations_eval": 1, "reward": lambda score, **_: score}
    runs = [run(base, per_device_eval_batch_size=size) for size in (1, 2, 8)]
    assert runs[1].series("eval_reward") == [1 / 3] and [line["row"] for line in runs[1].rollouts] == [
        0,
        1,
        2,
    ]
    for other in runs[1:]:
        other.assert_equal_up_to_rounding(runs[0])


def test_pass_at_k(base, eval_file):
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    cfg = Config(**base, eval_file=eval_file, num_generations_eval=4)
    record = evaluate(cfg, reward=lambda prompts, **_: [n % 4 == 0 for n in range(len(prompts))])
    assert [record[f"eval_pass@{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1] and record["step"] == 0


def test_compute_metrics_is_called_once_an_evaluation_with_everything(base, eval_file):
    calls = []
    done = run(
        base,
        eval_file=eval_file,
        num_generations_eval=2,
        compute_metrics=lambda p: calls.append(p) or {"x": 7},
    )
    assert done.series("eval_x") == [7, 7] and len(calls) == 2
    first, groups = calls[0], done.rollouts[:5]
    assert first["answer"] == first.answer == list("0011223344") and first.prompts[2] == "held 1"
    for name in ("completions", "completion_ids", "rewards"):
        assert first[name] == [x for line in groups for x in line[name]]


def test_compute_metrics_as_a_flag(base, eval_file):
    done = run(base, eval_file=eval_file, max_steps=0, compute_metrics=helpers.function("noting_metrics"))
    assert done.series("eval_rows") == [20]


def test_batch_eval_metrics_sees_each_batch_and_keeps_none(base, eval_file):
    calls, earlier = [], []

    def metrics(predictions, compute_result):
        gc.collect()
        assert not any(reference() for reference in earlier)
        earlier.append(weakref.ref(predictions))
        calls.append((len(predictions.prompts), compute_result))
        return {"batches": len(calls)} if compute_result else None

    done = run(base, eval_file=eval_file, max_steps=0, compute_metrics=metrics, batch_eval_metrics=True)
    assert calls == [(8, False), (8, False), (4, True)] and done.series("eval_batches") == [3]


@pytest.mark.parametrize(("result", "cause"), [([1], "Return a dict"), ({"reward": 1}, "would hide ours")])
def test_bad_metrics_are_refused(base, eval_file, result, cause):
    with pytest.raises(UserError, match=cause):
        run(base, eval_file=eval_file, compute_metrics=lambda _: result)


def test_held_out_rows_never_occur_in_training_even_if_they_repeat(base):
    rows = write_rows("repeats.jsonl", [{"prompt": f"p{n % 10}"} for n in range(30)])
    groups = run(base, train_file=rows, eval_holdout=0.2, max_steps=12).rollouts
    held, trained = (
        {line["prompt"] for line in groups if line["mode"] == mode} for mode in ("eval", "train")
    )
    assert (len(held), len(trained), held & trained) == (2, 8, set())


def test_overlapping_files_are_pointed_out(base, capsys):
    run(base, eval_file=base["train_file"], max_steps=0)
    assert "not a held-out one" in capsys.readouterr().out


def test_evaluate_leaves_the_model_that_it_is_given_as_it_was(base, eval_file):
    loaded = load(base["model"], "float64")
    before = {name: x.clone() for name, x in loaded.model.state_dict().items()}
    evaluate(Config(**base, eval_file=eval_file, lora_r=2), model=loaded)
    with pytest.raises(UserError, match="sft_file would train it"):
        evaluate(Config(**base, eval_file=eval_file, sft_file=base["train_file"]), model=loaded)
    close(loaded.model.state_dict(), before, 0)
    assert all(p.requires_grad for p in loaded.model.parameters())


def test_a_score_on_the_training_rows_is_called_that(base, capsys):
    run(base, eval_file=base["train_file"], max_steps=1)
    out = capsys.readouterr().out
    assert "Reward on the training rows" in out
    assert "Evaluation reward" not in out
