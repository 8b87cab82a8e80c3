"""Public data sets' shapes: each trains on the right thing, or says why it cannot."""

import gzip
import json
from pathlib import Path

import pytest
from tokenizers import AddedToken

from plaingrpo import UserError, rewards
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import load, open_model

import helpers
from helpers import TEMPLATE, Folder, answers_of, load_data, run, write_model, write_rows

USER = {"role": "user", "content": "Q"}
CHAT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
TOOLS = [{"type": "function", "function": {"name": "weigh"}}]
CALL = [USER, {"role": "assistant", "content": None, "tool_calls": TOOLS}, {"role": "tool", "content": "3"}]
WITH_TOOLS = "{{ tools[0].function.name if tools }}" + TEMPLATE.replace(
    "<|im_end|>", "{{ m.tool_calls[0].function.name if m.tool_calls }}<|im_end|>"
)


def opened(model, rows, name="rows.jsonl", **options):
    Path(name).write_text(rows, "utf-8") if isinstance(rows, str) else write_rows(name, rows)
    cfg = Config(model=model, train_file=name, max_completion_length=8, **options)
    return open_tasks(cfg, open_model(cfg).chat)[0].data


def text(data, row=0):
    return data.chat.decode(data[row].ids, special=True)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Q", "solution": ["It is 7, as in figure 2."], "final_answer": ["7"]}, CHAT),
        ({"question": "Q", "solution": "In 2 steps we come to 7."}, CHAT),
        ({"prompt": [USER], "reward_model": {"ground_truth": {"answers": ["6", "7"]}}}, CHAT),
        ({"instruction": "Q", "input": "", "output": "7"}, CHAT),
        ({"instruction": "Add.", "input": "3, 4", "output": "7"}, CHAT.replace("Q", "Add.\n\n3, 4")),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]}, CHAT),
        ({"prompt": json.dumps([USER]), "answer": "7"}, CHAT),
        ({"prompt": repr([USER]), "reward_model": repr({"ground_truth": "7"})}, CHAT),
        ({"prompt": f"[{USER}\n {USER}]", "answer": "7"}, CHAT.partition("<|im_start|>a")[0] + CHAT),
        ({"prompt": "[{1}] is a set", "answer": "7"}, "[{1}] is a set"),
        ({"prompt": [USER, {"role": "assistant", "content": "So: "}], "answer": "7"}, f"{CHAT}So: "),
        ({"prompt": [USER], "tools": TOOLS, "answer": "7"}, f"weigh{CHAT}"),
        ({"question": "Q", "tools": json.dumps(TOOLS), "answer": "7"}, f"weigh{CHAT}"),
        ({"prompt": CALL, "answer": "7"}, f"{CHAT}weigh<|im_end|>\n" + CHAT.replace("user\nQ", "tool\n3")),
    ],
)
def test_it_loads_with_no_flags_and_no_note(row, prompt, capsys):
    data = opened(write_model("m", template=WITH_TOOLS), [row])
    assert text(data) == prompt
    assert rewards.answer(["7", "2"], answers_of(data) * 2) == [1, 0]
    assert not {"Note:", "WARNING:"} & set(capsys.readouterr().out.split())


def without(role):
    return write_model(role, template=TEMPLATE.replace("in messages", f"in messages if m.role != '{role}'"))


@pytest.mark.parametrize(
    ("role", "row", "options", "cause"),
    [
        ("tool", {"prompt": CALL}, {}, "drops tool messages"),
        ("tool", {"prompt": [USER], "tools": TOOLS}, {}, "drops tools"),
        ("system", {"question": "Q", "system": "S"}, {}, "drops system messages"),
        ("system", {"question": "Q"}, {"system_prompt": "S"}, "drops system messages"),
    ],
)
def test_what_a_template_drops_is_refused(role, row, options, cause):
    with pytest.raises(UserError, match=f"row 1 .*{cause}"):
        opened(without(role), [row | {"answer": "7"}], **options)


def test_a_template_that_drops_the_environments_reply_is_refused(base):
    rows = write_rows("chats.jsonl", [{"question": "Q"}] * 2)
    with pytest.raises(UserError, match="drops tool messages"):
        run(base, model=without("tool"), train_file=rows, env=lambda *_: CALL[-1], max_turns=2)


