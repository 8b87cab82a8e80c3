"""The three ways to build on it: your own loop, `train` on things in memory, and an edited copy."""

import copy
import inspect
import json
import pickle
import runpy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from plaingrpo import UserError, core, grpo
from plaingrpo.collate import Portion
from plaingrpo.command import read_flags
from plaingrpo.config import option
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config, evaluate, log_probs, train
from plaingrpo.models import load, save

import helpers
import layers
from helpers import ROOT, Folder, close, flags, python, run


def test_the_minimal_example_reaches_the_weights_of_train(model):
    example = runpy.run_path(ROOT / "examples/minimal.py")
    example["main"](str(model), "float64")
    assert [path.name for path in Path().iterdir()] == ["minimal-model"]

    def reward(completions, answer):
        return [example["reward"](c[0]["content"], gold) for c, gold in zip(completions, answer, strict=True)]

    options = {"per_device_train_batch_size": 16, "shuffle_dataset": False, "lr_scheduler_type": "constant"}
    trained = load(model, "float64")
    list(
        train(replace(example["cfg"], **options), model=trained, train_dataset=example["ROWS"], reward=reward)
    )
    close(load("minimal-model", "float64").model.state_dict(), trained.model.state_dict())
    assert (trained.model.norm.weight - 1).abs().max() > 1e-5


@pytest.mark.parametrize("make", [grpo.Policy.of, core.Policy], ids=["with every option", "of the reference"])
def test_the_stages_make_a_loop_on_a_data_files_task(base, make):
    cfg = Config(**base, beta=0.1, num_iterations=2, shuffle_dataset=False, lr_scheduler_type="constant")
    model, chat = load(cfg.model, cfg.dtype)
    task, _ = open_tasks(cfg, chat)
    policy = make(model, cfg)
    rollouts = policy.score(policy.roll_out(task, [0, 1], "42 train 0"), task)
    batch = policy.add_frozen_log_probs(policy.weigh(rollouts), Portion())
    for _ in range(2):
        policy.backward(batch, Portion())
        policy.clip_gradient()
        policy.update(cfg.learning_rate)
    list(train(replace(cfg, max_steps=2), model=(other := load(cfg.model, cfg.dtype))))
    close(model.state_dict(), other.model.state_dict())


def test_after_training_it_is_still_an_ordinary_module(base):
    loaded = load(helpers.write_model("tied", tie_word_embeddings=True), "float64")
    list(train(Config(**base), model=loaded))
    model, fresh = loaded.model, pickle.loads(pickle.dumps(copy.deepcopy(loaded.model)))
    expected = helpers.gradients(fresh, helpers.plain_logps(fresh, [11, 12], [13, 14]).sum())
    total = log_probs(model, [[11, 12]], [[13, 14]])[0].sum()
    found = torch.autograd.grad(total, list(model.parameters()), retain_graph=True)
    close(list(found), list(expected.values()))
    close(helpers.gradients(model, total), expected)


def test_chat_gives_the_ids_that_training_uses():
    folder = helpers.write_model("m", bos=True)
    prompts = ["plain", [{"role": "user", "content": [{"type": "text", "text": "é?"}]}]]
    data, chat = (
        helpers.load_data(folder, helpers.write_rows("r.jsonl", [{"prompt": p} for p in prompts])),
        load(folder).chat,
    )
    assert [chat.encode(prompt) for prompt in prompts] == [list(problem.ids) for problem in data]
    assert chat.decode(chat.encode("plain")) == "plain" and chat.stop_ids == set(helpers.STOP_IDS)


@pytest.mark.parametrize("options", [{"beta": 0.1}, {"lora_r": 2, "beta": 0.1}])
def test_a_model_and_rows_in_memory_train_and_resume_as_files_do(base, eval_file, options):
    base |= options | {"lr_scheduler_type": "constant", "eval_steps": 2}
    expected, loaded = run(base, eval_file=eval_file, max_steps=4), load(base["model"], "float64")
    given = {
        "train_dataset": helpers.lines(base["train_file"]),
        "eval_dataset": tuple(helpers.lines(eval_file)),
    }
    base |= {"model": None, "train_file": None, "dtype": None, "max_steps": 2}
    list(train(Config(**base, output_dir="out"), model=loaded, **given))
    list(train(Config(resume=True, output_dir="out", max_steps=4), model=loaded, **given))  # it has moved
    Folder("out").assert_identical(expected)
    save(*loaded, "saved/final")
    close(Folder("saved").weights, expected.weights, 0)
    with pytest.raises(UserError, match="run folder"):
        save(*loaded, "out")


