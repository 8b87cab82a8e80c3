import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from plaingrpo import UserError
from plaingrpo.grpo import Config, config_of, train
from plaingrpo.report import compare_runs, write_report
from plaingrpo.report.curves import series
from plaingrpo.run_folder import log_files

import helpers
from helpers import run, write_rows

HOSTILE = "<script>alert(1)</script><img src=x>\x1b[2J\u202e"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_every_run_gets_one_offline_page_in_which_text_stays_text(base, report, capsys):
    rows = write_rows("rows.jsonl", [{"prompt": HOSTILE}] * 2)
    page = Page(run(base, train_file=rows, eval_file=rows, beta=0.1).path / "report.html")
    sources = [attrs["src"] for _, attrs in page.tags if "src" in attrs or "href" in attrs]
    assert len(sources) == 5 and all(source.startswith("data:image/svg+xml") for source in sources)
    assert (
        "script" not in dict(page.tags) and "<script>alert(1)</script><img src=x>\\x1b[2J\\u202e" in page.text
    )
    assert all(f"{when}: after" in page.text for when in ("Early", "Middle", "Late"))
    assert any(tag == "span" and 0 < float(attrs.get("title", 0)) < 1 for tag, attrs in page.tags)
    out = capsys.readouterr().out
    assert (
        "\\x1b[2J" in out
        and all(c.isprintable() or c == "\n" or ord(c) > 0x9F for c in out)
        and "\u202e" not in out
    )


