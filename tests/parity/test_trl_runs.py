"""The real TRL replays the golden runs, and `plaingrpo diff` compares it with them."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from plaingrpo import audit

from diffing import diff, parting
from helpers import lines, write_rows

SAME_NAME = """
    max_steps num_generations per_device_train_batch_size max_completion_length num_iterations
    loss_type beta use_bias_correction_kl learning_rate warmup_steps weight_decay logging_steps save_steps
    temperature gradient_accumulation_steps
""".split()


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    audit.export(folder)
    return folder / "runs"


def as_one_completion(group, n):
    """An episode's ids after its first prompt, and a mask that is 1 where the model wrote them."""
    ids = list(group["completion_ids"][n])
    mask = [1] * len(ids)
    for turn in group["later_turns"][n] if "later_turns" in group else []:
        ids += turn["message_ids"] + turn["ids"]
        mask += [0] * len(turn["message_ids"]) + [1] * len(turn["ids"])
    return ids, mask


def train_trl(run, **changes):
    """Returns TRL's output folder, which then holds its checkpoints and a metrics.jsonl."""
    config = json.loads((run / "config.json").read_text("utf-8"))
    groups = lines(run / "rollouts.jsonl")

    def replay(prompts, trainer):
        batch = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "stored": [], "logprobs": None}
        for group in groups:
            if group["step"] == trainer.state.global_step:
                for n, reward in enumerate(group["rewards"]):
                    ids, mask = as_one_completion(group, n)
                    batch["prompt_ids"].append(group["prompt_ids"])
                    batch["completion_ids"].append(ids)
                    batch["env_mask"].append(mask)
                    batch["stored"].append(reward)
        return batch

    def stored_reward(stored, **_):
        return stored

    model = AutoModelForCausalLM.from_pretrained(run / "start", dtype="float32")
    if config["lora_r"]:
        model = PeftModel.from_pretrained(model, run / "start/adapter", is_trainable=True)
    options = {name: config[name] for name in SAME_NAME} | changes
    args = GRPOConfig("trl", use_cpu=True, bf16=False, report_to="none", disable_tqdm=True, **options)
    prompts = Dataset.from_list([{"prompt": group["prompt"]} for group in groups])
    tokenizer = AutoTokenizer.from_pretrained(run / "start")
    trainer = GRPOTrainer(
        model, stored_reward, args, prompts, processing_class=tokenizer, rollout_func=replay
    )
    trainer.train()
    write_rows("trl/metrics.jsonl", trainer.state.log_history)
    return Path("trl")


@pytest.mark.parametrize("name", ["defaults", "paper", "episodes", "hard"])
def test_trl_follows_the_golden_run(golden, name):
    result = diff(golden / name, train_trl(golden / name))
    assert result["ok"], result
    assert result["updates"] == 20, result
    assert result["tolerance"] < 1e-3
    lacking = [words.partition(":")[0] for words in result["not_compared"]]
    assert lacking == ["prompts", "advantages"]


@pytest.mark.parametrize(
    ("name", "change", "step", "stage"),
    [
        ("defaults", {"adam_beta2": 0.95}, 2, "weights"),
        ("episodes", {"adam_beta1": 0.0, "adam_beta2": 0.0}, 2, "weights"),
        ("hard", {"temperature": 1.0}, 1, "gradient norm"),
        ("paper", {"warmup_steps": 4}, 2, "learning rate"),
        ("paper", {"sync_ref_model": True, "ref_model_sync_steps": 4}, 5, "loss"),
    ],
)
def test_another_option_in_trl_is_found_where_it_first_acts(golden, name, change, step, stage):
    assert parting(golden / name, train_trl(golden / name, **change)) == (step, stage)


def test_trls_sparse_log_agrees(golden):
    result = diff(golden / "paper", train_trl(golden / "paper", logging_steps=5, save_steps=20))
    assert result["ok"], result
    assert result["updates"] == 20, result