def test_rows_may_hold_arrays_and_pillow_images(pictures):
    def rows():
        made = helpers.lines(pictures["train_file"])
        return [row | {"images": [*map(Image.open, row["images"])], "n": np.arange(2)} for row in made]

    list(train(Config(**pictures, output_dir="out"), train_dataset=rows()))
    list(train(Config(resume=True, output_dir="out"), train_dataset=rows()))
    close(Folder("out").weights, run(pictures).weights, 0)


def test_evaluating_writes_no_copy_of_the_model(base, eval_file):
    assert evaluate(Config(**base, eval_file=eval_file, output_dir="out"))["eval_reward"] > 0
    assert not list(Path().rglob("*.safetensors"))


def test_the_wrong_objects_get_a_message_that_says_what_to_pass(base, model):
    for arguments, cause in [
        ({"model": torch.nn.Linear(1, 1)}, r"pair \(model, chat\) from plaingrpo.models.load"),
        ({"model": load(model)}, "load it with dtype='float64'"),
        ({"train_dataset": {"prompt": ["a", "b"]}}, "sequence of dicts"),
        ({"reward": "exact"}, "takes functions"),
    ]:
        with pytest.raises(UserError, match=cause):
            list(train(Config(**base), **arguments))
    with pytest.raises(UserError, match="Config, not a dict"):
        list(train(base))


def test_a_subclass_adds_flags_and_keeps_the_rules(capsys):
    @dataclass(frozen=True)
    class Mine(Config):
        bonus: float = option(0.0, "of the entropy", ("at least 0", lambda x: x >= 0))
        words: list[str] = field(default_factory=list)
        temperature: float = 0.5

    cfg = read_flags(Mine, ["--bonus", "1", "--words", "a", "b"])
    assert (cfg.bonus, cfg.words, cfg.temperature, cfg.max_steps) == (1, ["a", "b"], 0.5, 250)
    assert replace(Mine(), seed=1) == Mine(seed=1) and copy.deepcopy(cfg) == cfg
    assert list(inspect.signature(Config.__init__).parameters)[1:] == [f.name for f in fields(Config)]
    for bad in ({"bonus": -1}, {"temperature": 0}):
        with pytest.raises(UserError, match="must be"):
            Mine(**bad)
    with pytest.raises(SystemExit):
        read_flags(Mine, ["--help"])
    assert "of the entropy" in capsys.readouterr().out


@pytest.mark.slow
def test_an_edited_copy_runs_its_edit_everywhere(base):
    """The edit scales the advantages by a new option. At -1 it must equal the original on negated rewards."""
    seed = "    seed: int = 42\n"
    helpers.write_copy({seed: seed + "    flip: int = 1\n", "A = per_token(": "A = cfg.flip * per_token("})
    base |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
    words, expected = (
        [*flags(base), "--flip", "-1"],
        run(base, reward_weights=[-1], gradient_accumulation_steps=2),
    )

    ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = python(
        *ranks, f"--master-port={helpers.free_port()}", "mine.py", *words, "--max_steps=2", "--output_dir=out"
    )
    assert done.returncode == 0 and json.loads(Path("out/config.json").read_text("utf-8"))["flip"] == -1, (
        done.stderr
    )
    resume = ["--resume", "--output_dir=out", "--max_steps=3"]
    assert "use the program that started it" in python(ROOT / "grpo.py", *resume).stderr
    assert "--flip was -1 and is now 1" in python("mine.py", *resume, "--flip=1").stderr
    assert python("mine.py", *resume).returncode == 0
    close(Folder("out").weights, expected.weights)

    assert "It is 0. AdamW" in python("mine.py", *flags(base), "--flip=0", "--explain").stdout
    helped = python("-X", "importtime", "mine.py", "--help")
    assert "--flip INT" in helped.stdout and "torch" not in helped.stderr


def test_an_import_against_the_direction_is_found():
    modules = layers.sources()
    assert not list(layers.faults(modules))
    modules["data.files"] += "def f():\n    from plaingrpo import grpo\n"
    assert [fault.split()[0] for fault in layers.faults(modules)] == ["data.files", "these"]
