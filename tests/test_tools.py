"""--tools, --chat_template_path, and environments that send several messages."""

import json
from functools import partial
from pathlib import Path
from typing import Literal

import pytest

from plaingrpo import UserError, core
from plaingrpo.collate import Completion
from plaingrpo.episodes.tool_schemas import schema
from plaingrpo.episodes.tools import Toolbox
from plaingrpo.grpo import Config, train
from plaingrpo.models import load
from plaingrpo.rewards.functions import Finder
from plaingrpo.run_folder.log_files import turns_of

import helpers
from helpers import END, ROOT, Folder, run

TEMPLATE = ROOT / "examples/calculator.jinja"
ADD = f"{ROOT}/examples/calculator.py:add"


def divide(a: float, b: float = 2) -> float:
    """Divides.

    Args:
        a: What is
            divided.
        b (float): By what.
    """
    return a / b


async def lookup(keys: list[str], how: Literal["all", "any"] | None = None) -> dict:
    """Looks up."""
    return {"found": keys}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_schema_comes_from_hints_and_the_docstring():
    a, b = (
        {"type": "number", "description": "What is divided."},
        {"type": "number", "description": "By what."},
    )
    arguments = {"type": "object", "properties": {"a": a, "b": b}, "required": ["a"]}
    made = {
        "name": "divide",
        "description": "Divides.",
        "parameters": arguments,
        "return": {"type": "number"},
    }
    assert schema(divide) == {"type": "function", "function": made}
    assert schema(lookup)["function"]["parameters"]["properties"] == {
        "keys": {"type": "array", "items": {"type": "string"}},
        "how": {"type": "string", "enum": ["all", "any"], "nullable": True},
    }
    assert list(schema(partial(divide, b=3))["function"]["parameters"]["properties"]) == ["a"]


def test_choices_in_a_docstring_become_an_enum():
    def pour(drink: str, cups: int):
        """Pours.

        Args:
            drink: What to pour (choices: ["tea (green)", " coffee"])
            cups: How many. (Choices: [1,
                2])
        """

    def vague(drink: str):
        """Pours.

        Args:
            drink: What to pour (choices: tea, coffee)
        """

    assert schema(pour)["function"]["parameters"]["properties"] == {
        "drink": {"type": "string", "enum": ["tea (green)", "coffee"], "description": "What to pour"},
        "cups": {"type": "integer", "enum": [1, 2], "description": "How many."},
    }
    with pytest.raises(UserError, match=r"drink .*JSON"):
        schema(vague)


def test_a_tool_that_cannot_be_described_is_refused():
    def untyped(x):
        """Has words."""

    with pytest.raises(UserError, match=r"untyped .*type hint"):
        schema(untyped)
    with pytest.raises(UserError, match="needs a docstring"):
        schema(lambda: 1)


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("no call", []),
        (f"<think>{call('divide', a=1)}</think>no", []),
        (f"So: {call('divide', a=1)}{call('lookup', keys=['é'])}", ["0.5", '{"found": ["é"]}']),
        ('<tool_call>{"name": "divide", "arguments": "{\\"a\\": 3}"}', ["1.5"]),
        (call("divide", a=1, b=0), ['{"error": "ZeroDivisionError']),
        (call("divide"), ['{"error": "TypeError']),
        (call("divide", c=1), ['{"error": "TypeError: divide has no argument \'c\'']),
        (call("other"), ['{"error": "NameError: there is no tool \'other\', only divide, lookup']),
        ("<tool_call>[1]</tool_call><tool_call>{", ['{"error": "ValueError', '{"error": "JSONDecodeError']),
    ],
)
def test_each_call_gets_a_result_or_an_error(text, results):
    messages, failed = Toolbox([divide, lookup]).answer(text)
    assert [m["content"][: len(x)] for m, x in zip(messages, results, strict=True)] == results
    assert failed == ["error" in x for x in results]


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("{% if tools %}", "{% if false %}", "drops tools"),
        ("call.function | tojson", "call.function.name", "write calls"),
        ("in messages %}", "in messages if message.role != 'tool' %}", "drops tool messages"),
    ],
)
def test_a_template_that_cannot_carry_calls_is_refused(base, old, new, fault):
    Path("t.jinja").write_text(TEMPLATE.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(UserError, match=fault):
        run(base, tools=[ADD], chat_template_path="t.jinja")


def script(monkeypatch, chat, reply):
    """The sampler says `reply(prompt's text, index in the group)`."""

    def sample(_model, prompts, seeds, *_, **__):
        texts = [reply(chat.decode(p, True), int(x.split()[-2])) for p, x in zip(prompts, seeds, strict=True)]
        return [
            Completion(prompt, ids := [*chat.encode(text), END], [0.0] * len(ids), "stop")
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    monkeypatch.setattr(core, "sample", sample)


def test_an_episode_with_tools(base, monkeypatch):
    first = ["7", call("divide", a=14), call("divide", a=1, b=0) + call("divide", a=4), "8"]
    chat, seen = load(base["model"]).chat, []
    script(monkeypatch, chat, lambda prompt, n: "7" if "<|im_start|>tool" in prompt else first[n])

    def reward(completions, **_):
        seen.extend(completions)
        return [float(x[-1]["content"] == "7") for x in completions]

    cfg = Config(**base | {"chat_template_path": TEMPLATE, "max_steps": 1, "output_dir": "out"})
    [record] = train(cfg, tools=[divide], reward=reward)
    assert (record["tools/call_frequency"], record["tools/failure_frequency"]) == (3 / 4, 1 / 3)
    assert (record["turns"], record["reward"]) == (1.5, 0.75)
    made = {"type": "function", "function": {"name": "divide", "arguments": {"a": 14}}}
    assert seen[1] == [
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "divide", "content": "7.0"},
        {"role": "assistant", "content": "7"},
    ]
    group = Folder("out").rollouts[0]
    assert "Tools: divide(a, b)" in group["prompt"]
    assert chat.decode(turns_of(group, 2)[1]["prompt_ids"], True).endswith(
        'by zero"}<|im_end|>\n<|im_start|>tool\n2.0<|im_end|>\n<|im_start|>assistant\n'
    )
    assert load("out/final").chat.template.text == TEMPLATE.read_text("utf-8")


def test_an_environment_may_send_several_messages(base, capsys):
    base |= {"train_file": helpers.write_rows("chats.jsonl", [{"question": "Q"}, {"question": "R"}])}
    cfg = Config(**base | {"max_turns": 2, "max_steps": 1, "output_dir": "out"})
    list(train(cfg, env=lambda row, messages: [{"role": "tool", "content": "x"}, "y"]))
    turn = turns_of(Folder("out").rollouts[0], 0)[1]
    text = load(base["model"]).chat.decode(turn["prompt_ids"], True)
    assert text.endswith("tool\nx<|im_end|>\n<|im_start|>user\ny<|im_end|>\n<|im_start|>assistant\n")
    assert turn["message"] == "x\ny"
    assert "ignores" not in capsys.readouterr().out


def test_the_calculator_runs_no_code(model):
    add = Finder().find("tools", ADD, {})
    assert add("12 + 30+1") == 43
    with pytest.raises(ValueError, match="whole numbers"):
        add("2 ** 3")
