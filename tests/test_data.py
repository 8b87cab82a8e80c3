"""From rows to prompts and ids."""

import pyarrow
import pyarrow.parquet
import pytest

from plaingrpo import UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.models.hub import open_source
from plaingrpo.rewards.scoring import default_reward

import helpers
from helpers import BOS, END, TEMPLATE, answers_of, load_data, write_model, write_rows

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}
CHAT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
FOUND = "found {{ messages[0].content }}"


def text(data, row=0):
    return helpers.tokenizer().decode(list(data[row].ids), skip_special_tokens=False)


def one(model, row, **options):
    return load_data(model, write_rows("one.jsonl", [row]), **options)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "prompt", "score"),
    [
        ({"question": "Q", "answer": "3 + 4 = <<3+4=7>>7 eggs\n#### 7"}, CHAT, 1),
        ({"prompt": "Q", "topic": "none"}, "Q", None),
        ({"prompt": [USER], "answer": 7}, CHAT, 1),
        ({"messages": [USER, REPLY]}, CHAT, 1),
        ({"prompt": "Q", "completion": " 7"}, "Q", 1),
        ({"prompt": [USER], "completion": [REPLY]}, CHAT, 1),
        ({"prompt": [USER], "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 0}}, CHAT, 1),
        ({"prompt": [USER], "reward_spec": {"method": "rule", "ground_truth": "8"}}, CHAT, 0),
        ({"problem": "Q", "solution": "In 2 steps, $\\boxed{\\frac{14}{2}}$."}, CHAT, 1),
        ({"problem": "Q", "solution": "long 9", "answer": "7"}, CHAT, 1),
        ({"problem": "Q", "answer": ""}, CHAT, None),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "answer": "7"}, CHAT, 1),
    ],
)
def test_the_usual_shapes_need_no_flags(model, suffix, row, prompt, score):
    write_rows("data.jsonl", [row])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "data.parquet")
    data = load_data(model, f"data.{suffix}")
    assert text(data) == prompt
    assert default_reward(data)(["It is 7."], answers_of(data)) == [score]


def test_countdown_with_a_template(base):
    rows = write_rows("countdown.jsonl", [{"nums": [3, 5], "target": 8}] * 2)
    template = "Make {target} from {nums}, in \\boxed{} or {{braces}}"
    done = helpers.run(base, train_file=rows, prompt_template=template, reward=None, max_steps=1)
    assert "Make 8 from [3, 5], in \\boxed{} or {braces}<|im_end|>" in done.rollouts[0]["prompt"]
    assert done.series("rewards/countdown/mean") == [0]
    with pytest.raises(UserError, match=r"row 1 .*needs \{goal\}"):
        helpers.run(base, train_file=rows, prompt_template="{goal}")


def test_named_columns_and_what_the_run_says(model, capsys):
    data = one(model, {"a": {"b": ["Q", "7"]}, "prompt": "no"}, prompt_column="a.b.0", answer_column="a.b.1")
    assert (text(data), answers_of(data)) == (CHAT, ["7"])
    out = capsys.readouterr().out
    assert "from a.b.1" in out
    assert CHAT.replace("\n", "\\n") in out
    with pytest.raises(UserError, match="no column 'gold'"):
        one(model, {"prompt": "Q"}, answer_column="gold")


def test_a_question_stays_text_without_a_chat_template():
    plain = write_model("plain", template=None)
    assert text(one(plain, {"question": "Q"})) == "Q"
    with pytest.raises(UserError, match="no chat template"):
        one(plain, {"prompt": [USER]})


def test_system_prompts():
    default = "{% if messages[0].role != 'system' %}<|im_start|>system\nOurs<|im_end|>\n{% endif %}"
    model = write_model("polite", template=default + TEMPLATE)
    rendered = [text(one(model, {"question": "Q"}, system_prompt=system)) for system in (None, "Mine", "")]
    assert rendered == [f"<|im_start|>system\n{who}<|im_end|>\n{CHAT}" for who in ("Ours", "Mine")] + [CHAT]


@pytest.mark.parametrize("row", [{"prompt": "hi"}, {"prompt": "<s>hi"}, {"question": "hi"}])
@pytest.mark.parametrize(("bos", "in_template"), [(True, True), (True, False), (False, True)])
def test_exactly_one_bos(row, bos, in_template):
    ids = one(write_model("m", bos=bos, template="{{ bos_token }}" * in_template + TEMPLATE), row)[0].ids
    assert ids[0] == BOS
    assert ids.count(BOS) == 1