@pytest.mark.parametrize(
    ("more", "template", "shown", "right"),
    [
        ({"choices": ["nail", "fig"], "answer": 1}, "{choices:lettered}", "A. nail\nB. fig", "B"),
        ({"Options": "['nail' 'fig']", "answer": "0"}, "{options:lettered}", "A. nail\nB. fig", "A"),
        ({"choices": ["nail", "fig"], "answer": "fig"}, "{choices:lettered}", "A. nail\nB. fig", "B"),
        ({"choices": {"text": ["1", "0"]}, "answerKey": "A"}, "{choices.text:lettered}", "A. 1\nB. 0", "A"),
        ({"A": "nail", "B": "fig", "answer": "B"}, "\n{a} or {b}", "nail or fig", "B"),
        ({"context": "Two figs.", "answer": "2"}, "\n{context}", "Two figs.", "2"),
        ({"input": "Two figs.", "answer": "2"}, "\n{input}", "Two figs.", "2"),
    ],
)
def test_half_a_question_is_refused_until_a_template_shows_it(model, more, template, shown, right):
    rows = [{"question": "Q"} | more]
    with pytest.raises(UserError, match=f"row 1 .*{next(iter(more))} .*--prompt_template"):
        opened(model, rows)
    data = opened(model, rows, prompt_template="{question}" + template)
    assert text(data) == CHAT.replace("Q", f"Q\n{shown}")
    assert rewards.answer([f"The answer is {right}.", "C"], answers_of(data) * 2) == [1, 0]
    assert text(opened(model, rows, prompt_template="{question}")) == CHAT


def test_half_a_question_is_known_by_its_answers_whatever_its_name(model):
    rows = [{"scene": f"Ada keeps {n} goats.", "question": "How many?", "answer": n} for n in (3, 8)]
    with pytest.raises(UserError, match=r"scene .*--prompt_template"):
        opened(model, rows)
    assert len(opened(model, [row | {"scene": "my own set"} for row in rows])) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "So 3 + 4 = 7.\n#### 7", "id": "a 1", "tools": "a saw", "label": False},
        {"problem": "Q", "solution": "It is $\\boxed{7}$.", "level": "Level 1", "type": "Number Theory"},
        {
            "prompt": [USER],
            "data_source": "openai/gsm8k",
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "7"},
            "extra_info": {"question": "Q", "answer": "It is 7.", "index": 0},
        },
        {"prompt": "Two  figs. Q", "context": "Two figs.", "question": "Q", "choices": [], "answer": "7"},
    ],
)
def test_metadata_stops_nothing_and_gets_no_note(model, row, capsys):
    opened(model, [row])
    out = capsys.readouterr().out
    assert out.count("names these columns") == 1
    assert "Note:" not in out


def test_a_column_that_a_reward_names_is_used(base, capsys):
    rows = write_rows("rows.jsonl", [{"prompt": "Q", "context": "assert f()", "hint": "try this"}] * 2)
    run(base, train_file=rows, reward=lambda context, **_: [0] * len(context), max_steps=1)
    assert "rows.jsonl: hint." in capsys.readouterr().out


@pytest.mark.parametrize(
    "gold",
    [
        [{"text": "River Elbe", "answer_start": 17}, {"text": "Elbe", "answer_start": 23}],
        [{"type": "city"}, {"type": "river"}],
        {"text": ["Elbe"], "answer_start": [23]},
        [1, [2, 3]],
    ],
)
def test_a_gold_stays_as_it_was_written(model, gold):
    [problem] = load_data(model, write_rows("rows.jsonl", [{"question": "Q", "answers": gold}]))
    assert (problem.answer, problem.answer_column) == (gold, "answers")


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": {"x": 1}}], {}, "row 2: the answer"),
        (
            [{"prompt": "a", "nums": [1], "target": 1}, {"prompt": "a", "nums": [1], "target": None}],
            {},
            "row 2: countdown",
        ),
        ([{"q": ["a", "b"], "answer": 2}], {"prompt_template": "{q:lettered}"}, "row 1 .*indices from 0"),
        ([{"q": [{"text": "up"}], "answer": "A"}], {"prompt_template": "{q:lettered}"}, "list of records"),
        ([{"question": "Q", "history": "He said hi.", "answer": 1}], {}, "row 1 .*history must list"),
        ([{"prompt": [{"role": "system", "content": "A"}, USER], "system": "B"}], {}, "another system"),
        ([{"q": {"stem": "Q", "choices": ["up"]}, "answer": 1}], {"prompt_column": "q.stem"}, "q.choices"),
        ("question;answer\na;3,5\nb;1\n", {"name": "a.csv"}, "decimal comma"),
        ("prompt,answer\n\"[{'role': 'user', 'cont\",1\n", {"name": "a.csv"}, "row 1 .*must be a list"),
    ],
)
def test_what_cannot_be_used_is_refused_by_row(model, rows, options, cause):
    with pytest.raises(UserError, match=cause):
        opened(model, rows, **options)


def test_math_is_a_reward_of_a_run(base):
    assert len(run(base, reward=["math"], max_steps=1).series("rewards/math/mean")) == 1


