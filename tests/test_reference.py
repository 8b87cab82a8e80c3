"""The four files stand alone, and the package runs those very files."""

import ast
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plaingrpo import core, model, program
from plaingrpo.models import load

import helpers
from helpers import ROOT, close

FOUR = ["grpo.py", "model.py", "sampler.py", "collate.py"]
# An import of a name that is None in sys.modules fails, as if the package were not installed.
ABSENT = ["plaingrpo", "transformers", "jinja2", "yaml", "huggingface_hub", "filelock", "PIL", "matplotlib"]
SHORTER = {
    "max_steps=250": "max_steps=3",
    "WARM_UP_STEPS = 250": "WARM_UP_STEPS = 60",
    "HELD_OUT = 500": "HELD_OUT = 8",
}
KEEP = "from safetensors.torch import save_file\nsave_file(main().state_dict(), 'weights')\n"


def alone(*words):
    Path("site").mkdir(exist_ok=True)
    Path("site/sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n", "utf-8"
    )
    return helpers.python(*words, PYTHONPATH="site", timeout=600)


def copy_the_four():
    for name in FOUR:
        shutil.copy(ROOT / name, name)


def test_they_import_only_each_other_and_the_four_libraries():
    allowed = {*sys.stdlib_module_names, "torch", "numpy", "safetensors", "tokenizers", *program.NEIGHBOURS}
    others = []
    for name in FOUR:
        for node in ast.walk(ast.parse((ROOT / name).read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
                others += [(name, x) for x in modules if x.partition(".")[0] not in allowed]
    assert others == [("grpo.py", "plaingrpo.__main__")]  # the hand-over


@pytest.mark.parametrize(
    "changes", [SHORTER, pytest.param({}, marks=pytest.mark.slow)], ids=["short", "whole"]
)
def test_without_the_package_they_reach_the_very_weights_of_task_sort(changes):
    copy_the_four()
    helpers.write_copy(changes)
    Path("keep.py").write_text("from mine import main\n" + KEEP, "utf-8")
    done = alone("keep.py")
    assert done.returncode == 0, done.stderr
    assert "--task sort" in done.stdout.splitlines()[-1]
    assert not Path("runs").exists()

    flagged = helpers.run_copy({"task": "sort", "output_dir": "out"})
    close({name.removeprefix("model."): x for name, x in flagged.weights.items()}, load_file("weights"), 0)
    assert any(flagged.series("grad_norm"))
    printed = [float(line.split()[-1]) for line in done.stdout.splitlines() if "accuracy" in line]
    assert printed == pytest.approx(flagged.series("eval_reward"), abs=6e-4)
    assert changes or printed[-1] > 0.95


def test_every_function_that_runs_alone_also_runs_under_task_sort():
    config = helpers.write_copy(
        SHORTER | {"WARM_UP_STEPS = 250": "WARM_UP_STEPS = 1", "max_steps=250": "max_steps=1"}
    )
    files = {str(config.program.file), *(str(ROOT / name) for name in FOUR)}

    def called_by(function):
        called = set()
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
        try:
            function()
        finally:
            sys.setprofile(None)
        return {code.co_qualname for code in called if code.co_filename in files}

    bare = called_by(config.program.module.main)
    flagged = called_by(lambda: helpers.run_copy({"task": "sort", "output_dir": "out"}))
    assert len(bare) > 50
    assert {name.partition(".<")[0] for name in bare - flagged} == {"main", "show_answers"}


def test_a_flag_without_the_package_gets_one_sentence():
    copy_the_four()
    done = alone("grpo.py", "--help")
    assert done.returncode == 2
    [sentence] = done.stderr.splitlines()
    assert "pip install" in sentence


@pytest.mark.parametrize(
    "changes", [{}, {"tie_word_embeddings": True}, {"model_type": "qwen3", "head_dim": 4}]
)
def test_a_folder_loads_trains_and_saves_with_its_tokenizer(changes):
    folder = helpers.write_model("start", **changes)
    decoder = model.load(folder)
    assert type(decoder) is model.Transformer
    close(decoder.state_dict(), load(folder).model.state_dict(), 0)

    task = core.Task(["a", "bc"], helpers.tokenizer(), lambda _, text: len(text), helpers.STOP_IDS)
    cfg = core.Config(max_steps=2, max_completion_length=6, learning_rate=0.01)
    records = list(core.train(core.Policy(decoder, cfg), task, task, core.Schedule(cfg, 2)))
    assert [(record["mode"], record["step"]) for record in records] == [
        ("eval", 0),
        ("train", 1),
        ("train", 2),
        ("eval", 2),
    ]
    model.save(decoder, "end")
    saved, chat = load("end")
    close(saved.state_dict(), decoder.state_dict(), 0)
    assert chat.has_chats
    assert not torch.equal(saved.norm.weight, model.load(folder).norm.weight)
    with pytest.raises(ValueError, match="not empty"):
        model.save(decoder, "end")


@pytest.mark.parametrize(
    "changes", [{}, {"qk_norm": True}, {"qkv_bias": True}, {"tie_word_embeddings": True}]
)
def test_a_model_that_was_made_in_memory_loads_back(changes):
    made = helpers.transformer(dtype=torch.float32, **changes)
    model.save(made, "saved")
    assert model.load("saved").config == made.config
    close(model.load("saved").state_dict(), made.state_dict(), 0)


def test_what_would_not_load_back_is_not_saved():
    made = helpers.transformer()
    made.lm_head = torch.nn.Linear(16, 99)
    with pytest.raises(ValueError, match="not those of its config"):
        model.save(made, "saved")
    with pytest.raises(ValueError, match="describes"):
        model.save(helpers.transformer(layers_without_rope=(0,)), "saved")
    assert not Path("saved").exists()


@pytest.mark.parametrize(
    "setting", [{"hidden_act": "gelu"}, {"model_type": "gemma"}, {"use_sliding_window": True}]
)
def test_load_refuses_a_setting_that_it_does_not_implement(setting):
    file = helpers.write_model("start") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | setting), "utf-8")
    with pytest.raises(ValueError, match=f"not supported: {next(iter(setting))}"):
        model.load("start")


def test_a_batch_that_is_no_whole_groups_is_refused():
    with pytest.raises(ValueError, match="whole groups"):
        core.Schedule(replace(core.SORT, num_generations=7), 100)


def test_a_prompt_with_a_character_that_the_tokenizer_lacks_is_refused():
    task = replace(core.sort_tasks()[0], prompts=["31+4="])
    with pytest.raises(ValueError, match="no token"):
        task.prompt(core.Rollout(0, 0))
