"""Several processes, on loopback only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from plaingrpo.journal.metrics import SAMPLER_GAP

import helpers
from helpers import ROOT, Folder, close, finish, flags, run, run_on_ranks, start_ranks

FEATURES = {
    "plain": {},
    "reuse and KL": {"num_iterations": 2, "beta": 0.1, "loss_type": "grpo", "scale_rewards": "batch"},
    "idle ranks": {"reward": [helpers.function("first_prompt_only")], "shuffle_dataset": False},
    "lora": {"lora_r": 2, "beta": 0.1},
}


def global_batch(ranks):
    """3 groups of 4, so on 2 ranks a group straddles them."""
    return {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6 // ranks}


@pytest.mark.slow
@pytest.mark.parametrize("feature", [*FEATURES, "pictures", "episodes", "replay"])
def test_one_two_and_three_ranks_reach_the_same_weights_and_metrics(base, eval_file, feature, request):
    options = request.getfixturevalue(feature) if feature in ("pictures", "episodes") else base
    options |= FEATURES.get(feature, {}) | {"eval_file": eval_file, "num_generations_eval": 1}
    if feature == "replay":
        options["replay"] = run(options | global_batch(1)).path / "rollouts.jsonl"
    alone = run(options | global_batch(1))
    for ranks in (2, 3):
        run_on_ranks(ranks, options | global_batch(ranks)).assert_equal_up_to_rounding(alone)


def test_compute_metrics_sees_every_row_once_on_one_rank(base, eval_file):
    options = {
        "eval_file": eval_file,
        "num_generations_eval": 1,
        "per_device_eval_batch_size": 1,
        "max_steps": 0,
    }
    run_on_ranks(3, base | options, compute_metrics=helpers.function("noting_metrics"))
    assert helpers.lines("calls.jsonl") == [[f"held {n}" for n in range(5)]]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 2)])
def test_a_run_resumes_on_another_number_of_ranks(base, first, then):
    base |= {"lr_scheduler_type": "constant", "num_iterations": 2, "beta": 0.1}
    run_on_ranks(first, base | global_batch(first), output_dir="out", max_steps=3)
    resumed = run_on_ranks(then, {"output_dir": "out", "resume": True, "max_steps": 5})
    resumed.assert_equal_up_to_rounding(run(base | global_batch(1), max_steps=5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "samplers", "feature"), [(2, 1, "reuse and KL"), (3, 1, "lora"), (3, 2, "plain")]
)
def test_separate_samplers_equal_the_single_process(base, eval_file, world, samplers, feature):
    base |= FEATURES[feature] | {"eval_file": eval_file}
    split = run_on_ranks(world, base | global_batch(world - samplers), sampler_ranks=samplers)
    split.assert_equal_up_to_rounding(run(base | global_batch(1)))


def test_a_sampler_in_lower_precision_shows_in_the_gap(base):
    gaps = run_on_ranks(2, base, sampler_ranks=1, sampler_dtype="bfloat16").series(SAMPLER_GAP)
    assert all(1e-4 < gap < 0.2 for gap in gaps) and len(gaps) == 3


def noting_broadcasts(options):
    real, sizes = torch.distributed.broadcast, []
    torch.distributed.broadcast = lambda x, *args, **kwargs: (
        sizes.append(x.numel()) or real(x, *args, **kwargs)
    )
    run(options)
    Path(f"received{os.environ['RANK']}").write_text(str(sum(sizes)), "utf-8")


def test_with_lora_only_the_adapter_travels(base):
    base |= {"lora_r": 2, "lora_target_modules": ["q_proj"], "sampler_ranks": 1, "output_dir": "out"}
    assert [finish(process) for process in start_ranks(2, noting_broadcasts, base)] == [0, 0]
    assert int(Path("received1").read_text("utf-8")) == (1 + 3) * 2 * (
        2 * 16 + 16 * 2
    )  # sends × layers × (A + B)


def command(options):
    sys.stdout = sys.stderr = Path(f"output{os.environ['RANK']}").open("w", encoding="utf-8")  # noqa: SIM115
    sys.exit(helpers.command(*flags(options)))


@pytest.mark.parametrize("samplers", [0, 1])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("kill", "rank 1 was killed"),
        ("hang", "rank 1 hangs"),
        ("raise", "step 2, raised ZeroDivisionError"),
    ],
)
@pytest.mark.slow
def test_when_a_rank_fails_all_exit_and_the_run_resumes(base, fault, cause, samplers):
    base |= {"reward": [helpers.function("faulty")], "save_steps": 1}
    options = base | global_batch(2 - samplers) | {"sampler_ranks": samplers, "output_dir": "out"}
    Path("fault").write_text(fault, "utf-8")
    processes = start_ranks(2, command, options | {"ddp_timeout": 8 if fault == "hang" else 60})
    assert [finish(process) for process in processes] == [2, -9 if fault == "kill" else 2]
    assert cause in Path("output0").read_text("utf-8") and "Plan:" not in Path("output1").read_text("utf-8")
    Path("fault").unlink()
    resumed = run_on_ranks(2, {"output_dir": "out", "resume": True})
    resumed.assert_equal_up_to_rounding(run(base | global_batch(1)))


def torchrun(*arguments):
    words = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *map(str, arguments)]
    return subprocess.Popen(
        words, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=subprocess.PIPE, encoding="utf-8"
    )


@pytest.mark.slow
def test_two_nodes_as_two_torchrun_agents(base):
    place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={helpers.free_port()}"]
    words = flags(base | global_batch(2) | {"output_dir": "out"})
    agents = [torchrun(*place, f"--node-rank={node}", ROOT / "grpo.py", *words) for node in range(2)]
    errors = [agent.communicate(timeout=200)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], errors
    Folder("out").assert_equal_up_to_rounding(run(base | global_batch(1)))


@pytest.mark.slow
def test_a_script_under_torchrun_can_run_twice_and_its_failure_is_named(base):
    base |= global_batch(2) | {"reward": [helpers.function("faulty")]}
    Path("script.py").write_text(
        "from pathlib import Path\nfrom plaingrpo.grpo import Config, train\n"
        f"list(train(Config(**{base!r}, output_dir='first')))\n"
        "Path('fault').write_text('raise')\n"
        f"list(train(Config(**{base!r}, output_dir='second')))\n",
        "utf-8",
    )
    agent = torchrun(
        "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={helpers.free_port()}", "script.py"
    )
    assert (
        "at step 2, raised ZeroDivisionError" in agent.communicate(timeout=200)[1] and agent.returncode == 1
    )
    Path("fault").unlink()
    close(Folder("first").weights, run(base | global_batch(1)).weights)
