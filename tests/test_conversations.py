"""What is trained, and what the model is shown, is what the file said. Otherwise the row is refused."""

import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plaingrpo import UserError
from plaingrpo.collate import Rollout
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import load, open_model

import helpers
from helpers import write_rows

CHATML = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>TEXT{% for c in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>OPENING{% endif %}"
)
HERMES = "{{ '<tool_call>\\n' }}{{ c.function | tojson }}{{ '\\n</tool_call>' }}"
WITHOUT_THOUGHT = "{{ m.content.split('</think>')[-1] }}"


def template(text="{{ m.content }}", call=HERMES, opening=""):
    return CHATML.replace("TEXT", text).replace("CALL", call).replace("OPENING", opening)


USUAL = template(opening="{{ '<think></think>' if enable_thinking is false else '' }}")
STRIPS_THOUGHTS = template(WITHOUT_THOUGHT)
OPENS_A_THOUGHT = template(WITHOUT_THOUGHT, opening="{{ '<think>\\n' }}")
BARE_CALLS = template(
    "{{ '' if m.tool_calls else m.content }}", "{{ c.function | tojson }}"
)  # as in Llama 3.1

ASK = {"role": "user", "content": "Q"}
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PORT}}
FUNCTION = {"name": "tide", "arguments": {"port": "East"}}
WRITTEN = f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"


def reply(content, **more):
    return {"role": "assistant", "content": content} | more


def calling(arguments=FUNCTION["arguments"], content="", name="tide"):
    return reply(
        content, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )


def sharegpt(**turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns.items()]}


def options_for(rows, jinja):
    file = rows if isinstance(rows, str) else write_rows("rows.jsonl", rows)
    return file, {"model": str(helpers.write_model("m", template=jinja)), "max_completion_length": 4}


def taught(rows, jinja=USUAL):
    """The text of each example, with the trained parts in ⟦brackets⟧."""
    file, options = options_for(rows, jinja)
    cfg = Config(**options, sft_file=file, max_steps=0)
    chat = open_model(cfg).chat
    texts = []
    for example in next(iter(open_tasks(cfg, chat)[0].demonstrations())):
        words = [chat.decode([token], special=True) for token in example["input_ids"]]
        marked = [f"⟦{x}⟧" if on else x for x, on in zip(words, example["completion_mask"], strict=True)]
        texts.append("".join(marked).replace("⟧⟦", "").replace("<|im_end|>", "|"))
    return sorted(texts)


def prompt_of(task):
    return task.chat.decode(task.prompt(Rollout(0, 0)), special=True).replace("<|im_end|>", "|")


def prompted(row, jinja=USUAL, flags=None, **arguments):
    file, options = options_for([{"answer": "1"} | row], jinja)
    cfg = Config(**options, train_file=file, **(flags or {}))
    return prompt_of(open_tasks(cfg, open_model(cfg).chat, **arguments)[0])


@pytest.fixture
def notes(capsys):
    def said():
        return [line for line in capsys.readouterr().out.splitlines() if line.lower().startswith("note")]

    return said


# ---------------------------------------------------------------------------- one form

SHAPES_OF_A_CALL = {
    "objects": calling(),
    "arguments as text": calling('{"port": "East"}'),
    "calls as text": reply(None, tool_calls=json.dumps([{"function": FUNCTION}])),
    "no wrapper": reply("", tool_calls=[FUNCTION]),
    "function_call as a key": reply(None, function_call=FUNCTION),
    "ShareGPT": {"from": "function_call", "value": json.dumps(FUNCTION)},
    "a part": reply([{"type": "tool_use", "name": "tide", "input": {"port": "East"}}]),
}


@pytest.mark.parametrize("call", SHAPES_OF_A_CALL.values(), ids=SHAPES_OF_A_CALL)
def test_every_shape_of_a_call_is_trained_and_shown_as_tools_runs_it(call, notes):
    result = {"from": "observation", "value": "3 m"}
    expected = f"<user>Q|<assistant>⟦{WRITTEN}|⟧<tool>3 m|<assistant>⟦A|⟧"
    assert taught([{"messages": [ASK, call, result, reply("A")]}]) == [expected]
    assert prompted({"prompt": [ASK, call, result]}) == f"<user>Q|<assistant>{WRITTEN}|<tool>3 m|<assistant>"
    assert not notes()


