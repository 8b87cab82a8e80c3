"""The same flags give the same update as TRL."""

import copy
import dataclasses
import itertools
import random
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from plaingrpo import UserError, core, grpo
from plaingrpo.config.options import declared
from plaingrpo.sampler import Completion, Sampling, sample

import helpers
from helpers import END, write_rows
from peer import distance, run_ours, run_trl

TOLERANCE = 1e-4
RNG = random.Random(0)
# Unequal lengths, with every fourth cut off. The pad id ends the others, and stands inside each chat prompt.
COMPLETIONS = [[RNG.randrange(10, 200) for _ in range(6)] for _ in range(23)]
COMPLETIONS = [ids if n % 4 == 3 else [*ids[: RNG.randrange(6)], END] for n, ids in enumerate(COMPLETIONS)]
ROWS = [{"prompt": [{"role": "user", "content": "ab" * n + "?"}]} for n in range(7)]
COMMON = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
COMMON |= {"max_completion_length": 6, "max_steps": 4, "learning_rate": 1e-2, "max_grad_norm": 0}
COMMON |= {"num_iterations": 2, "logging_steps": 1, "shuffle_dataset": False}
# Adam divides by |gradient| + epsilon. At 1e-8 it magnifies float32 noise in gradients that are nearly 0.
COMMON |= {"adam_epsilon": 1e-6}
CASES = [
    {"num_iterations": 1, "adam_epsilon": 1e-8},
    *({"loss_type": name, "beta": 0.1} for name in ("grpo", "dapo", "dr_grpo", "bnpo", "cispo")),
    {"loss_type": "cispo", "epsilon_high": 1.1},
    {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.1},
    {"loss_type": "cispo", "importance_sampling_level": "sequence", "epsilon_high": 1.05},
    {"epsilon": 0.1, "epsilon_high": 0.28},
    {"delta": 1.02, "epsilon_high": 0.01},
    {"scale_rewards": "batch"},
    {"scale_rewards": "none", "reward_weights": [2.0, -0.5]},
    *({"mask_truncated_completions": True, "loss_type": name} for name in ("dapo", "grpo", "bnpo")),
    {"temperature": 0.7, "beta": 0.1},
    {"beta": 0.5, "use_bias_correction_kl": False},
    {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.3},
    {"adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.3},
    {"max_grad_norm": 0.1, "adam_epsilon": 1e-3},
    {"lr_scheduler_type": "cosine", "warmup_steps": 1},
    {"lr_scheduler_type": "linear", "warmup_steps": 0.3},
    {"lr_scheduler_type": "constant"},
    {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2},
    {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "loss_type": "bnpo"},
    {"steps_per_generation": 4, "num_iterations": 1},
    {"generation_batch_size": 12, "loss_type": "grpo"},
    {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "num_iterations": 1},
    {"steps_per_generation": 3, "loss_type": "bnpo"},
    {"steps_per_generation": 1, "num_iterations": 3, "gradient_accumulation_steps": 4, "max_steps": 7},
    {"max_steps": -1, "num_train_epochs": 1.5, "num_iterations": 1, "shuffle_dataset": True, "seed": 3},
    {"logging_steps": 2},
    {"loss_type": "sapo", "beta": 0.1},
    {
        "loss_type": "sapo",
        "importance_sampling_level": "sequence",
        "sapo_temperature_pos": 2.0,
        "sapo_temperature_neg": 3.0,
    },
    {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2.0, -0.5]},
    # TRL takes the entropy's mean in each micro-batch, so the two agree when an update has only one.
    {"entropy_coef": 0.05, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 4e-3}, "warmup_steps": 1},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.3}},
]
# TRL takes the token metrics as a mean of micro-batch means, so they are compared on whole batches only.
PER_UPDATE = "loss grad_norm learning_rate reward reward_std frac_reward_zero_std num_tokens".split()
PER_TOKEN = ("entropy", "kl", "clip_ratio/", "cispo_clip_ratio")


def first(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else ids[0] % 7 / 3 for ids in completion_ids]


def second(completion_ids, **_):
    return [None if ids[0] % 10 == 0 else float(len(ids) % 2) for ids in completion_ids]


def both(model, rows, completions, options, monkeypatch, stops=(END,)):
    """Only the choice of tokens is fixed: each side renders, scores and weighs them by itself."""
    theirs, feed = (
        run_trl(model, rows, completions, [first, second], options, monkeypatch),
        itertools.cycle(completions),
    )

    def fixed(model, prompts, seeds, how):
        return [
            Completion(p, ids := next(feed), [0.0] * len(ids), "stop" if ids[-1] in stops else "length")
            for p in prompts
        ]

    monkeypatch.setattr(core, "sample", fixed)
    ours = run_ours(
        options | {"model": model, "train_file": write_rows("rows.jsonl", rows), "reward": [first, second]},
        monkeypatch,
    )
    assert [line["prompt_ids"] for line in ours.folder.rollouts] == theirs.prompts
    return ours, theirs


def assert_same_updates(ours, theirs, model, names=PER_UPDATE):
    errors = [distance(*pair) for pair in zip(ours.grads, theirs.grads, strict=True)]
    errors.append(distance(ours.weights, theirs.weights, load_file(Path(model, "model.safetensors"))))
    print(f"largest relative error: gradients {max(errors[:-1]):.1e}, weight change {errors[-1]:.1e}")
    assert max(errors) < TOLERANCE
    for mine, other in zip(ours.records, theirs.records, strict=True):
        for name in (name for name in other if name.startswith((*names, "rewards/", "completions/"))):
            assert mine[name] == pytest.approx(other[name], rel=TOLERANCE, abs=1e-6), name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_option(model, case, monkeypatch):
    options = COMMON | case
    ours, theirs = both(model, ROWS, COMPLETIONS, options, monkeypatch)
    assert_same_updates(ours, theirs, model)
    if "beta" in case:
        assert max(record["kl"] for record in theirs.records) > 1e-3
    reused = options["num_iterations"] > 1 or options.get("steps_per_generation") == 4
    if reused and (options.get("loss_type") not in ("cispo", "sapo") or "epsilon_high" in case):
        assert any(r.get("clip_ratio/region_mean") or r.get("cispo_clip_ratio") for r in theirs.records)


