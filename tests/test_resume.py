"""Runs survive."""

import errno
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from plaingrpo import UserError, core
from plaingrpo.checkpoints import model_folders
from plaingrpo.checkpoints.tensor_files import TensorWriter
from plaingrpo.command import training
from plaingrpo.grpo import Config, train
from plaingrpo.run_folder import disk, log_files, run_file

import helpers
from helpers import Folder, finish, run, start

KILL = 9  # Windows has no name for this signal, and skips the tests that send it.

RESUME = {"output_dir": "out", "resume": True}
PLACES = {
    "update": (core, "take_step"),
    "sampling": (core, "sample"),
    "save": (TensorWriter, "write"),
    "pruning": (disk, "discard"),
    "final": (model_folders, "write_model_files"),
}


def signalled(options, place, call, number=KILL):
    """The command, which gets a signal right after the `call`-th call of a function."""
    real, calls = getattr(*PLACES[place]), []

    def then_signal(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return result

    setattr(*PLACES[place], then_signal)
    training.started_as[:] = ["grpo.py"]
    sys.stderr = Path("stderr").open("w", encoding="utf-8")  # noqa: SIM115
    sys.exit(helpers.command(*helpers.flags(options)))


@pytest.fixture
def saving(base, eval_file):
    options = {"dtype": "float32", "max_steps": 8, "save_steps": 1, "logging_steps": 2, "save_total_limit": 2}
    return base | options | {"eval_file": eval_file, "eval_steps": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "place", "call"),
    [
        pytest.param({}, "sampling", 1, id="before any checkpoint"),
        pytest.param({}, "update", 3, id="before an epoch boundary"),
        pytest.param({}, "update", 4, id="at an epoch boundary"),
        pytest.param({}, "update", 8, id="in a later epoch"),
        pytest.param({"save_steps": 3}, "update", 6, id="logs ahead of the checkpoint"),
        pytest.param({"num_iterations": 3}, "update", 5, id="reused rollouts"),
        pytest.param(
            {"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "update", 2, id="straddling"
        ),
        pytest.param({"beta": 0.1}, "update", 5, id="reference"),
        pytest.param(
            {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}, "update", 4, id="synced"
        ),
        pytest.param({"beta": 0.1, "lora_r": 2, "num_iterations": 2}, "update", 4, id="lora"),
        pytest.param({}, "save", 4, id="during a save"),
        pytest.param({}, "pruning", 2, id="while pruning"),
        pytest.param({}, "final", 1, id="while writing final"),
    ],
)
def test_after_kill_9_resume_is_bit_identical(saving, options, place, call):
    assert finish(start(signalled, saving | options | {"output_dir": "out"}, place, call)) == -9
    for log in disk.LOGS:  # a write may have been cut short, too
        with Path("out", log).open("a", encoding="utf-8") as file:
            file.write('{"step": 9')
    assert finish(start(run, RESUME)) == 0
    Folder("out").assert_identical(run(saving | options))
    assert len(disk.checkpoints(Path("out"))) == 2 and not list(Path("out").glob(".*unfinished"))


@pytest.mark.parametrize("kind", ["pictures", "episodes"])
def test_images_and_episodes_resume_inside_reused_rollouts(kind, request):
    options = request.getfixturevalue(kind) | {"generation_batch_size": 12, "per_device_train_batch_size": 4}
    options |= {"max_steps": 5, "save_steps": 1, "beta": 0.1}
    assert finish(start(signalled, options | {"output_dir": "out"}, "update", 2)) == -9
    run(RESUME).assert_identical(run(options))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_continues(saving, number):
    options = saving | {"save_steps": 100}
    assert finish(start(signalled, options | {"output_dir": "out"}, "update", 3, number)) == 128 + number
    assert disk.checkpoints(Path("out")) == [Path("out/checkpoint-3")]  # the signal waited for the optimizer
    command = shlex.split(Path("stderr").read_text("utf-8").splitlines()[-1])
    assert helpers.command(*command[command.index("--resume") :]) == 0
    Folder("out").assert_identical(run(options))


def test_more_steps_are_allowed_and_a_finished_run_stays_as_it_is(base):
    base["lr_scheduler_type"] = "constant"
    run(base, output_dir="out", max_steps=3)
    longer = run(base, max_steps=5)
    run(RESUME, max_steps=5).assert_identical(longer)
    run(RESUME).assert_identical(longer)
    with pytest.raises(UserError, match="5 updates"):
        run(RESUME, max_steps=4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"learning_rate": 0.5}, "--learning_rate was 0.01"),
        ({"seed": 1}, "--seed was 42"),
        ({"dtype": "float32"}, "--dtype was 'float64'"),
        ({"gradient_accumulation_steps": 2}, "completions in an update"),
        ({"reward": ["exact"]}, "reward functions"),
        ({"train_file": "edited.jsonl"}, "training data"),
        ({"model": "out/final"}, "model's files"),
    ],
)
def test_resuming_with_a_change_is_refused_by_name(base, change, cause):
    before = run(base, output_dir="out").records()
    Path("edited.jsonl").write_text(Path("train.jsonl").read_text("utf-8").replace('"5"', '"6"'), "utf-8")
    with pytest.raises(UserError, match=cause):
        run(RESUME | change, max_steps=5)
    assert Folder("out").records() == before