@pytest.mark.parametrize("tools", [[TIDE], json.dumps([TIDE]), json.dumps([TIDE["function"]])])
def test_a_rows_own_tools_are_shown(tools):
    shown = json.dumps(TIDE)
    assert taught([sharegpt(human="Q", gpt="A") | {"tools": tools}]) == [f"{shown}<user>Q|<assistant>⟦A|⟧"]
    assert prompted({"prompt": [ASK], "tools": tools}) == f"{shown}<user>Q|<assistant>"


def test_the_nulls_that_parquet_adds_are_gone():
    word = {"type": "object", "properties": {"word": {"type": "string"}}}
    spell = {"type": "function", "function": {"name": "spell", "parameters": word}}
    rows = [
        {"messages": [ASK, calling()], "tools": [TIDE]},
        {"messages": [ASK, calling({"word": "w"}, name="spell")], "tools": [spell]},
    ]
    rows = json.loads(json.dumps(rows, sort_keys=True))  # as older versions of pyarrow store them
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "rows.parquet")
    expected = taught(rows)
    assert taught("rows.parquet") == expected
    assert taught(table.to_pylist()) == expected  # JSON that was once Parquet


def test_alpacas_system_and_history_come_before_the_question():
    row = {"instruction": "Q", "input": "", "output": "A", "system": "S", "history": [["q", "a"]]}
    assert taught([row]) == ["<system>S|<user>q|<assistant>⟦a|⟧<user>Q|<assistant>⟦A|⟧"]
    assert prompted(row) == "<system>S|<user>q|<assistant>a|<user>Q|<assistant>"


def test_parts_may_have_their_text_under_value():
    messages = [
        {"role": role, "content": [{"type": "text", "value": role}]} for role in ("user", "assistant")
    ]
    assert taught([{"messages": messages}]) == ["<user>user|<assistant>⟦assistant|⟧"]


# ---------------------------------------------------------------------------- it reads back

THOUGHT = "<think>\nhm\n</think>\n\n"


@pytest.mark.parametrize(
    ("jinja", "message", "expected"),
    [
        (STRIPS_THOUGHTS, reply(f"{THOUGHT}A"), f"⟦{THOUGHT}A|⟧"),
        (USUAL, reply("A", reasoning_content="hm"), f"⟦{THOUGHT}A|⟧"),
        (USUAL, reply("A", reasoning="hm"), f"⟦{THOUGHT}A|⟧"),
        (template("{{ m.reasoning_content }}:{{ m.content }}"), reply("A", reasoning="hm"), "⟦hm:A|⟧"),
        (OPENS_A_THOUGHT, reply(f"{THOUGHT}A"), "<think>\n⟦hm\n</think>\n\nA|⟧"),
        (OPENS_A_THOUGHT, reply("<think>hm</think>A"), "<think>\n⟦hm</think>A|⟧"),
        (OPENS_A_THOUGHT, reply("A"), "<think>\n⟦\n</think>\n\nA|⟧"),
        (OPENS_A_THOUGHT, calling(), f"<think>\n⟦\n</think>\n\n{WRITTEN}|⟧"),
    ],
)
def test_a_thought_is_trained_and_opens_once_and_closes(jinja, message, expected, notes):
    [text] = taught([{"messages": [ASK, message]}], jinja)
    assert text.partition("<assistant>")[2] == expected
    assert not notes()


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        ("<work>", "<work>Add.</work>7", "<work>⟦Add.</work>7|⟧"),
        ("{{ '<work>\\n' }}", "<work>\nAdd.</work>7", "<work>\n⟦Add.</work>7|⟧"),
        ("[THINK]", "[THINK]Add.[/THINK]7", "[THINK]⟦Add.[/THINK]7|⟧"),
        ("<work>", "Add.</work>7", "<work>⟦Add.</work>7|⟧"),
    ],
)
def test_a_tag_that_the_template_opens_is_not_opened_again(opening, text, expected):
    assert taught([{"messages": [ASK, reply(text)]}], template(opening=opening)) == [
        f"<user>Q|<assistant>{expected}"
    ]


def test_nor_is_one_that_ends_a_plain_prompt():
    assert taught([{"prompt": "Q <work>", "completion": "<work>A</work>"}]) == ["Q <work>⟦A</work>|⟧"]