def test_several_files_a_glob_and_a_folder_train_as_one_file_does(base):
    whole, lines = run(base), Path(base["train_file"]).read_text("utf-8").splitlines(keepends=True)
    Path("shards").mkdir()
    Path("shards/train-0.jsonl").write_text("".join(lines[:4]), "utf-8")
    Path("shards/train-1.jsonl.gz").write_bytes(gzip.compress("".join(lines[4:]).encode()))
    Path("shards/README.md").write_text("About", "utf-8")
    for files in ("shards", "shards/train-*", [Path("shards/train-0.jsonl"), "shards/train-1.jsonl.gz"]):
        run(base, train_file=files).assert_identical(whole)
    Path("shards/test-0.jsonl").write_text("\n" + '{"prompt": ""}', "utf-8")
    with pytest.raises(UserError, match="test and train"):
        run(base, train_file="shards")
    with pytest.raises(UserError, match=r"line 2 of test-0\.jsonl"):
        run(base, train_file="shards/*.jsonl")
    with pytest.raises(UserError, match="no such file"):
        run(base, train_file="shards/*.csv")


def test_each_evaluation_file_is_scored_by_name(base, eval_file):
    other = write_rows("hard.jsonl", [{"question": "Q", "answer": "1"}] * 3)
    words = [
        *helpers.flags(base),
        "--compute_metrics",
        helpers.function("noting_metrics"),
        "--output_dir",
        "out",
    ]
    assert helpers.command(*words, "--eval_file", eval_file, "--eval_file", other) == 0
    both = Folder("out").records("eval")[-1]
    for name, file in (("eval", eval_file), ("hard", other)):
        alone = run(base, eval_file=file).records("eval")[-1]
        assert all(both[f"eval_{name}_{key[5:]}"] == x for key, x in alone.items() if key.startswith("eval_"))
    assert both["eval_reward"] == pytest.approx(
        (5 * both["eval_eval_reward"] + 3 * both["eval_hard_reward"]) / 8
    )
    assert (both["eval_eval_rows"], both["eval_hard_rows"]) == (20, 12)
    assert run({"output_dir": "out", "resume": True, "max_steps": 4}).series("eval_hard_rows") == [12] * 3


def test_think_tags_reach_rewards_even_as_special_tokens():
    tokenizer = helpers.tokenizer()
    tokenizer.add_special_tokens([AddedToken(tag, special=True) for tag in ("<think>", "</think>", "</s>")])
    chat = load(write_model("m", vocab_size=300, files={"tokenizer.json": tokenizer.to_str()})).chat
    seen = chat.decode(chat.encode("<s><think>a</think>7</s><|im_end|>"))
    assert seen == "<think>a</think>7"
    assert rewards.think_format([seen]) == [1]


@pytest.mark.parametrize(
    "turn",
    [
        "<|{{ m.role }}|>\n{{ m.content }}\n",
        "{{ m.role | upper }}: {{ m.content }} ",
        "{{ 'Be kind to all. ' if loop.first }}### {{ m.role }}:\n{{ m.content }}\n\n",
        "[{{ m.role }}] {{ m.content }} [/{{ m.role }}]",
    ],
)
def test_truncation_keeps_role_markers_that_are_plain_text(turn):
    template = (
        "{% for m in messages %}"
        + turn.replace("\n", "{{ '\\n' }}")
        + "{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    model, roles = write_model("m", template=template), ("system", "user", "assistant", "user")

    def ids(contents, **options):
        chat = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        return text(load_data(model, write_rows("rows.jsonl", [{"prompt": chat}]), **options))

    expected = ids(["", "", "", "89"]).removeprefix("Be kind to all.")
    assert ids(["01", "23", "45", "6789"], max_prompt_length=len(expected)) == expected


def as_if_old(folder):
    config = json.loads((path := Path(folder, "config.json")).read_text("utf-8"))
    config["inputs"]["reading"] = 3
    path.write_text(json.dumps(config), "utf-8")


def test_an_old_run_goes_on(base):
    run(base, output_dir="out", max_steps=1)
    as_if_old("out")
    assert len(run({"output_dir": "out", "resume": True, "max_steps": 2}).records()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "cause"), [({"answer": "4"}, "training data"), ({"context": "Figs."}, "context")]
)
def test_an_old_run_whose_rows_read_otherwise_says_how_to_go_on(base, row, cause):
    rows = write_rows("rows.jsonl", [{"question": "Q", "answer": "2"}] * 2)
    run(base, train_file=rows, output_dir="misread")
    as_if_old("misread")
    write_rows(rows, [{"question": "Q"} | row] * 2)
    with pytest.raises(UserError, match=cause) as error:
        run({"output_dir": "misread", "resume": True, "max_steps": 4})
    assert "older release" in str(error.value)
    assert "export" in str(error.value)
    assert helpers.python("-m", "plaingrpo.export", "misread", "exported").returncode == 0
