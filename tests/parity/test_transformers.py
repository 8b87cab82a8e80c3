"""Our models, tokenisation and saved folders against transformers and peft."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from plaingrpo import models
from plaingrpo.audit import assert_matches, load_cases
from plaingrpo.data.loader import Loader
from plaingrpo.grpo import Config
from plaingrpo.model import stored_name
from plaingrpo.sampler import Sampling, sample

import helpers
from helpers import close, gradients, open_model, run, write_rows
from peer import distance

SIZES = {"vocab_size": helpers.VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 2, "eos_token_id": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "linear": ("Llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 12}),
    "mistral": ("Mistral", {"sliding_window": None, "head_dim": 12}),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2, "bos_token_id": 0}),
}
IDS = torch.randint(0, 200, (2, 40), generator=torch.Generator().manual_seed(0)).index_fill(
    1, torch.tensor([5]), 2
)


def assert_same_logits_and_gradients(ours, theirs, ids, our_images=None, their_images=None):
    """Within float32 rounding: 1e-4 of the whole, as for TRL."""
    theirs.get_input_embeddings().padding_idx = None  # we give the pad token its true gradient
    logits = [ours.lm_head(ours(ids, **our_images or {})), theirs(input_ids=ids, **their_images or {}).logits]
    assert distance({"": logits[0].detach()}, {"": logits[1].detach()}) < 1e-5
    losses = [x[:, -9:-1].log_softmax(2).gather(2, ids[:, -8:, None]).sum() for x in logits]
    if losses[0].requires_grad:
        mine = {stored_name(ours, name): x for name, x in gradients(ours, losses[0]).items()}
        assert distance(mine, gradients(theirs, losses[1])) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_checkpoints_that_transformers_saves_train_and_open_again(base, name):
    family, changes = CONFIGS[name]
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SIZES | changes))
    for p in made.parameters():
        p.detach().normal_(p.dim() == 1, 0.2)
    made.to(torch.bfloat16).save_pretrained("saved", max_shard_size="20KB")
    AutoTokenizer.from_pretrained(base["model"]).save_pretrained("saved")
    assert Path("saved/model.safetensors.index.json").exists() and Path("saved/chat_template.jinja").exists()
    theirs = AutoModelForCausalLM.from_pretrained("saved", dtype=torch.float32)
    assert_same_logits_and_gradients(open_model("saved", torch.float32), theirs, IDS)

    final = run(base, model="saved", dtype="float32").path / "final"
    theirs, loading = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert theirs.dtype == torch.float32 and not any(loading.values())
    assert_same_logits_and_gradients(open_model(final, torch.float32), theirs, IDS)
    assert AutoTokenizer.from_pretrained(final).chat_template == helpers.TEMPLATE


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"])
def test_smollm2(download, name):
    folder, chat = download(name), [{"role": "user", "content": "What is 12 + 345? Café 🙂"}]
    ids = list(helpers.load_data(folder, write_rows("rows.jsonl", [{"prompt": chat}]))[0].ids)
    assert (
        ids
        == AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)[
            "input_ids"
        ]
    )
    ours, theirs = (
        open_model(folder, torch.float32),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    with torch.set_grad_enabled("135M" in name):
        assert_same_logits_and_gradients(ours, theirs, torch.tensor([ids]))
    [greedy] = sample(ours, [ids], [0], Sampling(max_new_tokens=12, temperature=0, stop_ids={2}))
    assert (
        ids + greedy.ids
        == theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0].tolist()
    )


def test_transformers_opens_a_trained_smollm2(download):
    rows = write_rows("rows.jsonl", [{"question": "Hello?"}])
    options = {
        "num_generations": 2,
        "per_device_train_batch_size": 2,
        "max_completion_length": 4,
        "max_steps": 1,
    }
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    final = (
        run(options, model=model, train_file=rows, reward=lambda **_: [0, 1], learning_rate=1e-4).path
        / "final"
    )
    with torch.no_grad():
        assert_same_logits_and_gradients(
            open_model(final, torch.float32), AutoModelForCausalLM.from_pretrained(final), IDS
        )
    assert (
        AutoTokenizer.from_pretrained(final).chat_template
        == AutoTokenizer.from_pretrained(model).chat_template
    )


@pytest.mark.parametrize("kind", ["base", "pictures"])
def test_peft_opens_the_adapter(kind, request):
    options = request.getfixturevalue(kind)
    folder = run(options, lora_r=2, lora_alpha=5, dtype="float32").path
    auto = AutoModelForCausalLM if kind == "base" else AutoModelForImageTextToText
    start, merged = auto.from_pretrained(options["model"]), auto.from_pretrained(folder / "final")
    before, after = (model(input_ids=IDS + 10).logits for model in (start, merged))
    close(peft.PeftModel.from_pretrained(start, folder / "adapter")(input_ids=IDS + 10).logits, after, 1e-4)
    assert (before - after).abs().max() > 0.1


@pytest.mark.parametrize("task", ["sort", "shapes"])
def test_transformers_opens_a_built_in_model(task):
    final = run({"task": task, "max_steps": 1, "sft_steps": 2}).path / "final"
    theirs = (AutoModelForCausalLM if task == "sort" else AutoModelForImageTextToText).from_pretrained(final)
    with torch.no_grad():
        assert_same_logits_and_gradients(open_model(final, torch.float32), theirs, IDS % 8 + 4)
    assert task != "sort" or AutoTokenizer.from_pretrained(final)("3141=")["input_ids"] == [6, 4, 7, 4, 2]


def vision_inputs(folder, sizes, splitting):
    """Our model and inputs, and the processor's, which must hold the same pixels and ids."""
    images = [helpers.noise_image(size, seed) for seed, size in enumerate(sizes)]
    for n, image in enumerate(images):
        image.save(f"{n}.png")
    chat = [
        {
            "role": "user",
            "content": [*({"type": "image"} for _ in images), {"type": "text", "text": "What is it?"}],
        }
    ]
    ours, our_chat = models.open_model(cfg := Config(model=folder, image_splitting=splitting))
    data = Loader(cfg, our_chat).file(
        write_rows(
            "rows.jsonl", [{"question": "What is it?", "images": [f"{n}.png" for n in range(len(sizes))]}]
        )
    )
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = dict(processor(text=text, images=[images], do_image_splitting=splitting, return_tensors="pt"))
    ids = inputs.pop("input_ids")
    assert ids.tolist() == [list(data[0].ids)]
    close(data.pixels(0)["pixel_values"], inputs["pixel_values"][0], 0)
    return ours, ids, data.images([0]), inputs


