"""lmbook works outside the checkout, installed from a wheel or from a git URL."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from book import CHAPTERS, ROOT


def call(*arguments, **options):
    result = subprocess.run([str(part) for part in arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_and_holds_the_book(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("lmbook", "nbs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("scratch", "runs", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the source archive
        [what] = (source / "dist").glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            call(*git, *arguments)
        what = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, what)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    assert files(site / "lmbook") == files(ROOT / "lmbook")
    assert {path.name for path in (site / "lmbook/book").glob("*.ipynb")} == {path.name for path in CHAPTERS}
    assert (site / "lmbook/book/images/studio.png").exists()

    installed = {"env": {**os.environ, "PYTHONPATH": str(site)}}
    assert str(site) in call(sys.executable, "-c", "import lmbook; print(lmbook.__file__)", **installed)
    call(site / "bin/lmbook", "train", "--steps", "2", "--preset", "cpu-tiny", "--out", "run", **installed)
    assert json.loads((tmp_path / "run/status.json").read_text(encoding="utf-8"))["state"] == "finished"
