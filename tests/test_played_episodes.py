"""What tools do, and what rewards see, in episodes whose turns are given."""

import asyncio
import json
import sqlite3
from pathlib import Path

import pytest

from plaingrpo import UserError, rewards
from plaingrpo.chat.tool_calls import as_message
from plaingrpo.collate import Completion, Rollout
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import Chat, load

from helpers import END, ROOT

TEMPLATE = ROOT / "examples/calculator.jinja"


class Game:
    """A task of one row, on which episodes are played."""

    def __init__(
        self, model, tools=(), reward=lambda completions: [0], env=None, column="question", **options
    ):
        self.cfg = Config(**{"chat_template_path": TEMPLATE, "max_completion_length": 100} | options)
        rows = [{column: "3 + 4?", "answer": "7"}]
        self.task, _ = open_tasks(self.cfg, load(model).chat, rows, reward=reward, env=env, tools=tools)

    def play(self, *turns):
        rollout = Rollout(0, 0)
        for text in turns:
            ids = [*self.task.chat.encode(text), END]
            rollout.turns.append(Completion(self.task.prompt(rollout), ids, [0.0] * len(ids), "stop"))
            if not self.task.ask_environment(rollout):
                break
        rollout.reward = self.task.reward_of(rollout)
        return rollout

    def results(self, *turns):
        return [message["content"] for turn in self.play(*turns).turns for message in turn.replies]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


ADD = call("add", a=3, b=4)


def giving(result):
    def give():
        """Gives."""
        if isinstance(result, BaseException):
            raise result
        return result

    return give


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError("no words")

    __repr__ = __str__


# ---------------------------------------------------------------------------- what rewards see


def test_verls_text_has_the_calls_and_keeps_turns_apart(model):
    seen = []

    def reward(solution_str):
        return seen.append(solution_str) or 0

    Game(model, [add], reward).play(ADD, "2")
    assert seen == [f"{ADD}\ntool\n7\nassistant\n2"]

    Game(model, reward=reward, env=lambda *_: "7", column="prompt", max_turns=2).play("1", "2")
    assert seen[1] == "1\n7\n2"  # a plain prompt has no template to part them


@pytest.mark.parametrize(
    ("result", "for_model", "for_rewards"),
    [
        ([1, 7], "[1, 7]", [1, 7]),
        ([], "[]", []),
        ([("a", 1)], '[["a", 1]]', [("a", 1)]),
        ({"ok": True}, '{"ok": true}', "{'ok': True}"),
        ((1, 7), "(1, 7)", "(1, 7)"),
        (None, "None", "None"),
        (ValueError("no"), '{"error": "ValueError: no"}', "{'error': 'no'}"),
    ],
)
def test_a_result_reaches_rewards_as_trl_hands_it_over(model, result, for_model, for_rewards):
    seen, heard = [], []

    def meddles(completions):
        content = completions[0][1]["content"]
        return [content.append(0) if isinstance(content, list) else 0]

    both = [meddles, lambda completions: seen.extend(completions) or [0]]
    game = Game(model, [giving(result)], both, env=lambda _, conversation: heard.extend(conversation))
    rollout = game.play(call("give"), "7")
    assert seen[0][1] == {"role": "tool", "name": "give", "content": for_rewards}
    assert heard[2] == {"role": "tool", "name": "give", "content": for_model}
    assert f"tool\n{for_model}<|im_end|>" in game.task.chat.decode(rollout.turns[1].prompt_ids, special=True)


def test_a_list_that_allows_no_copy_is_still_a_list(model):
    database, seen = sqlite3.connect(":memory:"), []
    database.row_factory = sqlite3.Row
    give = giving(database.execute("select 1").fetchall())
    Game(model, [give], lambda completions: seen.extend(completions) or [0]).play(call("give"), "7")
    database.close()
    assert isinstance(seen[0][1]["content"], list)
    assert len(seen[0][1]["content"]) == 1


def test_overlong_holds_each_turn_to_the_limit(model):
    game = Game(model, [add], rewards.overlong)
    assert game.play(ADD, "x" * 79).reward == 0
    assert game.play(ADD.rjust(89), "x" * 84).reward == -0.5


