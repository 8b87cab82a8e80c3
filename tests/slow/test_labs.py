"""Each lab shows its effect, on the first of the seeds that the docs report."""

import re
from pathlib import Path

from helpers import ROOT, python


def lab(name):
    """The numbers in its table, by row."""
    done = python(ROOT / f"examples/{name}.py", "--seeds", "20")
    assert done.returncode == 0, done.stderr
    [picture] = Path("runs").glob("*/picture.svg")
    assert "<svg" in picture.read_text("utf-8")
    rows = [re.split(r"  +", line) for line in done.stdout.split("\n\n")[1].splitlines()[1:]]
    return {label: [*map(float, cells)] for label, *cells in rows}


def test_wrong_answers_grow_only_under_the_papers_normaliser():
    wrong = {name: row[0] for name, row in lab("length_bias").items()}
    assert wrong["grpo"] > 1.5 * max(wrong["start"], wrong["dr_grpo"], wrong["dapo"])


def test_a_higher_clip_keeps_more_entropy():
    _start, low, higher, highest = (row[0] for row in lab("clip_higher").values())
    assert low < higher < highest


def test_pass_at_1_rises_while_pass_at_64_falls():
    before, after = lab("sharpening").values()
    assert after[0] > before[0] and after[2] < before[2]
    assert "the number of tries" in Path("runs/sharpening/pass-at-k.svg").read_text("utf-8")


def test_the_proxy_rises_while_accuracy_falls_unless_kl_holds_it():
    start, free, _, held = lab("reward_hacking").values()
    assert free[0] > start[0] and free[1] < start[1] < held[1]


def test_dividing_by_the_std_prefers_the_worse_answer():
    start, scaled, unscaled = lab("difficulty_bias").values()
    assert unscaled[0] < start[0] < scaled[0] and scaled[1] < unscaled[1]


def test_exact_gradients_are_drawn_for_several_models():
    done = python(ROOT / "examples/exact_gradient.py", "--seeds", "20", "21")
    assert re.search(r"leave-one-out, summed +1.000 ± 0.000 +1.000 ± 0.000", done.stdout), done.stderr
    assert "the true gradient" in Path("runs/exact_gradient/picture.svg").read_text("utf-8")
