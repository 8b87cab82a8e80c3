"""--fsdp changes where the numbers are kept, and none of them."""

import os
import platform
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from plaingrpo import UserError, grpo, supervised
from plaingrpo.grpo import Config
from plaingrpo.models import load, make_trainable, open_model
from plaingrpo.ranks.ranks import Ranks, join_ranks

import helpers
from helpers import close, finish, flags, run, run_on_ranks, start_ranks

helpers.require_posix()
helpers.require_fsdp()

slow = pytest.mark.slow


def on(ranks):
    """3 groups of 4 in micro-batches of 2, however many ranks there are."""
    return {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6 // ranks}


@pytest.fixture
def options(base, eval_file, request):
    replies = [{"prompt": f"q{n}", "completion": "a" * (n + 1)} for n in range(6)]
    warm_up = {"sft_file": helpers.write_rows("replies.jsonl", replies), "sft_steps": 3, "sft_batch_size": 3}
    features = {
        "KL, reuse and evaluation": {"beta": 0.1, "num_iterations": 2, "eval_file": eval_file},
        "LoRA and a warm-up": {"lora_r": 2, "beta": 0.1} | warm_up,
        "a warm-up and a moving reference": {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
        | warm_up,
        "episodes": {"env": helpers.function("ragged_env"), "max_turns": 3, "activation_checkpointing": True},
        "unequal work": {"reward": [helpers.function("first_prompt_only")], "shuffle_dataset": False},
        "no work": {"mask_truncated_completions": True, "max_completion_length": 1, "kernels": "plain"},
        "tied weights": {"model": str(helpers.write_model("tied", tie_word_embeddings=True)), "beta": 0.1},
    }
    return base | features[request.param]


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("KL, reuse and evaluation", 2),
        ("LoRA and a warm-up", 3),
        pytest.param("KL, reuse and evaluation", 3, marks=slow),
        pytest.param("a warm-up and a moving reference", 2, marks=slow),
        pytest.param("episodes", 2, marks=slow),
        pytest.param("unequal work", 3, marks=slow),
        pytest.param("no work", 3, marks=slow),
        pytest.param("tied weights", 3, marks=slow),
    ],
    indirect=["options"],
)
def test_sharded_ranks_reach_one_processs_weights_and_metrics(options, ranks):
    alone = run(options | on(1))
    sharded = run_on_ranks(ranks, options | on(ranks), fsdp=True)
    sharded.assert_equal_up_to_rounding(alone)
    for file in alone.path.glob("*/*.safetensors"):  # final/, adapter/ and the checkpoints
        theirs = load_file(sharded.path / file.relative_to(alone.path))
        close(theirs, load_file(file), equal_nan=True)  # in a stored batch, NaN means "not known"


@slow
def test_separate_samplers_get_the_gathered_weights(base, eval_file):
    base |= {"beta": 0.1, "eval_file": eval_file}
    sharded = run_on_ranks(3, base | on(2), fsdp=True, sampler_ranks=1)
    sharded.assert_equal_up_to_rounding(run(base | on(1)))


@slow
def test_a_built_in_task_with_lora_resumes_sharded():
    options = {
        "task": "sort",
        "sft_steps": 3,
        "lora_r": 2,
        "beta": 0.1,
        "dtype": "float64",
        "reward": [helpers.function("varied")],
        "eval_steps": 1,
        "num_generations_eval": 1,
    }
    options |= {"num_generations": 4, "lr_scheduler_type": "constant", "logging_steps": 1}
    run(options | on(1), output_dir="out", max_steps=1)
    resumed = run_on_ranks(2, {"output_dir": "out", "resume": True, "max_steps": 2, "fsdp": True})
    resumed.assert_equal_up_to_rounding(run(options | on(1), max_steps=2))


