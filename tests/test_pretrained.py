"""Model folders and LoRA."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from plaingrpo import UserError
from plaingrpo.grpo import Config, Policy
from plaingrpo.models import load, make_trainable

import helpers
from helpers import close, open_model, plain_logps, run, write_model


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")
    return folder


@pytest.mark.parametrize(
    ("settings", "theta", "factor"),
    [
        ({}, 10000, None),
        ({"rope_theta": 5e5, "rope_scaling": None}, 5e5, None),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, 5e5, None),
        ({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}, 5e5, 2),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e5}}, 5e5, 2),
    ],
)
def test_rope_settings_are_found(settings, theta, factor):
    config = open_model(write_model("m", **settings)).config
    assert (config.rope_theta, (config.rope_scaling or {}).get("factor")) == (theta, factor)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "RoPE scaling 'yarn'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"intermediate_size": 5}, "does not fit config.json"),
        ({"num_hidden_layers": 1}, "layers.1.* does not fit config.json"),
        ({"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
    ],
)
def test_anything_else_is_refused_by_name(settings, cause):
    with pytest.raises(UserError, match=cause):
        open_model(edit_config(write_model("m"), **settings))


def test_settings_left_unset_just_work(base):
    unset = dict.fromkeys(["head_dim", "rope_scaling", "attention_bias", "sliding_window", "rms_norm_eps"])
    options = dict.fromkeys(["top_k", "temperature", "epsilon_high", "stop_strings", "chat_template_kwargs"])
    run(base | options, model=edit_config(write_model("m"), **unset)).assert_identical(run(base))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_shards_of_any_dtype(dtype):
    folder = write_model("m")
    weights = {name: x.to(dtype) for name, x in load_file(folder / "model.safetensors").items()}
    shard = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(weights)}
    for file in set(shard.values()):
        save_file({name: x for name, x in weights.items() if shard[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard}), "utf-8")
    (folder / "model.safetensors").unlink()
    expected = {name.removeprefix("model."): x.double() for name, x in weights.items()}
    close(dict(open_model(folder).state_dict()), expected, 0)


def test_pickles_and_damaged_weights_are_refused():
    weights = write_model("m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match="cannot read the weights"):
        open_model("m")
    weights.rename("m/pytorch_model.bin")
    with pytest.raises(UserError, match="never loaded"):
        open_model("m")


def test_a_tied_head_is_one_parameter_and_stays_tied(base):
    done = run(base, model=write_model("m", tie_word_embeddings=True))
    reopened = open_model(done.path / "final")
    assert "lm_head.weight" not in done.weights
    assert reopened.lm_head.weight is reopened.embed_tokens.weight


def test_final_lists_every_stop_id_that_training_used(base):
    template = helpers.TEMPLATE.replace("<|im_end|>", "<global-img>")
    (write_model("m", template=template) / "generation_config.json").unlink()
    chats = helpers.write_rows("chats.jsonl", [{"question": "Q"}] * 2)
    final = run(base, model="m", train_file=chats).path / "final"
    assert json.loads((final / "generation_config.json").read_text("utf-8"))["eos_token_id"] == [
        helpers.END,
        5,
    ]


def test_lora_trains_only_its_adapter_and_merges_it(base, model):
    done = run(base, lora_r=2, lora_alpha=6, lora_target_modules=["q_proj", "down_proj"], beta=0.1)
    adapter, start = (
        load_file(done.path / "adapter/adapter_model.safetensors"),
        load_file(model / "model.safetensors"),
    )
    assert len(adapter) == 2 * 2 * 2
    assert all(x.any() for x in adapter.values())
    for name, merged in done.weights.items():
        A, B = (adapter.get(f"base_model.model.{name[:-7]}.lora_{x}.weight") for x in "AB")
        close(merged, start[name].double() + (0 if A is None else 3 * B @ A))
    assert done.series("kl")[0] == 0 < done.series("kl")[1]


def test_the_lora_reference_is_the_same_weights_with_the_adapter_off(model):
    cfg, adapted = Config(lora_r=2, beta=0.1), load(model, "float64").model
    make_trainable(adapted, cfg)
    frozen = Policy.of(adapted, cfg).reference
    assert all(
        (p is q) != p.requires_grad for p, q in zip(adapted.parameters(), frozen.parameters(), strict=True)
    )
    for p in adapted.parameters():
        p.detach().add_(0.1 * p.requires_grad)
    policy, reference, start = (plain_logps(m, [11], [12]) for m in (adapted, frozen, open_model(model)))
    assert reference == start != policy
