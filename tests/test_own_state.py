"""What an edited copy of grpo.py adds survives --resume: state, optimizer, buffers, metrics and source."""

import os
import signal
from pathlib import Path

import pytest

from plaingrpo import UserError
from plaingrpo.report import write_report

import helpers
from helpers import close
from helpers import run_copy as run

BEFORE_THE_LOOP = "    for step in schedule:\n"
FIRST = "        if schedule.evaluates_at(step):\n"
EVALUATION = "            yield policy.evaluate(held_out, step)\n"
CLIP = '        record["grad_norm"] = float(policy.clip_gradient())\n'
YIELD = "        yield record\n"
ADAMW = "torch.optim.AdamW(groups, cfg.learning_rate, betas, cfg.adam_epsilon, fused=True)"
RESUME = {"output_dir": "out", "resume": True}


def write_copy(*statements, start=(), replacing=None):
    """mine.py, which runs `start` before its loop, and these statements before each update."""
    changes = {
        CLIP: "".join(f"        {statement}\n" for statement in statements) + CLIP,
        BEFORE_THE_LOOP: "".join(f"    {statement}\n" for statement in start) + BEFORE_THE_LOOP,
        "import copy\n": "import collections\nimport copy\n",
    }
    helpers.write_copy(changes | (replacing or {}))


def assert_resumes(options, stop_at=2):
    whole = run(options | {"output_dir": "whole"})
    run(options | {"output_dir": "out"}, stop_at)
    run(RESUME).assert_identical(whole)
    return whole


def test_the_state_comes_back_with_its_types(base):
    write_copy(
        "record['size'] = len(repr(policy.mine))",
        "policy.mine[step] = (0.5, None, 'é', [True, math.inf], {step, 9}, collections.Counter('aab'))",
        "record['sum'] = policy.sum.add_(step)",
        start=["policy.mine = {}", "policy.sum = torch.zeros(2, dtype=torch.bfloat16)"],
    )
    assert assert_resumes(base).series("sum") == [0, 1, 3]


@pytest.mark.parametrize(
    "place",
    [
        {FIRST: "        policy.count += 1\n" + FIRST},
        {EVALUATION: EVALUATION + "            policy.count += 1\n"},
        {YIELD: "        policy.count += 1\n" + YIELD},
        {YIELD: YIELD + "        policy.count += 1\n"},
    ],
    ids=["first line", "after evaluating", "before the yield", "last line"],
)
@pytest.mark.parametrize("logging_steps", [1, 3], ids=["stopped at an update", "stopped at an evaluation"])
def test_a_change_on_any_line_of_the_loop_resumes(base, eval_file, place, logging_steps):
    write_copy("record['count'] = policy.count", start=["policy.count = 0"], replacing=place)
    options = {"eval_file": eval_file, "eval_steps": 1, "logging_steps": logging_steps}
    assert assert_resumes(base | options).series("count")[-1] > 0


def test_a_signal_between_the_update_and_the_last_line_loses_nothing(base):
    helpers.require_posix()
    stop = f"        if step == 1 and not policy.cfg.resume: os.kill({os.getpid()}, {int(signal.SIGINT)})\n"
    count = "        policy.count += 1\n"
    write_copy(
        "record['count'] = policy.count",
        start=["policy.count = 0"],
        replacing={YIELD: stop + count + YIELD + count},
    )
    with pytest.raises(KeyboardInterrupt, match="checkpoint-2"):
        run(base | {"output_dir": "out"})
    assert run(RESUME).series("count") == [0, 2, 4]


def test_the_state_is_saved_as_of_the_last_update_and_not_as_of_the_crash(base):
    statements = [
        "policy.count += 1",
        "record['count'] = policy.count",
        "assert step < 2 or policy.cfg.resume",
    ]
    write_copy(*statements, start=["policy.count = torch.zeros(())"])
    with pytest.raises(AssertionError):
        run(base | {"output_dir": "out"})
    assert run(RESUME).series("count") == [1, 2, 3]


@pytest.mark.parametrize(
    "value",
    ["object()", "collections.defaultdict(int)", "collections.deque()", "[[]] * 2", "torch.Size([1])"],
)
def test_what_no_checkpoint_could_give_back_is_refused_by_name(base, value):
    write_copy(f"policy.mine = {value} if step else 0")
    with pytest.raises(UserError, match=r"(?s)policy.mine.*checkpoint-1"):
        run(base | {"output_dir": "out"})


@pytest.mark.parametrize(
    ("start", "change"),
    [
        ("0", "mine += 1"),
        ("0", "mine = policy.batch"),
        ("torch.zeros(2)", "mine += 1"),
        ("collections.deque()", "mine.append(step)"),
        ("collections.defaultdict(lambda: 0)", "mine[step] += 1"),
        ("random.Random(0)", "mine.random()"),
        ("nn.Linear(1, 1)", "mine(torch.ones(1)).backward()"),
    ],
)
def test_state_in_a_variable_of_the_loop_is_refused(base, start, change):
    write_copy(change, start=[f"mine = {start}", "limit = 3"])
    with pytest.raises(UserError, match=r"policy.mine"):
        run(base | {"output_dir": "out"})


