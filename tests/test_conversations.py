"""What is trained, and what the model is shown, is what the file said. Whatever is not gets a note."""

import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plaingrpo import UserError
from plaingrpo.collate import Rollout
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import Template, load, open_model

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
    "arguments encoded twice": calling(json.dumps('{"port": "East"}')),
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


def test_a_text_and_then_a_call_are_one_turn():
    [text] = taught([{"messages": [ASK, reply("I will look."), calling()]}])
    assert text == f"<user>Q|<assistant>⟦I will look.{WRITTEN}|⟧"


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
    ("jinja", "message", "cause"),
    [
        (USUAL, reply("<think>never closed"), "a thought does not open once and close once"),
        (USUAL, calling("port=East"), "a form that --tools does not run"),
        (USUAL, reply("<tool_call>tide(East)</tool_call>"), "a form that --tools does not run"),
        (BARE_CALLS, calling(), "a form that --tools does not run"),
    ],
)
def test_what_does_not_read_back_gets_one_note(jinja, message, cause, notes):
    taught([{"messages": [ASK, reply("fine")]}, {"messages": [ASK, message]}], jinja)
    [note] = notes()
    assert cause in note and "such as row 2" in note


def test_no_note_says_that_a_template_ignores_what_it_shows(notes):
    history = {"prompt": [ASK, calling(), {"role": "tool", "content": "3 m"}]}
    assert json.dumps(FUNCTION) in prompted(history, BARE_CALLS)
    assert WRITTEN in prompted(history, helpers.TEMPLATE)  # it has no place for calls, so we write them out
    assert not notes()


def test_a_long_chat_takes_a_linear_amount_of_rendering(monkeypatch):
    render = Template.render
    rendered = []

    def counting(self, messages, opening):
        rendered.append(len(messages))
        return render(self, messages, opening)

    monkeypatch.setattr(Template, "render", counting)
    totals = []
    for turns in (6, 60):
        rendered.clear()
        assert taught([{"messages": [ASK, reply("A")] * turns}]) == ["<user>Q|<assistant>⟦A|⟧" * turns]
        totals.append(sum(rendered))
    assert totals[1] < 12 * totals[0]


# ---------------------------------------------------------------------------- nothing is dropped in silence


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"train": "false"}])
def test_a_turn_without_weight_is_seen_but_not_trained(mark):
    messages = [ASK, reply("wrong", **mark), ASK, reply("right")]
    assert taught([{"messages": messages}]) == ["<user>Q|<assistant>wrong|<user>Q|<assistant>⟦right|⟧"]


def test_a_weight_that_cannot_be_obeyed_is_named(notes):
    taught([{"messages": [ASK, reply("A", weight=0.5)]}])
    assert "weight is neither 0 nor 1" in notes()[0]
    with pytest.raises(UserError, match="each one has the weight 0"):
        taught([{"messages": [ASK, reply("A", weight=0)]}])


def test_a_rows_own_variables_reach_the_template(notes):
    row = {"prompt": [ASK], "chat_template_kwargs": {"enable_thinking": False}}
    assert prompted(row) == "<user>Q|<assistant><think></think>"
    assert taught([row | {"completion": "A"}]) == ["<user>Q|<assistant><think></think>⟦A|⟧"]
    assert not notes()
    prompted(row | {"chat_template_kwargs": {"mood": "calm"}})
    assert "mood" in notes()[0]


@pytest.mark.parametrize("value", [False, 0, 1.5, "text", [TIDE], {"a": 1}])
def test_a_column_or_a_key_that_nothing_reads_is_named_whatever_its_type(value, capsys):
    row = {"messages": [ASK | {"odd_key": value}, reply("A")], "odd_column": value}
    for read in (lambda: taught([row]), lambda: prompted(row)):
        read()
        said = capsys.readouterr().out
        assert "odd_key" in said and "odd_column" in said


def test_a_misspelt_role_is_named_since_its_turn_is_not_trained(capsys):
    misspelt = {"role": "asistant", "content": "A"}
    row = {"messages": [ASK, misspelt, ASK, reply("B")]}
    assert taught([row]) == ["<user>Q|<asistant>A|<user>Q|<assistant>⟦B|⟧"]
    assert "unusual roles: 'asistant'." in capsys.readouterr().out
    prompted(row)
    assert "unusual roles: 'asistant'." in capsys.readouterr().out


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
    assert "height of the tide" in prompt and prompt.endswith("<think></think>")
    assert chat.encode([ASK]) == before