@pytest.mark.parametrize("splitting", [False, True])
def test_a_tiny_vision_model_and_its_final_folder(pictures, splitting):
    final = run(pictures, dtype="float32", train_vision_tower=True).path / "final"
    ours, ids, *images = vision_inputs(final, [(20, 12), (9, 30), (7, 7)], splitting)
    theirs, loading = AutoModelForImageTextToText.from_pretrained(final, output_loading_info=True)
    assert not any(loading.values())
    assert_same_logits_and_gradients(ours, theirs, ids, *images)


@pytest.mark.parametrize(("splitting", "size"), [(False, (333, 500)), (True, (900, 101))])
def test_smolvlm(download, splitting, size):
    """A wide image splits into five tiles. For those the tower is frozen, to save minutes."""
    folder = download("SmolVLM-256M-Instruct")
    vision_inputs(folder, [(640, 427), (31, 31), (100, 2300)], splitting)
    ours, ids, *images = vision_inputs(folder, [size], splitting)
    theirs = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for tower in (ours.vision.vision_model, theirs.model.vision_model):
        tower.requires_grad_(not splitting)
    assert_same_logits_and_gradients(ours, theirs, ids, *images)


def test_the_golden_model_gives_its_log_probs_in_transformers():
    folder = helpers.ROOT / "tests/stored/golden-1"
    [case, *_], model = load_cases(folder), AutoModelForCausalLM.from_pretrained(folder / "model")
    ids, mask = (
        torch.cat([torch.tensor(case[f"{part}_{kind}"]) for part in ("prompt", "completion")], 1)
        for kind in ("ids", "mask")
    )
    logits = model(ids, attention_mask=mask).logits[:, -6:-1]
    assert_matches(case, "logps", logits.log_softmax(2).gather(2, ids[:, -5:, None])[..., 0], tolerance=1e-5)


def listed(start, *tokens, **flags):
    usual = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized", "special"], False)
    return {"added_tokens_decoder": {n: usual | flags | {"content": x} for n, x in enumerate(tokens, start)}}


NEW = helpers.VOCABULARY


@pytest.mark.parametrize(
    ("config", "files"),
    [
        (listed(NEW, "<a>", "<b>"), {}),
        (listed(NEW + 3, "<b>", "<a>", special=True), {}),
        (listed(NEW, "<a>", lstrip=True, rstrip=True), {}),
        (listed(helpers.END, "<|im_end|>", rstrip=True, special=True), {}),
        (listed(NEW, "<b>") | {"additional_special_tokens": ["<a>", "<b>"]}, {}),
        (listed(NEW, "<b>"), {"added_tokens.json": {"<a>": NEW + 1}}),
        ({"pad_token": "<a>", "unk_token": "<b>"}, {}),
        ({"extra_special_tokens": ["<b>", "<a>"]}, {}),
        ({"extra_special_tokens": {"my_token": "<a>"}}, {}),
        ({}, {"added_tokens.json": {"<a>": NEW + 1, "<b>": NEW, "<|im_end|>": helpers.END}}),
        ({}, {"special_tokens_map.json": {"additional_special_tokens": ["<b>", "<a>"]}}),
        ({}, {"special_tokens_map.json": {"pad_token": {"content": "<a>", "lstrip": True}}}),
    ],
)
def test_tokens_that_only_a_config_lists(config, files):
    file = helpers.write_model("m", files=files) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | config), "utf-8")
    ours = models.load("m").chat
    theirs = AutoTokenizer.from_pretrained("m")
    text = "x <a> y<b> <|im_end|> z"
    ids = theirs.encode(text, add_special_tokens=False)
    assert ours.encode(text) == ids
    assert ours.decode(ids, special=True) == theirs.decode(ids)
    assert ours.tokenizer.special == {n for n, x in theirs.added_tokens_decoder.items() if x.special}
