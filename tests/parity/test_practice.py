"""Recipes, demonstrations, adapters, tools and trackers, each against the library that people come from."""

import dataclasses
import json
from pathlib import Path
from typing import Literal

import peft
import pytest
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema
from trl.scripts.grpo import GRPOScriptArguments

from plaingrpo.chat.source import read_source
from plaingrpo.config.options import declared
from plaingrpo.config.trl import TABLE, translate, without_idle
from plaingrpo.episodes.tool_schemas import schema
from plaingrpo.episodes.tools import Toolbox
from plaingrpo.grpo import Config
from plaingrpo.models import Chat, load
from plaingrpo.models.hub import model_folder

import helpers
from helpers import run, write_rows
from peer import distance


def test_every_option_of_trl_is_ours_or_in_the_table_and_its_default_is_accepted():
    fields = [
        x for kind in (trl.GRPOConfig, trl.ModelConfig, GRPOScriptArguments) for x in dataclasses.fields(kind)
    ]
    theirs = {x.name: x.default for x in fields if x.init and x.name not in declared(Config)}
    assert not theirs.keys() - TABLE.keys()
    given = {name: x for name, x in theirs.items() if x is not dataclasses.MISSING} | {"dataset_name": "a/b"}
    given = without_idle(given, given, is_for_trl=True)
    assert translate(given, given, {}).faults == []


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_supervised_step_equals_the_sft_trainers(model, is_chat):
    rows = [{"prompt": "ab" * n + "?", "completion": "yes" * (5 - n)} for n in range(5)]
    if is_chat:
        roles = {"prompt": "user", "completion": "assistant"}
        rows = [{key: [{"role": roles[key], "content": x}] for key, x in row.items()} for row in rows]
    # Adam's first step is the sign of the gradient, unless its epsilon is large.
    shared = {
        "per_device_train_batch_size": 2,
        "adam_epsilon": 1e-2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
    }
    arguments = {"max_steps": 1, "gradient_accumulation_steps": 3, "learning_rate": 1e-2, "logging_steps": 1}
    arguments |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    theirs.get_input_embeddings().padding_idx = None  # we give the pad token its true gradient
    trainer = trl.SFTTrainer(
        theirs, trl.SFTConfig("trl", **shared | arguments), train_dataset=Dataset.from_list(rows)
    )
    loss = trainer.train().training_loss

    file = write_rows("sft.jsonl", rows)
    ours = run(shared, model=str(model), sft_file=file, sft_steps=1, sft_learning_rate=1e-2, max_steps=0)
    assert helpers.lines(ours.path / "warm-up.jsonl")[0]["loss"] == pytest.approx(loss, rel=1e-5)
    start = load_file(model / "model.safetensors")
    moves = [{name: x[name] - start[name] for name in start} for x in (ours.weights, theirs.state_dict())]
    assert distance(*moves) < 1e-4


@pytest.mark.parametrize("more", [{}, {"use_rslora": True, "layers_to_transform": [1], "lora_dropout": 0.1}])
def test_pefts_adapter_trains_on_and_opens_there_again(base, more):
    def assert_same(theirs, folder):
        ours, ids = load(folder).model, torch.tensor([[5, 20, 31, 44]])
        torch.testing.assert_close(ours.lm_head(ours(ids)), theirs.eval()(ids).logits, atol=1e-5, rtol=0)

    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **more)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base["model"]), config)
    theirs.save_pretrained("theirs")
    assert_same(theirs, "theirs")
    folder = run(base, model="theirs", dtype="float32").path
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter"), folder / "final")


def search(words: list[str], limit: int | None = None, how: Literal["all", "any"] = "all") -> dict[str, int]:
    """Finds pages.

    It counts the hits.

    Args:
        words: What to look
            for.
        limit: At most so many.
        how: Whether all must occur.

    Returns:
        The hits on each page.
    """
    return {}


def test_tools_are_shown_and_answered_as_in_transformers_with_smollm3s_template():
    assert schema(search) == get_json_schema(search)
    folder = model_folder("HuggingFaceTB/SmolLM3-3B", weights=False)
    chat, messages = Chat(read_source("SmolLM3", folder)), [{"role": "user", "content": "Find cats"}]
    box, tokenizer = Toolbox([search]), AutoTokenizer.from_pretrained(folder)
    chat = chat.with_tools(box.schemas)
    options = {"tools": [search], "add_generation_prompt": True, "tokenize": False}
    assert chat.decode(chat.encode(messages), True) == tokenizer.apply_chat_template(messages, **options)
    text = '<tool_call>\n{"name": "search", "arguments": {"words": ["cat"]}}\n</tool_call>'
    ids = chat.tokenize(text + "<|im_end|>")
    results, failed = box.answer(chat.decode(ids))
    whole = tokenizer.apply_chat_template(
        [*messages, {"role": "assistant", "content": text}, *results], **options
    )
    assert failed == [0] and whole.endswith(chat.decode(ids + chat.bridge(ids[-1], results, True), True))


def test_the_trackers_get_every_record_also_after_a_resume(base, eval_file):
    base |= {"eval_file": eval_file, "report_to": ["tensorboard", "wandb"], "lr_scheduler_type": "constant"}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for options in (base | {"max_steps": 2}, {"resume": True, "max_steps": 3}):
        done = helpers.python(
            helpers.ROOT / "grpo.py", *helpers.flags(options), "--output_dir", "out", **offline
        )
        assert done.returncode == 0, done.stderr
    board, folder = EventAccumulator("out/tensorboard").Reload(), helpers.Folder("out")
    for tag, name in {"train/reward": "reward", "eval/reward": "eval_reward"}.items():
        assert [x.value for x in board.Scalars(tag)] == pytest.approx(folder.series(name))
    files = list(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{Path('out/wandb-id').read_text('utf-8')}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    assert all(json.dumps(x).encode() in logged for x in folder.series("grad_norm"))