def test_a_run_is_never_overwritten_nor_written_twice_at_once(base):
    running = train(Config(**base, output_dir="out"))
    next(running)
    with pytest.raises(UserError, match="already holds"):
        run(base, output_dir="out")
    with pytest.raises(UserError, match="still writing"):
        run(RESUME)
    list(running)
    Folder("out").assert_identical(run(base))


def test_a_full_disk_costs_no_earlier_checkpoint(saving, monkeypatch):
    def fills_up(writer, path):
        checksum = real(writer, path)
        if "checkpoint-3" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return checksum

    saving["save_total_limit"], real = 1, TensorWriter.write
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"checkpoint-3: No space left"):
        patch.setattr(TensorWriter, "write", fills_up)
        run(saving, output_dir="out")
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-2"]
    run(RESUME).assert_identical(run(saving))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["state.json", "tensors.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "changed", "gone"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_still_works(saving, file, damage):
    run(saving, output_dir="out")
    path = Path("out/checkpoint-8", file)
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.unlink() if damage == "gone" else path.write_bytes(content[:50] if damage == "cut" else content)
    with pytest.raises(UserError, match=rf"checkpoint-8 is damaged \({file}.*checkpoint-7"):
        run(RESUME)
    shutil.move(path.parent, "elsewhere")
    run(RESUME).assert_identical(run(saving))


@pytest.mark.parametrize("file", ["config.json", "checkpoint-3/state.json"])
def test_a_newer_format_is_refused(base, file):
    path = run(base, output_dir="out").path / file
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | {"format_version": 3}), "utf-8")
    with pytest.raises(UserError, match="version 3"):
        run(RESUME)


def test_a_resume_uses_the_columns_that_the_run_chose(base, monkeypatch):
    rows = [{"prompt": f"q{n}", "target": str(n), "output": "x"} for n in range(6)]
    base |= {"train_file": helpers.write_rows("two.jsonl", rows), "lr_scheduler_type": "constant"}
    whole = run(base)
    run(base, output_dir="out", max_steps=1)
    monkeypatch.setattr("plaingrpo.data.loader.ANSWERS", ["output", "target"])  # as a later release might
    run({"output_dir": "out", "resume": True, "max_steps": 3}).assert_identical(whole)


@pytest.mark.parametrize("log", disk.LOGS)
@pytest.mark.parametrize("left", [0, 0.7])
def test_a_lost_log_does_not_block_the_checkpoint(base, eval_file, log, left):
    base |= {"lr_scheduler_type": "constant", "eval_file": eval_file}
    file = run(base, output_dir="out", max_steps=2).path / log
    content = file.read_bytes()
    file.write_bytes(content[: int(left * len(content))]) if left else file.unlink()
    helpers.close(run(RESUME, max_steps=3).weights, run(base).weights, 0)
    assert helpers.lines(file)[-1]["step"] == 3


@pytest.mark.parametrize("changed", ["top.py", "helper.py"])
def test_a_changed_reward_is_on_record_and_no_score_is_joined_across_it(
    base, eval_file, capsys, monkeypatch, changed
):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "helper", raising=False)  # from another test's folder
    Path("helper.py").write_text("PAY = 0.25\n", "utf-8")
    Path("top.py").write_text(
        "from helper import PAY\ndef score(completions): return [PAY] * len(completions)\n", "utf-8"
    )
    options = {"reward": ["top.py:score"], "eval_file": eval_file, "logging_steps": 10, "max_steps": 2}
    run(base | options, output_dir="out")
    with Path(changed).open("a", encoding="utf-8") as file:
        file.write("PAY = 100.0\n")
    capsys.readouterr()
    resumed = run(RESUME, max_steps=4)
    [earlier] = run_file.read_run(resumed.path)["inputs"]["earlier_functions"]
    assert earlier["until"] == 2
    assert changed in earlier["code"]
    assert resumed.series("reward") == [0.25, 100]
    assert "0.250" not in capsys.readouterr().out
    assert {x["reward"] for x in log_files.curves(resumed.path) if "reward" in x} == {100}


def test_a_checkpoint_does_not_grow_with_the_updates_since_the_last_record(base):
    run(base, output_dir="out", max_steps=40, logging_steps=100, save_steps=13)
    early, late = (Path(f"out/checkpoint-{step}/state.json").stat().st_size for step in (13, 39))
    assert late < 1.05 * early