@pytest.mark.parametrize(
    ("jinja", "messages", "cause"),
    [
        (USUAL, [reply("<think>never closed")], "open once"),
        (template(opening="<think></think>"), [reply(f"{THOUGHT}A")], "opened <think>"),
        (template(opening="<work>"), [reply("Well. <work>A</work>")], "opened <work>"),
        (BARE_CALLS, [calling(content="I will look.")], "template drops"),
        (template(call=""), [calling()], "drops 'tide'"),
        (USUAL, [calling("port=East")], '"arguments"'),
        (USUAL, [reply("", tool_calls=[{"name": "tide", "params": {"port": "East"}}])], '"arguments"'),
        (USUAL, [reply("I will look."), calling()], "its own"),
        (USUAL, [reply("A", thinking=[{"type": "text", "text": "Hm"}])], "reasoning"),
        (USUAL, [reply([{"type": "audio"}])], "content part"),
        (USUAL, [{"role": "asistant", "content": "A"}, ASK, reply("B")], "no role 'asistant'"),
        (USUAL, [reply("A", weight=0.5)], "weight must be"),
        (USUAL, [reply("A", weight=-1), ASK, reply("B")], "weight must be"),
        (USUAL, [reply("A"), ASK | {"train": True}, reply("B")], "only the assistant's"),
    ],
)
def test_what_cannot_be_trained_as_it_is_written_is_refused(jinja, messages, cause):
    with pytest.raises(UserError, match=f"row 2 .*{cause}"):
        taught(
            [{"messages": [ASK | {"content": "P"}, reply("A", weight=0)]}, {"messages": [ASK, *messages]}],
            jinja,
        )


@pytest.mark.parametrize(
    "text", ["<tool_call>tide(East)</tool_call>", json.dumps([ASK, reply("A")]), "[1, 2]"]
)
def test_a_reply_that_is_text_is_trained_as_text(text):
    assert taught([{"instruction": "Q", "output": text}]) == [f"<user>Q|<assistant>⟦{text}|⟧"]


def test_no_note_says_that_a_template_ignores_what_it_shows(notes):
    history = {"prompt": [ASK, calling(), {"role": "tool", "content": "3 m"}]}
    assert json.dumps(FUNCTION) in prompted(history, BARE_CALLS)
    assert WRITTEN in prompted(history, helpers.TEMPLATE)  # it has no place for calls, so we write them out
    assert not notes()


def test_a_chat_beyond_the_context_is_refused_before_its_turns_are_rendered(monkeypatch):
    assert taught([{"messages": [ASK, reply("A")] * 60}]) == ["<user>Q|<assistant>⟦A|⟧" * 60]
    monkeypatch.delattr("plaingrpo.data.replies.Conversation.sequences")
    with pytest.raises(UserError, match="context"):
        taught([{"messages": [ASK, reply("A")] * 6000}])


# ---------------------------------------------------------------------------- nothing is dropped in silence


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"train": "false"}])
def test_a_turn_without_weight_is_seen_but_not_trained(mark):
    messages = [ASK, reply("wrong", **mark), ASK, reply("right")]
    assert taught([{"messages": messages}]) == ["<user>Q|<assistant>wrong|<user>Q|<assistant>⟦right|⟧"]


def test_a_file_whose_every_weight_is_0_is_refused():
    with pytest.raises(UserError, match="weight 0"):
        taught([{"messages": [ASK, reply("A", weight=0)]}])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("label", True, False), ("Correct", "1", "0"), ("weight", 1, 0.5), ("score", 1, -1)],
)
def test_a_rejected_demonstration_is_refused(name, good, bad):
    row = {"question": "Q", "output": "A"}
    assert taught([row | {name: good}]) == ["<user>Q|<assistant>⟦A|⟧"]
    with pytest.raises(UserError, match=f"row 2 .*its {name} is"):
        taught([row | {name: good}, row | {name: bad}])


def test_a_label_that_is_a_class_is_no_verdict():
    assert len(taught([{"question": "Q", "output": "A", "label": n} for n in range(3)])) == 3