@pytest.mark.parametrize(
    "legs", [[(2, True), (1, False)], pytest.param([(1, False), (3, True), (2, True)], marks=slow)]
)
def test_a_run_resumes_with_or_without_it_on_any_number_of_ranks(base, legs):
    base |= {"lr_scheduler_type": "constant", "num_iterations": 2, "beta": 0.1}
    (ranks, fsdp), *later = legs
    run_on_ranks(ranks, base | on(ranks), output_dir="out", max_steps=1, fsdp=fsdp)
    for steps, (ranks, fsdp) in enumerate(later, 3):
        resumed = run_on_ranks(ranks, {"output_dir": "out", "resume": True}, max_steps=steps, fsdp=fsdp)
    resumed.assert_equal_up_to_rounding(run(base | on(1), max_steps=steps))


def look_inside(options):
    cfg = Config(**options)
    with join_ranks(cfg) as ranks:
        model, _ = open_model(cfg, None, ranks)
        assert model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16  # as in the file
        supervised.prepare(model, [], cfg, ranks)
        policy = grpo.Policy.of(model, cfg, ranks)
        reference, optimizer = policy.reference, policy.optimizer
        policy.clip_gradient()
        policy.update(0.1)
        for p, frozen in zip(model.parameters(), reference.parameters(), strict=True):
            for tensor in (p, p.grad, optimizer.state[p]["exp_avg"], frozen):
                assert (2 * tensor.to_local().numel(), tensor.dtype) == (p.numel(), torch.float32)
        assert model.uses_twins() and reference.uses_twins()
        assert ranks.for_sampling(model).layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


def test_each_of_two_ranks_holds_half_and_samples_in_the_compute_dtype(base):
    file = helpers.write_model("narrow") / "model.safetensors"
    save_file({name: x.bfloat16() for name, x in load_file(file).items()}, file)
    base |= {"model": "narrow", "dtype": "bfloat16", "beta": 0.1, "fsdp": True}
    assert [finish(process) for process in start_ranks(2, look_inside, base)] == [0, 0]


def test_a_bfloat16_sampler_never_holds_its_matrices_in_float32(base):
    file = helpers.write_model("narrow") / "model.safetensors"
    save_file({name: x.bfloat16() for name, x in load_file(file).items()}, file)
    cfg = Config(model="narrow", dtype="bfloat16", sampler_ranks=1)
    model, _ = open_model(cfg, None, Ranks(1, 2, samplers=1))
    assert model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    make_trainable(model, cfg, trains=False)
    assert model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert model.lm_head.weight.dtype == model.norm.weight.dtype == torch.float32


def command(options):
    sys.stdout = sys.stderr = Path(f"output{os.environ['RANK']}").open("w", encoding="utf-8")  # noqa: SIM115
    sys.exit(helpers.command(*flags(options)))


@slow
@pytest.mark.parametrize(
    ("fault", "statuses", "cause", "newest"),
    [
        ("raise", [2, 2], "raised ZeroDivisionError", "checkpoint-3"),
        ("signal", [2, 128 + signal.SIGTERM], "SIGTERM", "checkpoint-3"),
        ("kill", [2, -signal.SIGKILL], "rank 1 was killed", "checkpoint-2"),
    ],
)
def test_ranks_save_together_unless_one_is_killed(base, fault, statuses, cause, newest):
    Path("reward.py").write_text(
        "import os, signal\n"
        "def faulty(completion_ids, trainer_state, **_):\n"
        "    if os.path.exists('fault') and trainer_state.global_step == 3 and os.environ['RANK'] == '1':\n"
        "        faults = {'raise': lambda: 1 / 0, 'signal': lambda: signal.raise_signal(signal.SIGTERM)}\n"
        "        faults.get(open('fault').read(), lambda: signal.raise_signal(signal.SIGKILL))()\n"
        "    return [float(sum(ids) % 5) for ids in completion_ids]\n",
        "utf-8",
    )
    base |= {"reward": ["reward.py:faulty"], "save_steps": 2, "max_steps": 5}
    Path("fault").write_text(fault, "utf-8")
    processes = start_ranks(2, command, base | on(2) | {"fsdp": True, "output_dir": "out"})
    assert [finish(process) for process in processes] == statuses
    output = Path("output0").read_text("utf-8")
    assert cause in output and newest in output and "Traceback" not in output
    Path("fault").unlink()
    resumed = run_on_ranks(2, {"output_dir": "out", "resume": True})
    resumed.assert_equal_up_to_rounding(run(base | on(1)))