def test_a_runs_tools_are_gone_from_the_next_run_on_the_same_model():
    file, options = options_for([{"prompt": [ASK], "answer": "1"}], USUAL)
    loaded = load(options.pop("model"))
    cfg = Config(**options, train_file=file, max_steps=1, num_generations=2, per_device_train_batch_size=2)
    for name, tools in {"with": [tide], "without": []}.items():
        list(helpers.train(replace(cfg, output_dir=name), model=loaded, tools=tools))
        assert ("tide" in helpers.Folder(name).rollouts[0]["prompt"]) == bool(tools)


# ---------------------------------------------------------------------------- rarer shapes

SHAPES_OF_A_THOUGHT = {
    "beside an empty key": reply("A", reasoning_content="", reasoning="Hm"),
    "a part beside an empty key": reply([{"type": "thinking", "thinking": "Hm"}, "A"], reasoning=""),
    "beside a switch": reply("A", thinking=False, reasoning="Hm"),
    "a part with content": reply([{"type": "reasoning", "content": "Hm"}, "A"]),
    "a part with a summary": reply([{"type": "reasoning", "summary": [{"text": "Hm"}]}, "A"]),
    "a list of parts": reply("A", thinking=[{"type": "text", "text": "Hm"}]),
}


@pytest.mark.parametrize("message", SHAPES_OF_A_THOUGHT.values(), ids=SHAPES_OF_A_THOUGHT)
def test_reasoning_is_trained_wherever_the_message_keeps_it(message):
    assert taught([{"messages": [ASK, message]}]) == ["<user>Q|<assistant>⟦<think>\nHm\n</think>\n\nA|⟧"]


@pytest.mark.parametrize("key", ["params", "port"])
def test_a_call_whose_arguments_have_an_unknown_place_is_refused(key):
    message = reply("", tool_calls=[{"name": "tide", key: {"port": "East"}}])
    with pytest.raises(UserError, match=f'the call of tide has "{key}", but no "arguments"'):
        taught([{"messages": [ASK, message]}])


def test_a_call_that_is_bare_json_in_the_text_gets_a_note(notes):
    taught([{"messages": [ASK, reply(f"<functioncall> {json.dumps(FUNCTION)}")]}])
    assert "a form that --tools does not run" in notes()[0]


def test_a_template_that_forgets_earlier_calls_gets_a_note(notes):
    forgetful = template(call=f"{{% if m is sameas messages[-1] %}}{HERMES}{{% endif %}}")
    rows = [{"messages": [ASK, calling(), {"role": "tool", "content": "High"}, reply("A")]}]
    taught(rows)
    assert notes() == []
    taught(rows, forgetful)
    assert "ignores tool calls in earlier turns" in notes()[0]


def test_a_list_of_replies_trains_its_first_and_says_so(notes):
    assert taught([{"question": "Q", "output": ["A", "B"]}]) == ["<user>Q|<assistant>⟦A|⟧"]
    assert "only its first item is trained" in notes()[0]


def test_a_variable_that_is_only_part_of_a_name_gets_a_note(notes):
    prompted({"question": "Q", "chat_template_kwargs": {"thinking": False, "enable_thinking": False}})
    assert notes()[0].endswith("chat_template_kwargs: thinking.")
    prompted({"question": "Q"}, flags={"chat_template_kwargs": {"thinking": False}})
    assert notes()[0].endswith(": thinking.")


def test_a_prompt_that_is_json_without_speakers_is_text():
    assert prompted({"prompt": '[{"value": 3}] Add one.'}) == '[{"value": 3}] Add one.'


def said_of(row, capsys, **flags):
    prompted({"answer": "A"} | row, flags=flags)
    return capsys.readouterr().out


def test_what_stands_beside_a_nested_prompt_is_named(capsys):
    row = {"question": {"stem": "Why?", "choices": ["up", "down"]}}
    said = said_of(row, capsys, prompt_column="question.stem")
    assert "--prompt_template '{question.stem} {question.choices:lettered}'" in said
    said = said_of(row, capsys, prompt_template="{question.stem} {question.choices:lettered}")
    assert "never sees" not in said


def test_options_that_are_records_are_not_lettered_in_silence(capsys):
    row = {"question": "Why?", "choices": [{"label": "A", "text": "up"}]}
    said = said_of(row, capsys)
    assert "never sees" in said
    assert ":lettered" not in said
    assert "choices holds a list of records" in said_of(row, capsys, prompt_template="{choices:lettered}")