def test_a_variable_may_name_what_is_saved_anyway(base):
    names = "model, optimizer, weights = policy.model, policy.optimizer, list(policy.model.parameters())"
    start = [names, "seen = policy.seen = []", "log = sys.stdout", "teacher = copy.deepcopy(model)"]
    write_copy("seen.append(step)", "record['seen'] = len(seen)", start=start)
    assert assert_resumes(base).series("seen") == [1, 2, 3]


def test_state_that_a_sampling_rank_lacks_is_refused(base):
    line = "            total += loss.item()\n"
    write_copy(replacing={line: line + "            self.passed = True\n"})
    options = base | {"output_dir": "out", "sampler_ranks": 1}
    assert [helpers.finish(process) for process in helpers.start_ranks(2, refused, options)] == [0, 0]


def refused(options):
    with pytest.raises(UserError, match="ranks differ"):
        run(options)


def test_an_edit_may_sample_before_the_loop(base):
    start = ["policy.weigh(policy.score(policy.roll_out(task, [0], 'early'), task))"]
    write_copy(start=start)
    close(assert_resumes(base).weights, helpers.run(base).weights, 0)


@pytest.mark.parametrize("line", ["policy.update(0.1)", "yield policy.evaluate(held_out, 0)"])
def test_an_update_or_a_record_before_the_loop_is_refused(base, eval_file, line):
    write_copy(start=[line])
    with pytest.raises(UserError, match="for step in schedule"):
        run(base | {"output_dir": "out", "eval_file": eval_file})


def test_what_runs_only_for_the_logs_leaves_the_state_alone(base, eval_file):
    weigh = "        batch = to_batch(rollouts)\n"
    write_copy(
        "record['count'] = policy.count",
        start=["policy.count = 0"],
        replacing={weigh: weigh + "        self.count += 1\n"},
    )
    assert run(base | {"eval_file": eval_file, "output_dir": "out"}).series("count") == [1, 2, 3]


def test_an_edit_may_skip_an_update(base):
    write_copy("if step == 1: continue")
    assert assert_resumes(base | {"max_steps": 4}, stop_at=3).series("step")[-1] == 4


@pytest.mark.parametrize(
    "optimizer",
    ["SGD(groups)", "SGD(groups, momentum=0.9)", "Adafactor(groups)", "NAdam(groups)", "Rprop(groups)"],
)
def test_any_optimizer_resumes(base, optimizer):
    write_copy(replacing={ADAMW: f"torch.optim.{optimizer}"})
    assert_resumes(base | {"max_steps": 4})


def test_another_optimizer_is_refused_on_resume(base):
    write_copy()
    run(base | {"output_dir": "out"}, stop_at=1)
    write_copy(replacing={ADAMW: "torch.optim.SGD(groups)"})
    with pytest.raises(UserError, match=r"AdamW.*SGD"):
        run(RESUME)


def test_buffers_and_modules_resume(base):
    start = ["policy.model.register_buffer('count', torch.zeros(()))", "policy.mine = nn.RMSNorm(1)"]
    statements = ["policy.model.count += 1", "policy.mine.weight.data *= 2"]
    write_copy(*statements, "record['count'] = policy.model.count + policy.mine.weight.detach()", start=start)
    assert assert_resumes(base).series("count") == [3, 6, 11]


def test_extra_columns_come_back_with_a_batch_that_is_still_in_use(base):
    weigh = "                batch = policy.weigh(rollouts)\n"
    extra = "                batch.extra['twice'] = 2 * batch.sampler_logps\n"
    write_copy("record['twice'] = policy.batch.extra['twice']", replacing={weigh: weigh + extra})
    twice = assert_resumes(base | {"num_iterations": 3}).series("twice")
    assert twice == [twice[0]] * 3
    assert twice[0] < 0


def test_a_record_holds_the_mean_since_the_last_one_also_across_a_resume(base):
    logging = "record['mine'] = torch.tensor([step, step + 3.0, math.nan])"
    write_copy(logging)
    options = base | {"logging_steps": 3, "max_steps": 6}
    whole = run(options | {"output_dir": "whole"})
    assert whole.series("mine") == [2.5, 5.5]
    assert "<b>mine</b>" in write_report("whole").read_text("utf-8")
    write_copy("assert step < 2 or policy.cfg.resume", logging)
    with pytest.raises(AssertionError):
        run(options | {"output_dir": "out"})
    run(RESUME).assert_identical(whole)


@pytest.mark.parametrize(
    ("line", "cause"), [("['entropy'] = 1", "would hide"), ("['mine'] = 'text'", "Give a number")]
)
def test_a_metric_that_cannot_be_logged_is_refused(base, line, cause):
    write_copy(f"record{line}")
    with pytest.raises(UserError, match=cause):
        run(base | {"output_dir": "out"})


def test_a_run_keeps_its_program_and_notes_a_change(base, capsys):
    write_copy()
    first = Path("mine.py").read_bytes()
    run(base | {"output_dir": "out"}, stop_at=1)
    run(RESUME, stop_at=2)
    assert "has changed" not in capsys.readouterr().out
    write_copy("pass")
    close(run(RESUME).weights, helpers.run(base).weights, 0)
    assert "has changed" in capsys.readouterr().out
    assert Path("out/program.py").read_bytes() == first
    assert Path("out/program-2.py").read_bytes() == Path("mine.py").read_bytes()
