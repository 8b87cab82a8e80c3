"""Users' functions behave as they do outside the trainer."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from plaingrpo import UserError
from plaingrpo.rewards.functions import Finder

import helpers
from helpers import ROOT, Folder, finish, flags, python, run, start_ranks, write_rows

WORKERS = """
import multiprocessing, time
from .util import double

def work(ids):
    return double(len(ids))

def score(completion_ids, **_):
    for _ in range(20):  # the signal comes at once, perhaps before the child has run a line
        stuck = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        stuck.start(); stuck.terminate(); stuck.join()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        forked = pool.map(work, completion_ids)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(work, completion_ids) == forked
    return forked
"""


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(("ranks", "spec"), [(1, "lib/pack/rew.py:score"), (2, "lib.pack.rew:score")])
@pytest.mark.slow
def test_a_reward_in_a_package_starts_processes_of_every_kind(base, ranks, spec):
    Path("lib/pack").mkdir(parents=True)
    for name, text in {"__init__": "", "util": "def double(x): return 2 * x", "rew": WORKERS}.items():
        Path(f"lib/pack/{name}.py").write_text(text, "utf-8")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher = [*launcher, f"--master-port={helpers.free_port()}"] if ranks > 1 else []
    program = [ROOT / "grpo.py"] if ranks == 1 else ["-m", "plaingrpo"]
    options = base | {"reward": [spec], "max_steps": 1, "output_dir": "out"}
    done = python(*launcher, *program, *flags(options), timeout=90)
    assert done.returncode == 0, done.stderr
    assert Folder("out").series("reward") == [2 * x for x in Folder("out").series("completions/mean_length")]


def test_an_orphan_does_not_hold_the_folder(base):
    helpers.require_posix()
    Path("orphan.py").write_text(
        "import os, time\ndef f(completions):\n  if not os.path.exists('pid'):\n"
        "    if not (pid := os.fork()): time.sleep(100); os._exit(0)\n"
        "    open('pid', 'w').write(str(pid)); os.kill(os.getpid(), 9)\n  return [0] * len(completions)",
        "utf-8",
    )
    process = helpers.start(run, base | {"reward": ["orphan.py:f"], "output_dir": "out"})
    while process.is_alive():
        process.join(0.05)
    try:
        assert run({"output_dir": "out", "resume": True}).series("step") == [1, 2, 3]
    finally:
        os.kill(int(Path("pid").read_text("utf-8")), signal.SIGKILL)


def test_a_file_may_have_the_name_of_a_loaded_module(base):
    Path("random.py").write_text("def f(completions): return [2] * len(completions)", "utf-8")
    assert run(base, reward=["random.py:f"]).series("reward") == [2] * 3
    assert sys.modules["random"].shuffle


def test_the_files_that_a_reward_imports_have_digests():
    files = {
        "kit/__init__.py": "",
        "kit/top.py": "import json, numpy, plaingrpo\nfrom . import near\ndef f():\n  from far.away import x",
        "kit/near.py": "import kit.top, beside",
        "kit/beside.py": "",
        "kit/unused.py": "",
        "far/away.py": "from . import top\nx = 1",
        "far/top.py": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, "utf-8")
    finder = Finder()
    finder.find("reward", "kit/top.py:f", {})
    assert set(finder.digests) == {"top.py", "__init__.py", "near.py", "beside.py", "away.py", "far/top.py"}


def test_a_later_run_in_one_process_uses_the_edited_helper(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("pays.py").write_text("import wage\ndef f(): return wage.PAY", "utf-8")
    digests = set()
    for pay in (0.25, 0.75):
        Path("wage.py").write_text(f"PAY = {pay}", "utf-8")
        finder = Finder()
        assert finder.find("reward", "pays.py:f", {})() == pay
        digests.add(finder.digests["wage.py"])
    assert len(digests) == 2


def command(options):
    sys.stdout = sys.stderr = (
        Path(f"output{os.environ['RANK']}").absolute().open("w", buffering=1, encoding="utf-8")
    )
    sys.exit(helpers.command(*flags(options | {"output_dir": "out"})))


def on_ranks(ranks, options):
    """The exit status and output of rank 0."""
    statuses = [finish(process) for process in start_ranks(ranks, command, options)]
    assert len(set(statuses)) == 1
    assert "Traceback" not in Path("output0").read_text("utf-8")
    return statuses[0], Path("output0").read_text("utf-8")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reward_may_change_directory_as_it_loads_and_as_it_runs(pictures, ranks):
    Path("away").mkdir()
    Path("moves.py").write_text(
        "import os\nos.chdir(os.path.dirname(__file__) + '/away')\n"
        "def f(completion_ids):\n  os.chdir('/')\n  return [sum(ids) for ids in completion_ids]",
        "utf-8",
    )
    assert on_ranks(ranks, pictures | {"reward": ["moves.py:f"], "save_steps": 1})[0] == 0
    config = json.loads(Path("out/config.json").read_text("utf-8"))
    assert Folder("out").weights
    assert Path(config["train_file"]) == Path("pictures.jsonl").absolute()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("flag", "body", "cause"),
    [
        ("reward", "k['log_metric']('reward', 1) or ONES", "hide ours"),
        ("reward", "[1e308 * x for x in ONES]", "returned 1e+308"),
        ("reward", "[k['log_metric']('x', x) for x in (math.inf, -math.inf, 1e308, 1e308)] and ONES", None),
        ("compute_metrics", "{'reward': 1}", "hide ours"),
        ("compute_metrics", "{'a': {np.int64(1): [np.float32(0.5), (np.bool_(1), math.inf)]}}", None),
        ("env", "'\\ud800'", "surrogate"),
    ],
)
def test_odd_results_are_logged_or_refused_by_name(base, eval_file, ranks, flag, body, cause):
    body = body.replace("ONES", "[1] * len(k['prompts'])")
    Path("odd.py").write_text(f"import math, numpy as np\ndef f(*a, **k): return {body}", "utf-8")
    status, said = on_ranks(ranks, base | {flag: "odd.py:f", "eval_file": eval_file, "max_steps": 1})
    assert status == (2 if cause else 0)
    assert (cause or "") in said
    if not cause:
        expected = {"reward": ("x", [None]), "compute_metrics": ("eval_a", [{"1": [0.5, [True, None]]}] * 2)}
        assert Folder("out").series(expected[flag][0]) == expected[flag][1]


@pytest.mark.slow
def test_a_reward_may_log_no_metric_of_ours_and_any_other(base, eval_file):
    def logging(name):
        return lambda prompts, log_metric: log_metric(name, 7) or [0] * len(prompts)

    base |= {"max_steps": 1, "beta": 0.1, "eval_file": eval_file, "eval_greedy": True}
    for name in {
        name.removeprefix("eval_") for r in helpers.lines(run(base).path / "metrics.jsonl") for name in r
    }:
        with pytest.raises(UserError, match="hide ours"):
            run(base, reward=logging(name.replace("varied", "<lambda>")))
    assert run(base, beta=0, reward=logging("kl")).series("kl") == [7]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verls_compute_score(base, ranks, kind):
    Path("verls.py").write_text(
        f"{kind} compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "  assert (data_source, ground_truth, type(solution_str)) == ('qa', {'target': ['a']}, str)\n"
        "  return {'score': extra_info['n'] + len(solution_str), 'pred': solution_str}",
        "utf-8",
    )
    row = {"data_source": "qa", "prompt": [{"role": "user", "content": "Q"}], "extra_info": {"n": 100}}
    rows = write_rows("rows.jsonl", [row | {"reward_model": {"ground_truth": {"target": ["a"]}}}] * 4)
    assert on_ranks(ranks, base | {"train_file": rows, "reward": "verls.py:compute_score"})[0] == 0
    for line in Folder("out").rollouts:
        assert line["rewards"] == [100 + len(text) for text in line["completions"]]
        assert line["extra"][0]["pred"] == line["completions"][0]


def test_verls_plain_score_gets_the_detected_answer(base):
    done = run(
        base, reward=lambda solution_str, ground_truth: np.float32(ground_truth), shuffle_dataset=False
    )
    assert math.isclose(done.series("reward")[1], 2.5)