@pytest.mark.parametrize(
    "case",
    [{}, {"importance_sampling_level": "sequence"}, {"loss_type": "cispo", "epsilon_high": 1.1}],
    ids=str,
)
def test_the_token_metrics(model, case, monkeypatch):
    options = (
        COMMON | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "beta": 0.1} | case
    )
    assert_same_updates(
        *both(model, ROWS, COMPLETIONS, options, monkeypatch), model, [*PER_UPDATE, *PER_TOKEN]
    )


@pytest.mark.parametrize(
    "how", [{"min_p": 0.3}, {"min_p": 0.2, "temperature": 0.7, "top_k": 40, "top_p": 0.8}], ids=str
)
def test_samples_come_from_the_distribution_that_trl_draws_from(model, how):
    settings = GRPOConfig("trl", use_cpu=True, bf16=False, report_to="none", max_completion_length=1, **how)
    trainer, prompt = GRPOTrainer(str(model), first, settings, Dataset.from_list(ROWS)), [20, 21, 22]
    config = copy.deepcopy(trainer.generation_config)
    config.update(output_scores=True, return_dict_in_generate=True)
    expected = (
        trainer.model.generate(torch.tensor([prompt]), generation_config=config).scores[0][0].log_softmax(0)
    )
    drawn = sample(
        helpers.open_model(model),
        [prompt] * 2000,
        range(2000),
        Sampling(max_new_tokens=1, batch_size=2000, **how),
    )
    assert {c.ids[0] for c in drawn} == set(expected.isfinite().nonzero()[:, 0].tolist())
    assert all(abs(c.logps[0] - expected[c.ids[0]]) < 1e-5 for c in drawn)


def test_shared_flags_have_trls_defaults():
    theirs = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    different = {
        name
        for name, option in declared(grpo.Config).items()
        if theirs.get(name, option.default) != option.default
    }
    assert not theirs["fsdp"] and not grpo.Config.fsdp  # off in both, but TRL writes that as None
    on_purpose = {
        "activation_checkpointing",
        "disable_tqdm",
        "report_to",
        "vllm_importance_sampling_correction",
    }
    assert different - {"fsdp"} == on_purpose
    assert len(theirs.keys() & declared(grpo.Config).keys()) > 40


def test_one_step_on_smollm2(download, monkeypatch):
    model = download("SmolLM2-135M-Instruct")
    rows = [{"prompt": [{"role": "user", "content": "What is 12 + 30?"}]}]
    completions = [[36, 34, 2], [504, 2988, 314, 216, 36, 34], [37, 2], [339, 536, 441, 699, 2]]
    # Adam's first step is the sign of the gradient, so its epsilon must lie above float32 noise.
    options = COMMON | {
        "gradient_accumulation_steps": 1,
        "num_iterations": 1,
        "max_steps": 1,
        "adam_epsilon": 1e-3,
    }
    assert_same_updates(*both(model, rows, completions, options, monkeypatch), model)


def test_one_replayed_step_with_images(monkeypatch):
    model = helpers.write_model("vlm", vision=True)
    rows, names = [], [["a.png"], ["b.png", "a.png"]]
    for seed, (name, size) in enumerate({"a.png": (20, 12), "b.png": (9, 30)}.items()):
        helpers.noise_image(size, seed).save(name)
    for images in names:
        rows.append(
            {"prompt": [{"role": "user", "content": "Look"}], "images": [Image.open(name) for name in images]}
        )
    options = COMMON | {"num_iterations": 1, "max_steps": 1, "adam_epsilon": 1e-3}
    theirs = run_trl(model, rows, COMPLETIONS, [first], options, monkeypatch)

    options |= {"model": model, "image_splitting": True, "train_vision_tower": True}
    data = write_rows(
        "rows.jsonl", [row | {"images": images} for row, images in zip(rows, names, strict=True)]
    )
    groups = helpers.run(options, train_file=data, reward=first, output_dir="sampled").rollouts
    assert [line["prompt_ids"] for line in groups] == theirs.prompts
    for n, line in enumerate(groups):
        ids = COMPLETIONS[4 * n : 4 * n + 4]
        line |= {"completion_ids": ids, "rewards": first(ids), "logps": None, "finish_reasons": None}
    ours = run_ours(options | {"replay": write_rows("sampled/replay.jsonl", groups)}, monkeypatch)
    for record in theirs.records:  # a replay does not know which function gave its rewards
        del record["rewards/first/mean"], record["rewards/first/std"]
    assert_same_updates(ours, theirs, model)


def test_trls_own_objects_are_taken_or_explained(base):
    with pytest.raises(UserError, match="Config, not a GRPOConfig"):
        grpo.evaluate(GRPOConfig("trl", use_cpu=True, bf16=False))
    with pytest.raises(UserError, match=r"plaingrpo\.models\.load"):
        list(grpo.train(grpo.Config(**base), model=AutoModelForCausalLM.from_pretrained(base["model"])))
    rows = Dataset.from_list(helpers.lines(base["train_file"]))
    list(grpo.train(grpo.Config(**base | {"train_file": None}, output_dir="out"), train_dataset=rows))
    helpers.Folder("out").assert_identical(helpers.run(base))