def test_no_bos_on_a_model_without_one(model):
    assert BOS not in one(model, {"prompt": "hi"})[0].ids + one(model, {"question": "hi"})[0].ids


def test_truncation_keeps_the_end_the_markers_and_the_generation_prompt(capsys):
    model, row = write_model("m", bos=True), {"question": "123456"}
    whole = one(model, row)[0].ids
    assert one(model, row, max_prompt_length=len(whole))[0].ids == whole
    assert "cut 0 rows" in capsys.readouterr().out
    assert text(one(model, row, max_prompt_length=len(whole) - 4)) == "<s>" + CHAT.replace("Q", "56")
    assert "cut 1 row" in capsys.readouterr().out
    assert text(one(model, {"prompt": "123456"}, max_prompt_length=3)) == "<s>56"
    assert text(one(model, {"prompt": "12<|im_end|>3456"}, max_prompt_length=4)) == "<s><|im_end|>56"
    with pytest.raises(UserError, match=r"row 1 .*chat markers"):
        one(model, row, max_prompt_length=len(whole) - 6)


def test_a_prompt_beyond_the_context_is_refused_by_row():
    rows = write_rows("long.jsonl", [{"prompt": "a" * 12}, {"prompt": "a" * 13}])
    with pytest.raises(UserError, match=r"row 2 .*21 tokens.*context of 20"):
        load_data(write_model("short", max_position_embeddings=20), rows)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": FOUND},
        {"chat_template.json": {"chat_template": FOUND}},
        {"additional_chat_templates/default.jinja": FOUND},
        {
            "tokenizer_config.json": {
                "chat_template": [{"name": n, "template": t} for n, t in (("x", "no"), ("default", FOUND))]
            }
        },
    ],
)
def test_templates_are_found_wherever_they_are_kept(files):
    assert text(one(write_model("m", files=files), {"question": "Q"})) == "found Q"


def test_template_variables_and_the_sandbox():
    model = write_model("m", template="{% generation %}{{ mood }}{% endgeneration %}{{ messages | tojson }}")
    rendered = text(one(model, {"question": "<é>"}, chat_template_kwargs={"mood": "calm"}))
    assert rendered == 'calm[{"role": "user", "content": "<é>"}]'
    with pytest.raises(UserError, match="never uses temper"):
        one(model, {"question": "Q"}, chat_template_kwargs={"temper": 1})
    with pytest.raises(UserError, match="unsafe"):
        one(write_model("n", template="{{ messages.__class__.__mro__ }}"), {"question": "Q"})


@pytest.mark.parametrize(
    "jinja", ["{% set a = namespace(_x=1) %}", "{% set a = namespace() %}{% set a._x = 1 %}"]
)
def test_a_namespace_holds_no_private_name(jinja):
    with pytest.raises(UserError, match="underscore"):
        one(write_model("m", template=jinja), {"question": "Q"})


def test_dict_and_namespace_serve_ordinary_templates():
    jinja = (
        "{% set a = namespace(n=1) %}{% set a.n = 2 %}{{ dict(b=a.n).b }}{{ dict.fromkeys('xx') | length }}"
    )
    assert text(one(write_model("m", template=jinja + FOUND), {"question": "Q"})) == "21found Q"


def test_stop_ids_come_from_the_config_the_tokenizer_and_the_template():
    files = {"generation_config.json": {"eos_token_id": [30, 31]}}
    chat = Chat(
        open_source(
            str(write_model("m", template=TEMPLATE.replace("<|im_end|>", "<global-img>"), files=files))
        )
    )
    assert chat.with_data(has_chats=False).stop_ids == {30, 31, END}
    assert chat.stop_ids == {
        30,
        31,
        END,
        5,
    }


def test_stop_strings_end_a_real_rollout(base):
    letters = list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    groups = helpers.run(base, stop_strings=letters).rollouts
    endings = [(t, r) for g in groups for t, r in zip(g["completions"], g["finish_reasons"], strict=True)]
    assert all((reason == "stop_string") == any(map(t.endswith, letters)) for t, reason in endings)
    assert "stop_string" in dict(endings).values()
