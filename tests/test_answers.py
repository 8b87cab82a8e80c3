"""The built-in rewards on final answers. The expected scores are model-labelled."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plaingrpo import UserError, rewards
from plaingrpo.data.rows import Solution
from plaingrpo.rewards import algebra

from helpers import require_posix

# Each line: a gold, then replies. "⏎" is a line break.
RIGHT = Path(__file__).with_name("answers_right.txt").read_text(encoding="utf-8")
WRONG = Path(__file__).with_name("answers_wrong.txt").read_text(encoding="utf-8")


def pairs(table):
    rows = [line.replace("⏎", "\n").split(" | ") for line in table.strip().splitlines()]
    return [(reply, gold) for gold, *replies in rows for reply in replies]


@pytest.mark.parametrize("reward", [rewards.answer, rewards.math])
def test_right_answers_are_paid_and_wrong_ones_never(reward):
    assert [pair for pair in pairs(RIGHT) if reward(*zip(pair)) != [1]] == []
    assert [pair for pair in pairs(WRONG) if reward(*zip(pair)) != [0]] == []


def test_every_gold_matches_itself():
    golds = sorted({gold for _, gold in pairs(RIGHT) + pairs(WRONG)})
    assert [gold for gold in golds if rewards.answer([gold], [gold]) != [1]] == []


def test_only_math_does_algebra():
    replies = [
        r"\boxed{(x+1)^2}",
        r"The answer is $\frac{1}{\sqrt{2}}$.",
        r"\boxed{3, 1}",
        r"\boxed{(x-1)^2}",
    ]
    golds = ["x^2+2x+1", r"\frac{\sqrt2}{2}", "1, 3", "x^2+2x+1"]
    assert rewards.answer(replies, golds) == [0] * 4
    assert rewards.math(replies, golds) == [1, 1, 1, 0]


def test_math_gives_up_on_what_would_never_end_and_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(algebra, "_SECONDS", 0.5)
        assert rewards.math([r"\boxed{9^{9^{9^{9}}}}"], [r"\sqrt{2}"]) == [0]
    assert rewards.math([r"\boxed{x+x}"], ["2x"]) == [1]


def test_math_needs_no_alarm_signal_and_no_main_thread(monkeypatch):
    monkeypatch.delattr(signal, "alarm")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(rewards.math, ["x+x", "x+1"], ["2x"] * 2).result() == [1, 0]


def test_a_signal_to_stop_the_run_changes_no_verdict_of_math():
    require_posix()
    process = algebra._process_of(os.getpid(), algebra.get_ident())
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGTERM)
    assert rewards.math(["x+x"], ["2x"]) == [1]


@pytest.mark.parametrize("reward", [rewards.answer, rewards.numeric, rewards.math])
def test_a_cut_off_reply_earns_only_by_a_marked_answer_that_has_ended(reward):
    ended = [r"\boxed{12}", "<answer>12</answer> I", "#### 12\nSo", "The answer is 12. That is 3 times"]
    unclear = ["12", "So it is 12. Now", "<answer>12", "#### 12", "The answer is 12", "The answer is 12."]
    replies = ended + unclear
    golds = ["12"] * len(replies)
    assert reward(replies, golds, finish_reasons=["length"] * len(replies)) == [1] * 4 + [0] * 6


def test_words_letters_and_equations_are_cut_off_alike():
    replies = ["It is Lima", "B) a fox, since", "The answer is B", "The answer is B. A fox has"]
    assert rewards.answer(replies, ["Lima", "B", "B", "B"], finish_reasons=["length"] * 4) == [0, 0, 0, 1]
    replies = ["So 8 + 2", "<answer>8 + 2", "<answer>8 + 2</answer> is"]
    assert rewards.countdown(replies, [[8, 2]] * 3, [10] * 3, finish_reasons=["length"] * 3) == [0, 0, 1]


@pytest.mark.parametrize(
    "piece", ["9", "9 ", "\\boxed{", "\\boxed{1}", "**a", "<answer>", "answer: ", "# ", " ", "{", "1 or "]
)
def test_a_degenerate_completion_is_scored(piece):
    assert rewards.answer([piece * 5000] * 2, ["7", "Oslo"]) == [0, 0]


@pytest.mark.parametrize(
    ("start", "piece", "end"),
    [
        ("", " __a", ""),
        ("<<", "=", ""),
        ("\nA: 1", " ", "x\ny"),
        ("8", " min", " 1"),
        ("", "\\boxed{1} ", ""),
        ("", "A) a B) ", "."),
        ("", "- a\n", "b"),
    ],
)
def test_the_checker_does_not_go_back_over_a_long_completion(start, piece, end):
    """At this length, a search that starts anew from each piece would not end in any test run."""
    assert rewards.answer([start + piece * 100_000 + end], ["7"]) == [0]


def test_math_knows_units_and_decimals_but_never_rounds():
    pairs = {
        r"\boxed{\sqrt{8}\text{ cm}}": r"2\sqrt{2}",
        r"The answer is $\sqrt{25}$ meters.": "5 m",
        r"\boxed{2^{-80}}": r"\frac{1}{2^{80}}",
        r"\boxed{0.1x + 0.2x}": r"\frac{3x}{10}",
        r"\boxed{(0.5, \sqrt{4})}": r"(\frac12, 2)",
        r"\boxed{x \ge 0.5}": r"x \geq \frac{1}{2}",
        r"\boxed{5!}": "120",
    }
    assert rewards.math(list(pairs), list(pairs.values())) == [1] * len(pairs)


@pytest.mark.parametrize("reward", [rewards.answer, rewards.math, rewards.exact])
def test_a_list_is_one_value_unless_its_name_says_otherwise(reward):
    replies = ["[1, 2, 3]", "1, 2, 3", "3", "123", "3, 1, 2", "[3, 1, 2]"]
    assert reward(replies, [[1, 2, 3]] * 6) == [1, 1, 0, 0, 0, 0]
    assert reward(replies, [{"answers": [1, 2, 3]}] * 6) == [0, 0, 1, 0, 0, 0]
    assert reward(["['a', 'b']", "b"], ["['a', 'b']"] * 2) == [1, 0]
    for gold in (["a", "b"], {"target": ["a", "b"]}):
        with pytest.raises(UserError, match="list of texts"):
            reward(["a"], [gold])


def test_the_forms_of_a_gold():
    golds = [["5"], [5], {"target": "5"}, 5.0, "", None, [], "\\pi"]
    assert rewards.numeric(["5"] * 8, golds) == [1, 1, 1, 1, None, None, None, None]
    assert rewards.answer([r"\boxed{}"], [r"So it is \boxed{}."]) == [None]
    assert rewards.answer(["7"] * 2, ["In 2 steps we get 7.", Solution("In 2 steps we get 7.")]) == [0, 1]
    assert rewards.answer([[{"role": "assistant", "content": "7" + "x" * 400}]], ["7"]) == [1]
    for gold in ({"a": 1, "b": 2}, {"target": None}, b"5"):
        with pytest.raises(UserError, match="is not text"):
            rewards.answer(["5"], [gold])


def test_thinking_that_the_prompt_opened_must_end():
    assert rewards.answer(["It is 7", "hm</think>7"], ["7"] * 2, ["assistant: <think>\n"] * 2) == [0, 1]
    prompts = ["<|im_start|>assistant\n<think>\nLet me see.", "Reason in <think> tags.<|im_end|>assistant\n"]
    assert rewards.answer(["It is 7"] * 2, ["7"] * 2, prompts) == [0, 1]
