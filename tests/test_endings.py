"""However the loop ends, the last finished update is in a checkpoint, and the run goes on from it."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from plaingrpo import UserError, core
from plaingrpo.grpo import Config, train
from plaingrpo.journal import load_checkpoint, trackers
from plaingrpo.models import load, save
from plaingrpo.run_folder import disk

import helpers
from helpers import ROOT, Folder, close, finish, flags, python, run, run_on_ranks, start, start_ranks

HANG_UP = 1  # Windows has no name for this signal, and skips the tests that send it.

RESUME = {"output_dir": "out", "resume": True}
SLEEP = "Path('waiting').touch(); time.sleep(100)"


@pytest.fixture
def job(base, eval_file):
    """At step 2 it is inside a record, and samples for steps 2 and 3. It saves only at its end."""
    options = {"reward": [helpers.function("eventful")], "eval_file": eval_file, "num_generations_eval": 2}
    return base | options | {"max_steps": 4, "logging_steps": 3, "num_iterations": 2, "beta": 0.1}


def command(options, stdout=None):
    name = f"output{os.getenv('RANK', '0')}"
    sys.stderr = Path(name).open("w", buffering=1, encoding="utf-8")  # noqa: SIM115
    sys.stdout = Path(stdout).open("w", encoding="utf-8") if stdout else sys.stderr  # noqa: SIM115
    sys.exit(helpers.command(*flags(options | {"output_dir": "out"})))


def launch(ranks, options):
    return start_ranks(ranks, command, options) if ranks > 1 else [start(command, options)]


def wait_for(name):
    deadline = time.monotonic() + 90
    while not Path(name).exists():
        assert time.monotonic() < deadline, name
        time.sleep(0.02)


def assert_goes_on(step, options, ranks=1):
    assert disk.checkpoints(Path("out"))[-1:] == [Path(f"out/checkpoint-{step}")]
    Path("event").unlink(missing_ok=True)
    runner = run if ranks == 1 else lambda options: run_on_ranks(ranks, options)
    runner(RESUME).assert_identical(runner(options))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("event", "more", "cause"),
    [
        ("1 / 0", {}, "ZeroDivisionError"),
        ("1 / 0", {"eval_steps": 2}, "ZeroDivisionError"),
        ("1 / 0", {"max_steps": 2}, "ZeroDivisionError"),
        ("import asyncio; raise asyncio.CancelledError", {}, "CancelledError"),
    ],
    ids=["in training", "in an evaluation", "in the last evaluation", "cancelled"],
)
def test_an_error_in_a_reward(job, ranks, event, more, cause):
    Path("event").write_text(event, "utf-8")
    assert [finish(process) for process in launch(ranks, job | more)] == [2] * ranks
    said = Path("output0").read_text("utf-8")
    assert cause in said
    assert "out/checkpoint-2" in said
    assert "Traceback" not in said
    assert_goes_on(2, job | more, ranks)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("flag", ["env", "compute_metrics"])
def test_an_error_in_an_environment_or_a_metric(job, ranks, flag):
    code = "import os\ndef f(*_):\n  assert not os.path.exists('event')\n  return {}\n"
    Path("mine.py").write_text(code.format({"x": 1} if flag == "compute_metrics" else None), "utf-8")
    Path("trip.py").write_text(
        "import pathlib\ndef f(completion_ids, trainer_state):\n"
        "  if trainer_state.global_step == 2 and os.path.exists('armed'): pathlib.Path('event').touch()\n"
        "  return [sum(ids) % 5 for ids in completion_ids]\nimport os",
        "utf-8",
    )
    job |= {flag: "mine.py:f", "reward": ["trip.py:f"], "eval_steps": 2}
    Path("armed").touch()
    assert [finish(process) for process in launch(ranks, job)] == [2] * ranks
    Path("armed").unlink()
    assert_goes_on(2, job, ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "number", "event"),
    [
        *((ranks, number, SLEEP) for ranks in (1, 2) for number in (signal.SIGTERM, HANG_UP)),
        (1, signal.SIGINT, f"try: {SLEEP}\nexcept: pass"),
    ],
)
def test_a_signal_abandons_a_slow_reward(job, ranks, number, event):
    """Only rank 0 gets the signal, and on two ranks it is waiting for the other."""
    helpers.require_posix()
    Path("event").write_text(event, "utf-8")
    processes = launch(ranks, job)
    wait_for("waiting")
    os.kill(processes[0].pid, number)
    for process in processes:
        process.join(60)  # less than the reward sleeps
    assert [process.exitcode for process in processes] == [128 + number, 2][:ranks]
    assert_goes_on(2, job, ranks)


def test_a_signal_saves_while_a_reward_still_waits_for_its_threads(job):
    Path("event").write_text(
        "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor() as pool:\n"
        "  work = pool.submit(time.sleep, 100); Path('waiting').touch(); work.result()",
        "utf-8",
    )
    [process] = launch(1, job)
    wait_for("waiting")
    process.terminate()
    wait_for("out/checkpoint-2")
    assert process.is_alive()
    process.kill()
    process.join()
    assert_goes_on(2, job)


@pytest.mark.slow
def test_sigterm_under_torchrun_and_the_printed_flags(job):
    helpers.require_posix()
    Path("event").write_text(SLEEP, "utf-8")
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={helpers.free_port()}"]
    words = [sys.executable, "-m", "torch.distributed.run", *place, ROOT / "grpo.py", *flags(job)]
    agent = subprocess.Popen([*words, "--output_dir", "it's out"], stderr=subprocess.PIPE, encoding="utf-8")
    wait_for("waiting")
    agent.terminate()
    [line] = [line for line in agent.communicate(timeout=90)[1].splitlines() if "--resume" in line]
    Path("event").unlink()
    more = shlex.split(line[line.index("--resume") :])
    done = subprocess.run([*words, *more], capture_output=True, encoding="utf-8")
    assert "checkpoint-2: 2 of 4" in done.stdout, done.stderr
    Folder("it's out").assert_identical(run_on_ranks(2, job))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("kind", "status"), [("pipe", 141), ("full", 2)])
def test_a_closed_pipe_or_a_full_disk_on_stdout(job, ranks, kind, status):
    if kind == "full" and not Path("/dev/full").exists():
        pytest.skip("this system has no device that is always full")
    opened = (
        "os.open('/dev/full', os.O_WRONLY)" if kind == "full" else "(p := os.pipe(), os.close(p[0]))[0][1]"
    )
    Path("breaks.py").write_text(
        "import os, sys\ndef f(completion_ids, trainer_state):\n"
        "  if trainer_state.global_step == 2 and os.path.exists('event'):\n"
        f"    sys.stdout = open({opened}, 'w')\n"
        "  return [sum(ids) % 5 for ids in completion_ids]",
        "utf-8",
    )
    Path("event").touch()
    job["reward"] = ["breaks.py:f"]
    assert finish((processes := launch(ranks, job))[0]) == status and all(map(finish, processes))
    assert "Traceback" not in Path("output0").read_text("utf-8")
    assert_goes_on(3, job, ranks)


@pytest.mark.slow
def test_break_saves_and_any_checkpoint_becomes_a_model(job, capsys):
    job |= {"logging_steps": 1, "lora_r": 2, "lr_scheduler_type": "constant"}
    for record in train(Config(**job, output_dir="out")):
        if record["step"] == 3:
            break
    assert_goes_on(3, job)
    assert "checkpoint-3: 3 of 4" in capsys.readouterr().out
    done = python("-m", "plaingrpo.export", "out/checkpoint-3", "early/final")
    assert done.returncode == 0, done.stderr
    close(Folder("early").weights, run(job, max_steps=3).weights, 0)


def test_a_model_from_memory_comes_back_from_its_checkpoint_alone(base):
    loaded = load(helpers.write_model("gone", tie_word_embeddings=True), "float64")
    list(train(Config(**base, output_dir="out"), model=loaded))
    Path("gone").rename("elsewhere")
    save(*load_checkpoint("out"), "again/final")
    close(Folder("again").weights, Folder("out").weights, 0)
    with pytest.raises(UserError, match="no checkpoint"):
        load_checkpoint("elsewhere")


@pytest.mark.slow
def test_a_generator_that_is_left_open_saves_at_exit_and_says_how_to_go_on_in_python(base, capsys):
    head = "from plaingrpo.grpo import *\ndef mine(completion_ids): return [sum(x) for x in completion_ids]\n"
    options = base | {"reward": None, "output_dir": "out"}
    done = python("-c", f"{head}records = train(Config(**{options!r}), reward=mine)\nnext(records)")
    assert done.returncode == 0 and "Traceback" not in done.stderr and Path("out/checkpoint-1").exists()
    config = done.stderr[done.stderr.index("Config(") :].strip(".\n")
    assert helpers.command(*flags(RESUME)) == 2
    assert "same arguments" in capsys.readouterr().err
    exec(f"{head}list(train({config}, reward=mine))", names := {})
    Folder("out").assert_identical(run(base, reward=names["mine"]))


@pytest.mark.parametrize("fault", ["memory", "not finite"])
def test_running_out_of_memory_or_a_non_finite_loss(job, monkeypatch, fault):
    real, calls = core.Policy.clip_gradient, []

    def clip(policy):
        if len(calls.append(None) or calls) == 4:
            torch.empty(2**58) if fault == "memory" else policy.model.norm.weight.grad.fill_(torch.nan)
        return real(policy)

    with monkeypatch.context() as patch, pytest.raises((UserError, RuntimeError)):
        patch.setattr(core.Policy, "clip_gradient", clip)
        run(job, output_dir="out")
    assert_goes_on(3, job)  # inside a reused batch


def test_a_half_applied_step_is_never_saved(job, monkeypatch):
    real, calls = core.take_step, []

    def update(optimizer, rate):
        if len(calls.append(None) or calls) == 4:
            optimizer.param_groups[0]["params"][0].detach().add_(1)
            raise UserError("planted")
        real(optimizer, rate)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"mid-step.*checkpoint-2"):
        patch.setattr(core, "take_step", update)
        run(job, output_dir="out", save_steps=2)
    assert_goes_on(2, job)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_record_that_the_run_stopped_at_stands_once_after_a_resume(job, monkeypatch, is_written):
    def append(path, records):
        stops = path.name == "metrics.jsonl" and records[0]["mode"] == "train"
        if is_written or not stops:
            real(path, records)
        if stops:
            raise KeyboardInterrupt

    real = disk.append
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(disk, "append", append)
        run(job, output_dir="out")
    assert_goes_on(3, job)


def test_a_resume_with_no_checkpoint_says_that_it_starts_again(base, capsys):
    with pytest.raises(UserError, match="no checkpoint yet") as error:
        run(base, output_dir="out", env=helpers.function("varied"))
    assert "resume=True" in str(error.value)
    with contextlib.suppress(UserError):
        run(RESUME)
    assert "from the start" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words", [[ROOT / "grpo.py", "--task", "sort"], ["-m", "plaingrpo", "generate", "x"]]
)
@pytest.mark.parametrize("library", ["tqdm", "torch"])
def test_ctrl_c_inside_an_import_gives_no_traceback(words, library):
    """The stand-in for the library turns the exception into another, as real ones can."""
    Path("path").mkdir()
    Path(f"path/{library}.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\nfinally: raise ImportError", "utf-8"
    )
    done = python(*words, PYTHONPATH=f"path{os.pathsep}{ROOT}")
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


# ---------------------------------------------------------------------------- during the warm-up


@pytest.fixture
def warmed(base):
    rows = [{"prompt": f"shown {n}", "completion": "yes" * (n + 1)} for n in range(5)]
    options = {"sft_file": helpers.write_rows("sft.jsonl", rows), "sft_batch_size": 2, "sft_steps": 5}
    return base | options | {"beta": 0.1, "max_steps": 2}


def ending_at_call(number, function, end):
    calls = []

    def wrapped(*arguments):
        calls.append(None)
        if len(calls) == number:
            end()
        return function(*arguments)

    return wrapped


def terminate():
    signal.raise_signal(signal.SIGTERM)


def assert_warm_up_goes_on(options, steps_left, monkeypatch):
    whole = run(options)
    updates = []
    monkeypatch.setattr(core, "take_step", lambda *given, real=core.take_step: updates.append(real(*given)))
    run(RESUME).assert_identical(whole)
    assert len(updates) == steps_left + options["max_steps"]
    assert helpers.lines("out/warm-up.jsonl") == helpers.lines(whole.path / "warm-up.jsonl")


@pytest.mark.parametrize("more", [{}, {"lora_r": 2}])
@pytest.mark.parametrize(("stage", "done"), [("example_log_probs", 3), ("take_step", 4)])
def test_a_signal_in_the_warm_up(warmed, monkeypatch, more, stage, done):
    """It comes in step 4 of 5: before the weights move, or while they do."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"warm-up-{done}"):
        patch.setattr(core, stage, ending_at_call(4, getattr(core, stage), terminate))
        run(warmed | more, output_dir="out")
    assert_warm_up_goes_on(warmed | more, 5 - done, monkeypatch)


def test_a_signal_while_checkpoint_0_is_written(warmed, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="checkpoint-0"):
        patch.setattr(disk, "flush_logs", ending_at_call(1, disk.flush_logs, terminate))
        run(warmed, output_dir="out")
    assert_warm_up_goes_on(warmed, 0, monkeypatch)


def test_a_tracker_that_fails_to_open_loses_no_warm_up(warmed, monkeypatch):
    def fail(*_):
        raise UserError("no tracker today")

    monkeypatch.setattr(trackers, "check_installed", lambda cfg: None)
    monkeypatch.setitem(trackers.OPEN, "wandb", fail)
    with pytest.raises(UserError, match=r"(?s)no tracker today.*checkpoint-0"):
        run(warmed, output_dir="out", report_to=["wandb"])
    monkeypatch.setitem(trackers.OPEN, "wandb", lambda *_: contextlib.nullcontext(lambda *_: None))
    assert_warm_up_goes_on(warmed, 0, monkeypatch)


def test_a_diverging_warm_up_names_its_own_learning_rate(warmed):
    with pytest.raises(UserError, match=r"warm-up.*Lower --sft_learning_rate"):
        run(warmed, sft_learning_rate=1e30, dtype="float32")
