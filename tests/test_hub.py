"""The hub, as a stand-in on loopback that serves the folders under `served/`."""

import gzip
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pyarrow
import pyarrow.parquet
import pytest

import helpers
from helpers import ROOT, Folder, flags, python

pytestmark = pytest.mark.slow  # each test starts the real command
FIRST, SECOND, MISSING = "a" * 40, "b" * 40, "c" * 40


class Handler(BaseHTTPRequestHandler):
    """served/OWNER/NAME/COMMIT holds the files. Every branch is the last commit. `status` overrides all."""

    def do_GET(self):
        words = [unquote(word) for word in urlparse(self.path).path.split("/")[1:]]
        is_api, words = (
            words[0] == "api",
            [word for word in words if word not in ("api", "models", "datasets")],
        )
        (owner, name, action, revision), rest = [*words, "revision", "main"][:4], words[4:]
        with Path(self.server.root, "revisions").open("a", encoding="utf-8") as log:
            print(revision, file=log)
        commits = sorted(Path(self.server.root, "served", owner, name).glob("*"))
        folder = next((path for path in commits if path.name == revision), commits[-1] if commits else None)
        files = (
            {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")} if folder else {}
        )
        announced = Path(self.server.root, "announced")
        if revision == MISSING:
            body = None
        elif not folder or not is_api:
            body = files.get("/".join(rest))
        elif action == "tree":
            listed = [{"type": "file", "path": n, "size": len(x), "oid": tag(x)} for n, x in files.items()]
            body = json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            commit = (
                announced.read_text("utf-8") if announced.exists() and revision == "main" else folder.name
            )
            body = json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}).encode()
        forced = Path(self.server.root, "status")
        self.send_response(int(forced.read_text("utf-8")) if forced.exists() else 200 if body else 404)
        headers = {"Content-Length": len(body or b""), "ETag": tag(body or b""), "Retry-After": 0}
        for key, value in (headers | {"X-Repo-Commit": folder.name if folder else FIRST}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub():
    """Yields a function that runs the command against the stand-in."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = Path.cwd()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        environment |= {
            "HF_HOME": str(Path("cache").absolute()),
            "HF_HUB_CACHE": str(Path("cache/hub").absolute()),
        }
        environment["NO_PROXY"] = "127.0.0.1"
        yield lambda options, **more: python(ROOT / "grpo.py", *flags(options), **environment | more)
        server.shutdown()


def test_gsm8k_comes_from_the_hub(hub, model):
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(12)]
    (folder := Path("served/openai/gsm8k", FIRST, "main")).mkdir(parents=True)
    for split, part in (("train", rows[:8]), ("test", rows[8:])):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(part), folder / f"{split}-00000-of-00001.parquet"
        )
    done = hub(
        {"task": "gsm8k", "model": model, "max_steps": 1, "max_completion_length": 4, "output_dir": "out"}
    )
    assert done.returncode == 0, done.stderr
    assert "train-00000-of-00001.parquet: 8 rows" in done.stdout
    assert len(Folder("out").series("eval_reward")) == 2


CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: easy/a-*}, {split: validation, path: easy/b-*}]
- config_name: hard
  data_files: [{split: train, path: hard/a-*}]
---
"""


@pytest.mark.parametrize("has_card", [True, False])
def test_trls_dataset_options_find_the_files_of_a_config_and_its_splits(hub, base, has_card):
    root, (train, held) = Path("served/me/sums", FIRST), ("a", "b") if has_card else ("train", "validation")
    for name, size in {
        f"easy/{train}-0": 3,
        f"easy/{train}-1": 4,
        f"easy/{held}-0": 2,
        "hard/a-0": 9,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        helpers.write_rows(root / f"{name}.jsonl", [{"prompt": f"{name} {n}"} for n in range(size)])
    (root / "README.md").write_text(CARD if has_card else "Sums.", "utf-8")
    base = {name: x for name, x in base.items() if name != "train_file"} | {"dataset_name": "me/sums"}
    done = hub(base | {"dataset_config": "easy", "dataset_test_split": "validation", "output_dir": "out"})
    assert done.returncode == 0, done.stderr
    assert "#easy/train: 7 rows" in done.stdout
    assert "#easy/validation: 2 rows" in done.stdout
    assert not list(Path("cache").rglob("hard"))
    assert FIRST in json.loads(Path("out/config.json").read_text("utf-8"))["train_file"]
    if has_card:
        assert "easy, hard" in hub(base).stderr


def test_an_edit_on_the_hub_cannot_block_a_resume(hub, base):
    base["lr_scheduler_type"] = "constant"
    shutil.copytree(base["model"], Path("served/me/tiny", FIRST))
    assert hub(base | {"model": "me/tiny", "max_steps": 1, "output_dir": "out"}).returncode == 0
    assert json.loads(Path("out/config.json").read_text("utf-8"))["model_revision"] == FIRST
    helpers.write_model(Path("served/me/tiny", SECOND), initializer_range=0.1)
    shutil.rmtree("cache")
    done = hub({"output_dir": "out", "resume": True, "max_steps": 3, "model": "me/tiny"})
    assert done.returncode == 0, done.stderr
    Folder("out").assert_identical(helpers.run(base))


def test_a_mirror_that_announces_a_commit_it_lacks_still_gives_its_model(hub, base):
    shutil.copytree(base["model"], Path("served/me/tiny", FIRST))
    Path("announced").write_text(MISSING, "utf-8")
    done = hub(base | {"model": "me/tiny", "max_steps": 1, "output_dir": "out"})
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("out/config.json").read_text("utf-8"))["model_revision"] == FIRST


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("404", "does not serve it"),
        ("429", "rate limit"),
        ("503", "(503)"),
        ("network", "cannot be reached"),
        ("cache", "HF_HOME"),
    ],
)
def test_a_failed_download_names_its_real_cause(hub, base, fault, cause):
    shutil.copytree(base["model"], Path("served/me/tiny", FIRST))
    if fault != "network":
        Path("cache" if fault == "cache" else "status").write_text(fault, "utf-8")
    more = {"HF_ENDPOINT": f"http://127.0.0.1:{helpers.free_port()}"} if fault == "network" else {}
    done = hub(base | {"model": "me/tiny"}, **more)
    assert done.returncode == 2, done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert cause in done.stderr, done.stderr


@pytest.mark.parametrize("path", ["@refs/convert/parquet/en/train", "@refs%2Fconvert%2Fparquet/en/tr*/*.gz"])
def test_a_folder_or_a_glob_at_a_revision_with_slashes(hub, base, path):
    lines = Path(base["train_file"]).read_text("utf-8").splitlines(keepends=True)
    for name, part in {"train/0": lines[:2], "train/1": lines[2:], "test/0": lines}.items():
        (file := Path("served/me/set", FIRST, f"en/{name}.jsonl.gz")).parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(gzip.compress("".join(part).encode()))
    done = hub(base | {"train_file": f"hf://datasets/me/set{path}", "output_dir": "out"})
    assert done.returncode == 0, done.stderr
    assert "refs/convert/parquet" in Path("revisions").read_text("utf-8").split(), done.stderr
    assert f"me/set@{FIRST}/en/tr" in json.loads(Path("out/config.json").read_text("utf-8"))["train_file"]
    Folder("out").assert_identical(helpers.run(base))
