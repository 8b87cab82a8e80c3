"""Each way to install, used from a folder that has a model.py and a grpo.py of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, Folder, flags, python

CORE = ["grpo.py", "model.py", "sampler.py", "collate.py"]


@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
def test_install_and_train(base, kind, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT / "plaingrpo", clone / "plaingrpo", ignore=shutil.ignore_patterns("__pycache__"))
    for name in [*CORE, "pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
        subprocess.run([*git, *words], cwd=clone, check=True, capture_output=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    if kind == "wheel":
        assert python("-m", "pip", "wheel", *offline, "-w", "dist", clone).returncode == 0
    what = {
        "wheel": [*Path("dist").glob("*.whl")],
        "git": [f"git+{clone.as_uri()}"],
        "editable": ["-e", clone],
    }[kind]
    done = python("-m", "pip", "install", *offline, "--target", site, *what, PYTHONPATH="")
    assert done.returncode == 0, done.stderr
    assert not list(site.glob("*.py"))
    assert not list(site.rglob("*.pyi"))
    if kind == "editable":  # an edit to the clone acts
        with (clone / "sampler.py").open("a", encoding="utf-8") as file:
            file.write("print('edited')\n")
    else:
        assert {file.name for file in site.glob("plaingrpo/reference/*.py")} == set(CORE)

    # This reads the .pth files, and hides any checkout, which the environment may have installed too.
    hide = "sys.path[:] = [path for path in sys.path if not os.path.exists(path + '/grpo.py')]"
    (site / "sitecustomize.py").write_text(
        f"import os, site, sys; {hide}; site.addsitedir({str(site)!r})", "utf-8"
    )
    for name in CORE:
        Path(name).write_text("MINE = 0.25\n", "utf-8")
    Path("mine.py").write_text(
        "import model\ndef score(completions, **_): return [model.MINE] * len(completions)", "utf-8"
    )
    options = base | {"reward": ["mine.py:score"], "max_steps": 1, "output_dir": "out"}
    program = (
        [shutil.which("plaingrpo", path=site / "bin")]
        if kind == "wheel"
        else [sys.executable, "-m", "plaingrpo"]
    )
    done = subprocess.run(
        [*program, *flags(options)], env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert (b"edited" in done.stdout) == (kind == "editable")
    assert Folder("out").series("reward") == [0.25]


def test_the_product_imports_no_peer_and_no_extra():
    code = "import sys, plaingrpo.grpo, plaingrpo.audit; print(*sys.modules)"
    loaded = set(python("-c", code).stdout.split())
    assert "plaingrpo.model" in loaded
    assert not loaded & {"transformers", "trl", "peft", "PIL", "pyarrow", "matplotlib", "model", "grpo"}
