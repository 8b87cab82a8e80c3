"""An adapter as the model to start from."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from plaingrpo import UserError
from plaingrpo.grpo import Config
from plaingrpo.journal import load_checkpoint
from plaingrpo.models import load
from plaingrpo.models.lora import refuse_frozen_twins

from helpers import END, ROOT, close, run, write_model

IDS = torch.tensor([[5, 20, 31, 44]])


def hidden(loaded):
    return loaded.model(IDS)


@pytest.fixture
def first(base):
    template = ROOT / "examples/calculator.jinja"
    return run(base, lora_r=2, lora_target_modules=["q_proj", "up_proj"], chat_template_path=template).path


def test_an_adapter_loads_as_the_model_that_it_was(first):
    loaded = load(first / "adapter", "float64")
    close(hidden(loaded), hidden(load(first / "final", "float64")))
    assert all((".lora_" in name) == p.requires_grad for name, p in loaded.model.named_parameters())
    assert "Tools:" in loaded.chat.template.text


def test_it_trains_on_with_itself_as_the_reference(base, first):
    base |= {"model": str(first / "adapter"), "beta": 0.1, "lr_scheduler_type": "constant"}
    second = run(base)
    assert second.series("kl")[0] == 0 < second.series("kl")[1]
    configs = [
        json.loads((x / "adapter/adapter_config.json").read_text("utf-8")) for x in (first, second.path)
    ]
    assert configs[0] == configs[1]
    for loaded in (load(second.path / "adapter", "float64"), load_checkpoint(second.path)):
        close(hidden(loaded), hidden(load(second.path / "final", "float64")))
    run(base, max_steps=1, output_dir="out", lora_r=2)
    run({"output_dir": "out", "resume": True, "max_steps": 3}).assert_identical(second)
    with pytest.raises(UserError, match="other settings"):
        run(base, lora_r=4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_alpha": 0}, "lora_alpha"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"r": 3}, "fits no projection"),
        ({"base_model_name_or_path": "/gone/model"}, "base model"),
    ],
)
def test_an_adapter_that_we_would_misread_is_refused(first, change, cause):
    file = Path(first, "adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | change), "utf-8")
    with pytest.raises(UserError, match=cause):
        load(file.parent)


def test_a_rank_that_is_written_with_a_point_is_that_rank(first):
    file = first / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | {"r": 2.0}), "utf-8")
    close(hidden(load(file.parent, "float64")), hidden(load(first / "final", "float64")))


def scale_weights(adapter, factor, matrix="lora_"):
    file = Path(adapter, "adapter_model.safetensors")
    save_file({name: x * (factor if matrix in name else 1) for name, x in load_file(file).items()}, file)


@pytest.mark.parametrize("factor", [0, torch.nan])
def test_an_adapter_that_cannot_learn_is_refused(first, factor):
    scale_weights(first / "adapter", factor)
    with pytest.raises(UserError, match="cannot learn"):
        load(first / "adapter")


def test_a_trained_adapter_inside_a_model_folder_is_never_passed_over(base, first):
    folder = write_model("m")
    before = run(base, model="m", max_steps=1, output_dir="before").path
    inner = shutil.copytree(first / "adapter", folder / "lora_adapter")
    with pytest.raises(UserError, match="lora_adapter"):
        load(folder)
    run({"output_dir": "before", "resume": True, "max_steps": 2})
    load_checkpoint(before)

    config = inner / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text("utf-8")) | {"base_model_name_or_path": None}), "utf-8"
    )
    close(hidden(load(inner, "float64")), hidden(load(first / "final", "float64")))
    scale_weights(inner, 0, "lora_B")
    close(hidden(load(folder)), hidden(load(base["model"])))


def test_nor_is_a_model_beside_an_adapter(first):
    shutil.copytree(first / "final", first / "adapter", dirs_exist_ok=True)
    with pytest.raises(UserError, match="both a model"):
        load(first / "adapter")


def test_an_adapter_knows_when_its_base_is_replaced(base):
    adapter = run(base, model=str(write_model("m")), lora_r=2, max_steps=1).path / "adapter"
    write_model("m", initializer_range=0.1)
    with pytest.raises(UserError, match="replaced"):
        load(adapter)
    (adapter / "base_weights.json").unlink()
    load(adapter)


def test_lora_does_not_teach_an_ending_that_its_frozen_head_cannot_single_out(model):
    policy, chat = load(model)
    examples = [{"input_ids": [1, 20, END], "completion_mask": [0, 1, 1]}]
    head = policy.lm_head.weight.detach()
    head[7] = head[1]  # only in the prompt
    head[5] = 1.01 * head[END]
    refuse_frozen_twins(policy, chat, Config(), examples)  # the head trains
    with pytest.raises(UserError, match=r"LoRA cannot teach <\|im_end\|>"):
        refuse_frozen_twins(policy, chat, Config(lora_r=2), examples)
    head[5] = -head[END]
    refuse_frozen_twins(policy, chat, Config(lora_r=2), examples)