def test_a_rows_own_variables_reach_the_template(notes):
    row = {"prompt": [ASK], "chat_template_kwargs": {"enable_thinking": False}}
    assert prompted(row) == "<user>Q|<assistant><think></think>"
    assert taught([row | {"completion": "A"}]) == ["<user>Q|<assistant><think></think>⟦A|⟧"]
    assert not notes()
    with pytest.raises(UserError, match="never uses thinking"):
        prompted(row | {"chat_template_kwargs": {"thinking": False}})


@pytest.mark.parametrize("value", [False, 0, 1.5, "text", [TIDE], {"a": 1}])
def test_metadata_stops_nothing_whatever_its_type(value, capsys):
    row = {"messages": [ASK | {"odd_key": value}, reply("A")], "odd_column": value}
    for read in (lambda: taught([row]), lambda: prompted(row)):
        read()
        assert "odd_column" in capsys.readouterr().out


# ---------------------------------------------------------------------------- a Chat never changes


def tide(port: str) -> str:
    """Gives the height of the tide.

    Args:
        port: Its name.
    """
    return "3 m"


def test_a_template_named_tool_use_serves_prompts_with_tools():
    named = [{"name": "default", "template": USUAL}, {"name": "tool_use", "template": f"TOOLS {USUAL}"}]
    assert prompted({"prompt": [ASK]}, named) == "<user>Q|<assistant>"
    assert prompted({"prompt": [ASK]}, named, tools=[tide]).startswith("TOOLS ")


def test_a_tasks_options_apply_to_its_prompts_and_leave_the_chat_as_it_was():
    file, options = options_for([{"prompt": [ASK], "answer": "1"}], USUAL)
    chat = load(options["model"]).chat
    before = chat.encode([ASK])
    cfg = Config(**options, train_file=file, chat_template_kwargs={"enable_thinking": False})
    prompt = prompt_of(open_tasks(cfg, chat, tools=[tide])[0])
    assert "height of the tide" in prompt
    assert prompt.endswith("<think></think>")
    assert chat.encode([ASK]) == before


def test_a_runs_tools_are_gone_from_the_next_run_on_the_same_model():
    file, options = options_for([{"prompt": [ASK], "answer": "1"}], USUAL)
    loaded = load(options.pop("model"))
    cfg = Config(**options, train_file=file, max_steps=1, num_generations=2, per_device_train_batch_size=2)
    for name, tools in {"with": [tide], "without": []}.items():
        list(helpers.train(replace(cfg, output_dir=name), model=loaded, tools=tools))
        assert ("tide" in helpers.Folder(name).rollouts[0]["prompt"]) == bool(tools)


# ---------------------------------------------------------------------------- rarer shapes

TEXT = {"type": "text", "text": "A"}
SHAPES_OF_A_THOUGHT = {
    "beside an empty key": reply("A", reasoning_content="", reasoning="Hm"),
    "a part beside an empty key": reply([{"type": "thinking", "thinking": "Hm"}, TEXT], reasoning=""),
    "beside a switch": reply("A", thinking=False, reasoning="Hm"),
    "a part with content": reply([{"type": "reasoning", "content": "Hm"}, TEXT]),
}


@pytest.mark.parametrize("message", SHAPES_OF_A_THOUGHT.values(), ids=SHAPES_OF_A_THOUGHT)
def test_reasoning_is_trained_wherever_the_message_keeps_it(message):
    assert taught([{"messages": [ASK, message]}]) == ["<user>Q|<assistant>⟦<think>\nHm\n</think>\n\nA|⟧"]


def test_a_template_that_forgets_earlier_calls_is_refused():
    forgetful = template(call=f"{{% if m is sameas messages[-1] %}}{HERMES}{{% endif %}}")
    with pytest.raises(UserError, match="drops tool calls"):
        taught([{"messages": [ASK, calling(), {"role": "tool", "content": "High"}, reply("A")]}], forgetful)


def test_a_list_of_replies_is_refused():
    with pytest.raises(UserError, match=r"row 1 .*output is a list"):
        taught([{"question": "Q", "output": ["A", "B"]}])


def test_a_demonstration_with_half_a_question_is_refused():
    with pytest.raises(UserError, match=r"row 1 .*context .*--prompt_template"):
        taught([{"question": "Q", "context": "Two figs.", "output": "A"}])


def test_a_prompt_that_is_json_without_speakers_is_text():
    assert prompted({"prompt": '[{"value": 3}] Add one.'}) == '[{"value": 3}] Add one.'
