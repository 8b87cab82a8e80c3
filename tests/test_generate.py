"""python -m plaingrpo.generate"""

import io
import shlex
import sys
from pathlib import Path

import pytest

from plaingrpo import UserError, core, generate, grpo
from plaingrpo.collate import Completion
from plaingrpo.console import escape
from plaingrpo.models import load
from plaingrpo.sampler import Sampling, sample

import helpers
from helpers import END, ROOT, run


@pytest.fixture
def talk(monkeypatch, capsys):
    def talk(*words, typed=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["generate", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        generate._command()
        return capsys.readouterr().out

    return talk


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_every_form_of_a_run_answers_as_training_would(base, talk, capsys, column):
    rows = helpers.write_rows("rows.jsonl", [{column: "a"}, {column: "b"}])
    folder = run(
        base, train_file=rows, lora_r=2, system_prompt="Be brief." if column == "question" else None
    ).path
    printed = capsys.readouterr().out.split("Talk to the model with this:\n")[1].splitlines()[0]
    assert shlex.split(printed) == [sys.executable, "-m", "plaingrpo.generate", str(folder.absolute())]

    model, chat = load(folder / "final")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    ids = chat.encode("Hi" if column == "prompt" else messages)
    [turn] = sample(model, [ids], [0], Sampling(max_new_tokens=6, temperature=0, stop_ids=chat.stop_ids))
    for inside in ("", "final", "adapter", "checkpoint-3"):
        assert talk(folder / inside, "Hi", "Hi") == 2 * (escape(chat.decode(turn.ids)) + "\n")


def test_a_chat_remembers_and_runs_tools(model, talk, monkeypatch):
    chat, prompts = load(model).chat, []
    replies = iter(
        ['<tool_call>{"name": "add", "arguments": {"expression": "1 + 2"}}</tool_call>', "3", "Bye"]
    )

    def scripted(_model, ids, *_, **__):
        prompts.append(chat.decode(ids[0], True))
        return [Completion(ids[0], [*chat.encode(next(replies)), END], [], "stop")]

    monkeypatch.setattr(core, "sample", scripted)
    words = [
        "--tools",
        ROOT / "examples/calculator.py:add",
        "--chat_template_path",
        ROOT / "examples/calculator.jinja",
    ]
    assert talk(model, *words, typed="1 + 2?\n\nThanks\n").splitlines()[1:] == ["[add] 3", "3", "Bye"]
    assert (
        prompts[2] == prompts[1] + "3<|im_end|>\n<|im_start|>user\nThanks<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_picture_changes_the_reply_also_in_later_turns(pictures, talk):
    words = [pictures["model"], "--max_completion_length", 8, "--image"]
    assert len({talk(*words, name, typed="Look\nAgain\n") for name in ("a.png", "c.png")}) == 2


def test_a_prompt_that_fills_the_context_is_refused(model, talk):
    with pytest.raises(UserError, match="context"):
        talk(model, "a" * 3000)


def test_a_prompt_may_follow_a_flag_and_is_never_lost(model, talk):
    words = ["--max_completion_length", 3, "--raw"]
    assert talk(model, *words, "Hi") == talk(model, "Hi", *words)
    with pytest.raises(UserError, match="no prompt"):
        talk(model, "--stop_strings", "x", "Hi")


def test_tools_from_one_file_share_one_run_of_it(model, talk):
    tools = "".join(f"def {name}():\n    'Does nothing.'\n" for name in "ab")
    Path("two.py").write_text(f"with open('ran', 'a') as file:\n    file.write('x')\n{tools}", "utf-8")
    words = ["--max_completion_length", 1, "--chat_template_path", ROOT / "examples/calculator.jinja"]
    talk(model, "Hi", *words, "--tools", "two.py:a", "two.py:b")
    assert Path("ran").read_text("utf-8") == "x"


def test_a_checkpoint_under_another_template_still_needs_its_own_model(base, talk):
    folder = run(base, model=str(helpers.write_model("m")), lora_r=2).path / "checkpoint-3"
    words = [
        "--chat_template_path",
        ROOT / "examples/calculator.jinja",
        "--tools",
        f"{ROOT}/examples/calculator.py:add",
    ]
    assert talk(folder, "Hi", *words)  # the run's own template would refuse tools
    helpers.write_model("m", initializer_range=0.1)
    with pytest.raises(UserError, match="changed"):
        talk(folder, "Hi", *words)


def test_an_older_final_does_not_answer_for_a_run_that_went_on(base, capsys):
    helpers.run(base, output_dir="out", max_steps=1, learning_rate=0.5, lr_scheduler_type="constant")
    records = grpo.train(grpo.Config(resume=True, output_dir="out", max_steps=9))
    next(record for record in records if record["step"] == 4)
    records.close()
    assert helpers.command("generate", "out/final", "a") == 2
    replies = []
    for source in ("out", "out/checkpoint-4", "out/final-outdated"):
        capsys.readouterr()
        assert helpers.command("generate", source, "a", "b", "c", "--temperature", 1) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != replies[2]
