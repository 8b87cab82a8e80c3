"""The docs' commands that need a download, transformers or TRL."""

from pathlib import Path

from helpers import Folder, run_page


def test_from_a_csv_to_transformers():
    *_, trained, resumed, ours, reply = run_page("own-data.md")
    assert (
        "prompt from question, answer from answer" in trained and "Resuming from" in resumed and reply.strip()
    )
    assert "Cairo" in ours
    assert len(Folder("runs/capitals").series("rewards/right_and_short/mean")) == 2
    assert Path("runs/capitals/report.html").exists()
