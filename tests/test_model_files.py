"""A model's folder or hub name: its fingerprint, its config, its tokens, and what is saved into it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from plaingrpo import UserError
from plaingrpo.checkpoints.model_folders import newest_state
from plaingrpo.grpo import Config, train
from plaingrpo.journal import load_checkpoint
from plaingrpo.models import load, save

from helpers import VOCABULARY, close, command, flags, run, tokenizer, write_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def edited(name, **changes):
    path = write_model(name) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")
    return name


def old_fingerprint(folder):
    """As some stored runs hold it: of every small file that was there, and then the weights."""
    small = [path for path in sorted(Path(folder).iterdir()) if path.suffix != ".safetensors"]
    weights = hashlib.sha256(Path(folder, "model.safetensors").read_bytes()).hexdigest()
    return hashlib.sha256(b"".join(path.read_bytes() for path in small) + weights.encode()).hexdigest()


def test_only_the_files_that_are_read_have_a_fingerprint():
    folder = write_model("m", files={"vocab.json": {"a": 0}})
    new, old = load(folder).chat.source.fingerprint(), old_fingerprint(folder)
    for name in ("merges.txt", "added_tokens.json", "preprocessor_config.json"):
        (folder / name).write_text("{}", "utf-8")
        source = load(folder).chat.source
        assert source.fingerprint() == new != old
        assert all(map(source.has_fingerprint, (new, old, old_fingerprint(folder))))

    (folder / "generation_config.json").write_text("{}", "utf-8")
    assert not any(map(load(folder).chat.source.has_fingerprint, (new, old)))


@pytest.mark.parametrize("inner", [{}, {"original_max_position_embeddings": 64}])
def test_the_pretraining_context_beside_ropes_settings_wins(inner):
    beside = edited("beside", rope_scaling=LLAMA3 | inner, original_max_position_embeddings=16)
    among = edited("among", rope_scaling=LLAMA3 | {"original_max_position_embeddings": 16})
    assert load(beside).model.config == load(among).model.config


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "not supported: is_causal"),
        ({"is_causal": None}, "not supported: is_causal"),
        ({"rope_scaling": "linear"}, "wrong kind"),
        ({"num_attention_heads": 0}, "wrong kind"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        load(edited("m", **changes))


@pytest.mark.parametrize("name", ["a/b..c", "a/b--c", "a/b.git", "a/b.", "a/-b", "a/b/c", "a/" + "b" * 300])
def test_a_malformed_hub_name_is_no_fault_of_the_network(base, capsys, name):
    assert command(*flags(base | {"model": name})) == 2
    assert "hub name" in capsys.readouterr().err


def test_nor_is_that_of_a_data_set(base, capsys):
    assert command(*flags(base | {"train_file": "hf://datasets/a/b..c/train.jsonl"})) == 2
    assert "hub name" in capsys.readouterr().err


# ---------------------------------------------------------------------------- tokens


def with_special(tokens, **options):
    made = tokenizer()
    made.add_special_tokens(tokens)
    return load(write_model("m", vocab_size=300, files={"tokenizer.json": made.to_str()}, **options)).chat


def test_tokens_that_only_the_config_lists_are_tokens_also_in_the_run_folder(base):
    listed = {str(n): {"content": tag} for n, tag in enumerate(["<think>", "</think>"], VOCABULARY)}
    folder = write_model(
        "m", vocab_size=300, files={"tokenizer_config.json": {"added_tokens_decoder": listed}}
    )
    chat = load(folder).chat
    assert chat.encode("<think></think>") == [VOCABULARY, VOCABULARY + 1]
    assert chat.decode([VOCABULARY, VOCABULARY + 1]) == "<think></think>"
    assert "<think>" in (run(base, model="m", max_steps=1).path / "tokenizer.json").read_text("utf-8")


@pytest.mark.parametrize(
    "tags", [("[THINK]", "[/THINK]"), ("<|begin_of_thought|>", "<|end_of_thought|>"), ("◁a▷", "<|answer|>")]
)
def test_rewards_see_tags_of_any_shape_but_not_what_frames_a_turn(tags):
    chat = with_special(list(tags))
    reply = f"{tags[0]}no{tags[1]}7"
    assert chat.decode(chat.encode(f"<s><|im_start|>{reply}<image><|im_end|>")) == reply


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}{{ eos_token }}",
        "{% for m in messages %}{{ m.content }}\n<|done|>\n{% endfor %}<think>",
        "{% for m in messages %}{{ m.content }}{{ '<|done|>' if not loop.last }}{% endfor %}",
    ],
)
def test_a_reply_stops_at_the_first_token_that_the_template_puts_behind_it(template):
    chat = with_special(["<|done|>", "<think>"], template=template)
    assert VOCABULARY in chat.stop_ids
    assert VOCABULARY + 1 not in chat.stop_ids
    assert chat.decode(chat.encode("<think>7<|done|><|im_end|>")) == "<think>7"


# ---------------------------------------------------------------------------- saving


@pytest.mark.parametrize("name", ["adapter_config.json", "chat_template.jinja", "inner/adapter_config.json"])
def test_save_refuses_a_folder_in_which_an_older_file_would_win(model, name):
    save(*load(model), "out")
    save(*load(model), "out")
    Path("out/inner").mkdir()
    Path("out", name).write_text("{}", "utf-8")
    with pytest.raises(UserError, match=name.partition("/")[0]):
        save(*load(model), "out")


def test_wrappers_leave_no_trace_in_what_is_saved(base):
    policy, chat = load(base["model"], "float64")
    policy.layers[0] = torch.compile(policy.layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        list(train(Config(**base | {"model": None}, output_dir="out"), model=(policy, chat)))
    save(torch.compile(policy, backend="eager"), chat, "saved")
    expected = load(run(base).path / "final", "float64").model.state_dict()
    for loaded in (load("saved", "float64"), load("out/final", "float64"), load_checkpoint("out")):
        close(loaded.model.state_dict(), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.layers.pop(1), "layers.1"),
        (lambda m: setattr(m, "lm_head", torch.nn.Linear(16, 300, bias=False).double()), "lm_head"),
        (lambda m: setattr(m, "config", load(write_model("m", rope_theta=5.0)).model.config), "rope_theta"),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_neither_saved_nor_trained(base, change, cause):
    loaded = load(base["model"], "float64")
    change(loaded.model)
    with pytest.raises(UserError, match=cause):
        save(*loaded, "out")
    with pytest.raises(UserError, match=cause):
        next(train(Config(**base, output_dir="out"), model=loaded))
    assert not Path("out").exists()


@pytest.mark.parametrize("cast", [lambda m: m.bfloat16(), lambda m: m.half(), lambda m: m.layers.double()])
def test_a_cast_model_is_refused(base, cast):
    loaded = load(base["model"])
    cast(loaded.model)
    with pytest.raises(UserError, match="was cast"):
        next(train(Config(**base | {"dtype": None}), model=loaded))


@pytest.mark.parametrize("options", [{}, {"lora_r": 2}])
def test_a_run_folder_stands_for_its_newest_state(base, options):
    folder = run(base | options, max_steps=1, output_dir="out").path
    assert newest_state(folder) == folder / "final"
    going_on = train(Config(resume=True, output_dir="out", max_steps=2))
    next(going_on)
    going_on.close()
    assert not [*folder.glob("final"), *folder.glob("adapter")]
    shutil.copytree(folder / "final-outdated", folder / "final")  # where a stored run may have it
    assert newest_state(folder) == folder / "checkpoint-2"
    with pytest.raises(UserError, match="plaingrpo export"):
        load(folder)
    run({"resume": True, "output_dir": "out"})
    assert not list(folder.glob("*-outdated"))
    assert newest_state(shutil.copytree(folder, Path("copy"))) == Path("copy/final")