def test_it_can_be_made_during_a_run_and_after_a_crash_and_without_matplotlib(base, report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    running = train(Config(**base, output_dir="out"))
    next(running)
    assert (
        "1 update logged" in Page(write_report("out")).text
        and "pip install matplotlib" in Page("out/report.html").text
    )
    running.close()
    for log in ("metrics", "rollouts"):
        with Path(f"out/{log}.jsonl").open("a", encoding="utf-8") as file:
            file.write('{"step": 1, "mode": "train", "rew')
    done = helpers.python("-m", "plaingrpo.report", "out")
    assert done.returncode == 0 and "Early: after 0 updates" in Page(done.stdout.strip()).text
    with pytest.raises(UserError, match="no run folder"):
        write_report(".")


def test_it_stays_under_5_mb_after_10000_steps(episodes):
    folder = run(episodes, beta=0.1).path
    record, group = helpers.lines(folder / "metrics.jsonl")[0], helpers.lines(folder / "rollouts.jsonl")[0]
    noisy = (
        {name: x * (1 + n * 7919 % 13) if type(x) is float else x for name, x in record.items()}
        for n in range(10_000)
    )
    write_rows(folder / "metrics.jsonl", [r | {"step": n + 1} for n, r in enumerate(noisy)])
    long = {"completion_ids": [[4] * 2000] * 16, "logps": [[-3.21] * 2000] * 16, "prompt": "<" * 100_000}
    long |= {
        name: group[name] * 4
        for name in ("rewards", "advantages", "completions", "finish_reasons", "later_turns")
    }
    with (folder / "rollouts.jsonl").open("w", encoding="utf-8") as file:
        for step in range(10_000):
            shown = step in (0, 5000, 9999)
            file.write(
                (json.dumps(group | {"step": step} | (long if shown else {})) + "\n") * (4 if shown else 1)
            )
    assert 10**6 < write_report(folder).stat().st_size < 5 * 10**6


def test_a_short_run_has_a_point_for_each_update_and_no_empty_panel(base, report):
    rewards = [helpers.function("varied"), "exact"]
    each, pooled = run(base, reward=rewards), run(base, reward=rewards, logging_steps=10, max_steps=3)
    assert len(pooled.records()) == 1
    curve = series([log_files.curves(pooled.path)], "reward")
    assert curve == {step: [x] for step, x in enumerate(each.series("reward"), 1)}
    text = Page(pooled.path / "report.html").text
    assert all(x in text for x in ("Tied groups", "Reward: varied", "Reward: exact")) and "KL to" not in text


def test_runs_that_differ_only_in_seed_are_one_group_labelled_by_what_differs(base):
    arms = [{"seed": 1}, {"seed": 2, "max_steps": 3, "save_steps": 1}, {"seed": 1, "system_prompt": HOSTILE}]
    runs = [run(base | arm) for arm in arms]
    done = helpers.python("-m", "plaingrpo.report", *(x.path for x in runs), "--output", "all.html")
    assert done.returncode == 0, done.stderr
    page, last = Page("all.html"), [x.series("reward")[-1] for x in runs[:2]]
    assert f"--system_prompt none2 runs: {runs[0].path}, {runs[1].path}" in page.text
    assert f"{sum(last) / 2:.3f} ± {abs(last[0] - last[1]) / 2**0.5:.3f}" in page.text
    assert "--seed" not in page.text and "<script>" in page.text and "script" not in dict(page.tags)
    with pytest.raises(UserError, match=r"ends in \.html"):
        compare_runs([runs[0].path], runs[0].path / "metrics.jsonl")


def titles(path):
    return [attrs["alt"].removesuffix(" by update") for tag, attrs in Page(path).tags if tag == "img"]


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr("plaingrpo.report.charts.picture", lambda *_: b"")


def test_it_draws_the_users_metrics_and_no_chart_that_is_always_0(episodes, eval_file, no_drawing):
    def reward(completions, log_metric):
        log_metric(f"mine {HOSTILE}", 2.0)
        log_metric("never", 0.0)
        return list(range(len(completions)))

    files = [eval_file, write_rows("second.jsonl", [{"prompt": "x"}])]
    options = {"eval_file": files, "eval_greedy": True, "dynamic_sampling": True, "reward": reward}
    page = write_report(run(episodes | options).path)
    *usual, own = titles(page)
    assert usual == ["Reward", "Completion length", "Entropy", "Gradient norm"]
    assert own.startswith("mine <script>") and "script" not in dict(Page(page).tags)
    assert "Always 0, and so not drawn: Tied groups; Clipping; never." in Page(page).text


def test_other_programs_are_other_arms_and_a_repeated_seed_is_flagged(base, no_drawing, capsys):
    def run_copy(name, edit, seed):
        Path(name).write_text((helpers.ROOT / "grpo.py").read_text("utf-8") + edit, "utf-8")
        folder = f"out{len(list(Path().glob('out*')))}"
        list(train(config_of(name)(**base | {"max_steps": 1}, seed=seed, output_dir=folder)))
        return folder

    folders = [run_copy("a.py", "", 1), run_copy("renamed.py", "", 2), run_copy("a.py", "EDIT = 1", 1)]
    text = Page(compare_runs(folders, "all.html")).text
    assert "2 runs: out0, out1" in text and "1 run: out2" in text and "is repeated" not in text
    assert len(set(re.findall(r"a\.py \(version (\w+)\)", text))) == 2

    folders.append(run_copy("a.py", "", 2))
    capsys.readouterr()
    text = Page(compare_runs(folders, "all.html")).text
    for shown in (text, capsys.readouterr().out):
        assert re.search(r"seed 2 is repeated, in the arm of \S+out0", shown)


def test_runs_under_an_edited_reward_file_are_another_arm(base, no_drawing):
    folders = []
    for seed, factor in enumerate([1, 1, -10]):
        Path("mine.py").write_text(
            f"def size(completions): return [{factor} * len(c) for c in completions]", "utf-8"
        )
        folders.append(run(base, reward=["mine.py:size"], seed=seed, max_steps=1).path)
    text = Page(compare_runs(folders, "all.html")).text
    assert re.findall(r"mine\.py \(version \w+\)(\d) run", text) == ["2", "1"]


@pytest.mark.parametrize("option", ["train_file", "eval_file"])
def test_runs_on_an_edited_data_file_are_another_arm(base, no_drawing, option):
    folders = []
    for seed, prompt in enumerate(["a", "a", "b"]):
        rows = write_rows("rows.jsonl", [{"prompt": f"{prompt}{n}"} for n in range(2)])
        folders.append(run(base | {option: rows}, seed=seed, max_steps=1).path)
    text = Page(compare_runs(folders, "all.html")).text
    assert re.findall(rf"{option} \(version \w+\)(\d) run", text) == ["2", "1"]


def test_it_shows_the_options_that_were_set_and_a_copys_own_also_in_a_notebook(base, no_drawing):
    config = helpers.write_copy({"    seed: int = 42\n": "    seed: int = 42\n    bonus: float = 0.25\n"})
    list(train(config(**base | {"max_steps": 1}, epsilon_high=0.28, output_dir="out")))
    page = write_report("out")
    text = Page(page).text
    for shown in ("bonus0.25", "epsilon_high0.28", "rewardvaried", "beta0.0"):
        assert shown in text
    assert "adam_beta1" not in text
    Path("cell.html").write_text(page._repr_html_(), "utf-8")
    assert Page("cell.html").tags[0][1]["srcdoc"] == page.read_text("utf-8")
    assert page.parent._repr_html_() is None


def test_a_damaged_tokenizer_is_named(base, no_drawing):
    folder = run(base, max_steps=1).path
    (folder / "tokenizer.json").write_text("{", "utf-8")
    with pytest.raises(UserError, match=r"tokenizer\.json is damaged"):
        write_report(folder)


def test_seeds_are_one_arm_though_each_holds_out_other_rows(base, no_drawing):
    folders = [run(base, eval_holdout=2, seed=seed, max_steps=1).path for seed in (1, 2, 3)]
    assert "3 runs" in Page(compare_runs(folders, "all.html")).text
