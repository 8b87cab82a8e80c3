"""The minimal example, the pages that quote code, and the lab that needs no training."""

import copy
import re
import runpy
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from plaingrpo import UserError
from plaingrpo.console import Interrupted
from plaingrpo.grpo import Config, train
from plaingrpo.lab import taught_model
from plaingrpo.models import load, save

from helpers import ROOT, close, python, write_rows

SOLUTION = ROOT / "examples/minimal.py"


@pytest.fixture(scope="module")
def minimal():
    return runpy.run_path(SOLUTION)


def test_the_minimal_example_is_train_also_with_a_kl_term_and_a_clip_that_binds(minimal):
    model, chat = taught_model("0123456789+.", minimal["demonstration"], steps=20, seed=0)
    theirs = copy.deepcopy(model.double())
    cfg = replace(minimal["tiny_cfg"], max_steps=4, per_device_train_batch_size=32, learning_rate=1e-2)
    minimal["learn"](model, chat, minimal["TINY_ROWS"], cfg)

    def reward(completions, answer):
        return list(map(minimal["reward"], completions, answer))

    cfg = replace(cfg, shuffle_dataset=False, lr_scheduler_type="constant", logging_steps=1)
    records = list(train(cfg, model=(theirs, chat), train_dataset=minimal["TINY_ROWS"], reward=reward))
    close(model.state_dict(), theirs.state_dict())
    assert records[3]["kl"] > 0 and records[3]["clip_ratio/region_mean"] > 0


@pytest.mark.slow
def test_with_no_argument_the_minimal_example_learns_offline():
    done = python(SOLUTION, HF_HUB_OFFLINE="1")
    curve = [float(x) for x in re.findall(r"reward +(\S+)", done.stdout)]
    assert done.returncode == 0 and curve[0] < 0.5 and min(curve[-5:]) > 0.8, done.stderr
    assert Path("minimal-model/model.safetensors").exists()


def test_a_cell_that_is_interrupted_or_run_twice_gets_advice_in_python(base, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    cfg = Config(**base, output_dir="out")
    records = train(cfg)
    next(records)
    with pytest.raises(KeyboardInterrupt) as stop:
        records.throw(Interrupted(signal.SIGINT))
    assert "Config(resume=True" in stop.value._render_traceback_()[0]
    with pytest.raises(UserError) as refusal:
        next(train(cfg))
    assert "resume=True" in refusal.value._render_traceback_()[0]
    monkeypatch.setattr("plaingrpo.grpo.open_model", interrupt)
    with pytest.raises(Interrupted):
        next(train(cfg))


def doubled(rng):
    digit = rng.choice("123")
    return f"{digit}=", digit * 2


def test_a_taught_model_has_the_size_asked_for_says_how_good_it_is_and_loads_back(capsys):
    taught_model("123", doubled, steps=0, seed=0)
    model, chat = taught_model("123", doubled, steps=40, seed=0, hidden_size=48, num_hidden_layers=2)
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert before < 2
    assert after > 80
    save(model, chat, "mine")
    loaded, _ = load("mine")
    assert (loaded.config.hidden_size, len(loaded.layers)) == (48, 2)
    close(loaded.state_dict(), model.state_dict(), 0)
    with pytest.raises(UserError, match="hidden_size"):
        taught_model("123", doubled, steps=0, seed=0, hidden_size=50)


def test_a_character_that_a_tiny_model_lacks_is_refused_wherever_it_comes():
    with pytest.raises(UserError, match="no token for '3'"):
        taught_model("12", doubled, steps=1, seed=0)
    save(*taught_model("123", doubled, steps=0, seed=0), "mine")
    assert load("mine").chat.encode("<unk>") == [1]  # the model may have written it
    good = write_rows("good.jsonl", [{"prompt": "1=", "answer": "11"}])
    bad = write_rows("bad.jsonl", [{"prompt": "1 =", "answer": "11"}])
    replies = write_rows("replies.jsonl", [{"prompt": "1=", "completion": "1 1"}])
    for files in ({"train_file": bad}, {"train_file": good, "sft_file": replies}):
        with pytest.raises(UserError, match="no token for ' '"):
            next(train(Config(model="mine", max_completion_length=3, **files)))


@pytest.mark.slow
def test_the_example_of_a_task_of_ones_own_learns():
    done = python(ROOT / "examples/own_task.py")
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"reward, sampled: (\S+) -> (\S+)", done.stdout).groups())
    assert after > before + 0.2


def test_each_step_of_the_derivation_points_to_functions_of_the_assignment(minimal):
    _, *steps, _further_reading = (ROOT / "docs/derivation.md").read_text("utf-8").split("\n## ")
    assert len(steps) == 8
    for step in steps:
        names = re.findall(r"`(\w+)`", step.partition("In the code:")[2])
        assert names
        assert set(names) <= minimal.keys()


def test_the_derivations_gradient_of_the_kl_term():
    logp = torch.tensor(-1.0, dtype=torch.float64, requires_grad=True)
    ratio = (logp + 1.3).exp()
    u = -0.4 - logp
    (ratio * (u.exp() - u - 1)).backward()
    close(logp.grad, -ratio * u)


def test_each_lab_quotes_the_code_of_its_cause():
    causes = re.findall(r"\*\*Cause\*\*, in `(.+?)`: `(.+?)`", (ROOT / "docs/labs.md").read_text("utf-8"))
    assert len(causes) == 6
    for file, code in causes:
        assert code in (ROOT / file).read_text("utf-8"), code


@pytest.mark.parametrize("page", ["README.md", "course.ipynb"])
def test_the_links_of_the_exercises_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)[#)]", (ROOT / "exercises" / page).read_text("utf-8"))
    assert links
    assert all((ROOT / "exercises" / link).exists() for link in links)


@pytest.mark.slow
def test_which_expected_gradients_are_the_true_ones(capsys):
    lab = runpy.run_path(ROOT / "examples/exact_gradient.py")
    found = lab["measure"](20)  # (along, across) the true gradient
    close(found["leave-one-out, summed"], [1, 0])
    close(found["Dr. GRPO"], [(1 - 1 / lab["GROUP"]) / lab["LIMIT"], 0])
    close(found["k1 in the advantages"], [1, 0])
    close(found["k1"], [0, 0])
    for arm in ("dapo, the default", "grpo, the paper's", "k3 times the ratio", "k3"):
        along, across = found[arm]
        assert along > across > 1e-3

    lab["print_tables"]({arm: torch.stack([point]) for arm, point in found.items()})
    assert re.search(r"^k1 +none +0.000 +1.000$", capsys.readouterr().out, re.MULTILINE)