def test_what_cannot_be_sharded_is_refused_before_loading(base, vlm, monkeypatch):
    two = Ranks(0, 2, fsdp=True)
    with pytest.raises(UserError, match="--fsdp cannot shard a model that was passed"):
        open_model(Config(**base), load(base["model"], "float64"), two)
    monkeypatch.setattr("plaingrpo.models.opening.load_model", None)
    with pytest.raises(UserError, match="--fsdp does not work with a vision model"):
        open_model(Config(model=str(vlm)), None, two)


def test_in_one_process_it_says_that_it_shards_nothing(base, capsys):
    run(base, fsdp=True, max_steps=1)
    assert "--fsdp does nothing with one trainer" in capsys.readouterr().out


FREED_BUFFERS = """
import torch
from plaingrpo.ranks.sharding import _give_back_large_buffers

def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 / 2**20

_give_back_large_buffers()
torch.ones(2**22)  # once one of 16 MB is freed, glibc would keep smaller ones
buffers = [torch.ones(2**21) for _ in range(21)]  # of 8 MB
before = resident_megabytes()
del buffers[:20]
print(before - resident_megabytes())
"""


@slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_buffers_go_back_to_the_system():
    assert float(helpers.python("-c", FREED_BUFFERS).stdout) > 150


def join_beside_a_gpu(options):
    cfg = Config(**options)
    model, _ = open_model(cfg)
    torch.cuda.is_available = lambda: True  # in this child alone. There is none, so NCCL would fail
    with join_ranks(cfg) as ranks:
        ranks.send_weights(model, 0)
        assert torch.distributed.get_backend() == "gloo"
        assert ranks.gather(ranks.rank) == [0, 1]


def test_a_run_on_the_cpu_asks_for_no_nccl_though_there_is_a_gpu(base):
    options = base | {"device": "cpu", "sampler_ranks": 1}
    assert [finish(process) for process in start_ranks(2, join_beside_a_gpu, options)] == [0, 0]


def bytes_kept_for_backward(options):
    """Of a pass over a few tokens, in which whole matrices would outweigh the activations."""
    cfg = Config(**options)
    with join_ranks(cfg) as ranks:
        model, _ = open_model(cfg, None, ranks)
        supervised.prepare(model, [], cfg, ranks)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            hidden = model(torch.tensor([[1, 2]]))
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept}
        weights = sum(p.numel() for p in model.layers.parameters())
        assert sum(storages.values()) < 0.5 * weights  # a bfloat16 copy takes 2 bytes a weight
        hidden.sum().backward()


def test_in_bfloat16_no_rank_keeps_whole_matrices_for_backward(base):
    model = helpers.write_model("wide", hidden_size=128, intermediate_size=512)
    base |= {"model": str(model), "dtype": "bfloat16", "fsdp": True}
    assert [finish(process) for process in start_ranks(2, bytes_kept_for_backward, base)] == [0, 0]


@pytest.mark.parametrize("options", [{}, {"lora_r": 2, "beta": 0.1, "activation_checkpointing": True}])
def test_in_bfloat16_sharding_changes_only_the_rounding(base, options):
    base |= {"dtype": "bfloat16", "max_steps": 1, "per_device_train_batch_size": 4} | options
    whole = helpers.run_on_ranks(2, base)
    sharded = helpers.run_on_ranks(2, base, fsdp=True)
    for name in ("entropy", "grad_norm"):
        assert sharded.series(name) == pytest.approx(whole.series(name), rel=1e-5)


def fail_with_a_stuck_exchange(options):
    from plaingrpo.ranks import contact, sharding

    contact._LAST_EXCHANGE = 4
    sharding.Sharding.gathered_for_saving = lambda *_: time.sleep(1000)
    for _ in grpo.train(Config(**options)):
        break


def test_a_last_save_that_gets_no_answer_ends_the_run(base):
    base |= {"fsdp": True, "per_device_train_batch_size": 4, "output_dir": "out"}
    assert [finish(process) for process in start_ranks(2, fail_with_a_stuck_exchange, base)] == [2, 2]