def test_a_call_in_a_thought_that_the_prompt_opened_is_not_run(model):
    Path("t.jinja").write_text(
        TEMPLATE.read_text("utf-8").replace("assistant\n", "assistant\n<think>\n"), "utf-8"
    )
    seen = []
    game = Game(
        model, [add], lambda completions: seen.extend(completions) or [0], chat_template_path="t.jinja"
    )
    assert game.results(f"I might write {ADD} but") == []
    assert seen == [[{"role": "assistant", "content": f"I might write {ADD} but"}]]
    assert game.results(f"{ADD}?</think>{ADD}", f"And {ADD}") == ["7"]


@pytest.mark.slow
def test_many_calls_are_read_in_one_pass():
    """At this length, cutting each call out of the whole text would not end in any test run."""
    message = as_message("".join(f'<tool_call>{{"name": "{n}"}}</tool_call>x' for n in range(150_000)))
    assert (message["content"], len(message["tool_calls"])) == ("x" * 150_000, 150_000)


# ---------------------------------------------------------------------------- tools that fail


def test_async_tools_and_rewards_share_one_loop_also_in_a_notebook(model):
    loops = set()

    async def ask(n: int) -> int:
        """Asks a service."""
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return n + 1

    async def reward(completions):
        return [await ask(0)]

    async def notebook():
        return Game(model, [ask], reward).results(call("ask", n=3), "4")

    assert Game(model, [ask], reward).results(call("ask", n=1), call("ask", n=2), "3") == ["2", "3"]
    assert asyncio.run(notebook()) == ["4"]
    assert len(loops) == 1


def test_a_failing_async_reward_leaves_no_other_waiting(model):
    ended = []

    async def waits(completions):
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def fails(completions):
        raise ValueError("broken")

    with pytest.raises(UserError, match=r"'fails'.*broken"):
        Game(model, reward=[waits, fails]).play("7")
    assert ended


def test_each_kind_of_failure_of_a_tool_is_noted_once_with_its_first_error(model, capsys):
    errors = iter([OSError("no key"), OSError("still no key"), ValueError("too long")])

    def search():
        """Searches."""
        raise next(errors)

    game = Game(model, [add, search])
    game.play(ADD + call("search"), call("search"), "7")
    game.play(ADD + call("search"), "7")
    first, second = [line for line in capsys.readouterr().out.splitlines() if "failed" in line]
    assert "search" in first
    assert "OSError: no key" in first
    assert "ValueError: too long" in second


def test_calls_that_never_reach_a_tool_are_noted_once_whatever_they_name(model, capsys):
    Game(model, [add]).play("<tool_call>add(3, 4)</tool_call>", call("sum") + call("plus"), "7")
    out = capsys.readouterr().out
    assert out.count("JSONDecodeError") == 1
    assert out.count("NameError") == 1


@pytest.mark.parametrize(
    "error", [Unspeakable(), SystemExit(1), GeneratorExit()], ids=lambda x: type(x).__name__
)
def test_no_exception_in_a_tool_ends_the_run(model, error):
    [result] = Game(model, [giving(error)]).results(call("give"), "7")
    assert json.loads(result)["error"].startswith(f"{type(error).__name__}: ")


@pytest.mark.parametrize("name", ["reward", "env"])
def test_what_cannot_be_printed_still_gets_its_message(model, name):
    def raises(*_, **__):
        raise Unspeakable

    with pytest.raises(UserError, match="raised Unspeakable"):
        Game(model, **{name: raises}).play("7")
    with pytest.raises(UserError, match="returned <Unspeakable"):
        Game(model, **{name: lambda *_, **__: [Unspeakable()]}).play("7")


HUGE = "x" * 1_000_001


@pytest.mark.parametrize(
    "sender",
    [
        {"tools": [giving(HUGE)]},
        {"tools": [giving([HUGE])]},
        {"tools": [giving(ValueError(HUGE))]},
        {"tools": [giving(HUGE[:600_000])]},
        {"env": lambda *_: HUGE},
        {"env": lambda *_: [HUGE[:1000]] * 1000},
        {"env": lambda *_: {"role": "tool", "content": "", "name": HUGE}},
    ],
)
def test_a_huge_reply_ends_the_episode_before_it_is_tokenised(model, monkeypatch, capsys, sender):
    game = Game(model, **sender)
    monkeypatch.setattr(Chat, "bridge", None)
    for _ in range(2):
        [turn] = game.play(call("give") * 2, "7").turns
        assert turn.replies == []
    assert capsys.readouterr().out.count("1,000,000") == 1
