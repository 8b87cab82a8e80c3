"""--main_reward says which reward means "right", for dynamic sampling and pass@k."""

import pytest

from plaingrpo import UserError, rewards
from plaingrpo.collate import Rollout
from plaingrpo.config import Config
from plaingrpo.rewards.scoring import Scorer

from helpers import function, run, run_on_ranks


def wrong(completions):
    return [0.0] * len(completions)


def well_formed(completions):
    return [1.0] * len(completions)


def test_it_decides_ties_in_dynamic_sampling(base):
    base |= {"reward": ["answer", function("varied")], "dynamic_sampling": True, "max_steps": 1}
    base["dynamic_sampling_rounds"] = 1
    by_sum = run(base)
    assert by_sum.series("dynamic_sampling/rounds") == [0]

    by_answer = run(base, main_reward="answer")
    assert by_answer.series("dynamic_sampling/rounds") == [1]
    assert by_answer.series("reward") == by_sum.series("reward")  # no spare group was better, and all count
    run(base, main_reward=function("varied")).assert_identical(by_sum)


def test_it_decides_pass_at_k(base, eval_file):
    base |= {"reward": [wrong, well_formed], "eval_file": eval_file, "max_steps": 0}
    assert "eval_pass@1" not in run(base).records("eval")[0]
    assert run(base, reward=[rewards.answer, well_formed]).series("eval_pass@1") == [0]
    done = run(base, main_reward="wrong")
    assert (done.series("eval_pass@1"), done.series("eval_reward")) == ([0], [1])
    assert run(base, main_reward="well_formed", reward_weights=[1, 0.1]).series("eval_pass@1") == [1]


@pytest.mark.parametrize(
    ("functions", "scores", "options", "expected"),
    [
        ([rewards.answer, well_formed], [0, 1], {}, [False]),
        ([well_formed, rewards.answer], [0, 1], {}, [True]),
        ([rewards.answer], [None], {}, []),
        ([wrong], [1], {}, [True]),
        ([wrong], [0.9], {}, None),
        ([wrong], [0.9], {"pass_threshold": 0.5}, [True]),
        ([wrong, well_formed], [0, 1], {}, None),
        ([wrong, well_formed], [0, 1], {"main_reward": "wrong"}, [False]),
        ([rewards.answer, rewards.exact], [1, 0], {}, None),
        ([rewards.think_format], [1], {}, None),
    ],
)
def test_what_passes_is_known_or_left_open(functions, scores, options, expected):
    scorer = Scorer(functions, Config(**options))
    rollout = Rollout(0, 0)
    rollout.scores = dict(zip(scorer.functions, scores, strict=True))
    rollout.reward = sum(filter(None, scores))
    assert scorer.passes([rollout]) == expected


@pytest.mark.slow
def test_ranks_agree_on_it(base):
    base |= {
        "reward": [function("first_prompt_only"), function("varied")],
        "main_reward": "first_prompt_only",
    }
    base |= {"dynamic_sampling": True, "eval_file": base["train_file"], "max_steps": 2}
    done = run(base)
    assert any(done.series("dynamic_sampling/rounds"))
    run_on_ranks(2, base, per_device_train_batch_size=4).assert_equal_up_to_rounding(done)


def test_an_unknown_name_is_refused_and_an_idle_one_is_noted(base, capsys):
    with pytest.raises(UserError, match="of: varied"):
        run(base, main_reward="answer")
    run(base, main_reward="varied", max_steps=1)
    assert "--main_reward" in capsys.readouterr().out


@pytest.mark.parametrize(("prompts", "is_noted"), [(6, True), (5, False)])
def test_dynamic_sampling_without_spare_prompts_is_noted(base, capsys, prompts, is_noted):
    run(base, dynamic_sampling=True, per_device_train_batch_size=4 * prompts, max_steps=1)
    assert ("no spare prompts" in capsys.readouterr().out) == is_noted
