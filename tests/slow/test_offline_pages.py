"""The docs' commands run, and show what the text says."""

import re

from helpers import run_page


def numbers(name, text):
    return [float(x) for x in re.findall(rf'"{name}": (\S+)', text)]


def test_the_walkthrough():
    explained, loss, clip, plan, stuck, kl, weights, scale, tag = run_page("walkthrough.md")
    assert "12. How each completion's probability moved" in explained
    assert (
        max(map(abs, numbers("loss", loss))) < 0.01
        and numbers("reward", loss)[-1] > numbers("reward", loss)[0]
    )
    assert [x > 0 for x in numbers("clip_ratio/region_mean", clip)] == [False] * 4 + [True] * 2
    assert "2 prompts × 8 = 16 completions" in plan
    assert "100% of the groups tie" in stuck
    assert min(numbers("kl", kl)) > 0 and numbers("clip_ratio/region_mean", kl) == [0] * 3
    assert "dapo [0.25, 0.25]\ndr_grpo [0.125, 0.125]" in weights
    assert scale.splitlines()[0] == scale.splitlines()[1] and tag == "[0.0] [1.0]\n"


def test_runs():
    first, resumed, *_ = run_page("runs.md")
    assert first.endswith("runs/first/report.html\n") and "Resuming from" in resumed


def test_the_library():
    edited, from_python, examples = run_page("library.md")
    assert "GRPO: 10 updates" in edited and "\n10 eval\n" in from_python and examples.endswith("done\n")


def test_objectives():
    assert "--like verl stands for: --normalizer micro_batch" in run_page("objectives.md")[0]


def test_episodes():
    assert "GRPO: 20 updates" in run_page("episodes.md")[0]


def test_ranks():
    assert [out.count("GRPO: 10 updates") for out in run_page("ranks.md")] == [1, 1, 1]


def test_the_audit():
    [probed] = run_page("audit.md")
    assert "1 passed" in probed
    assert "--epsilon_high 0.28" in probed


def test_the_golden_cases():
    _, golden = run_page("traces.md")
    assert "1 passed" in golden
