"""The book as a whole: lmbook/ is its export, its pages hold together, and its workflows are valid."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import nbformat
import pytest
from book import CHAPTERS, ROOT


def modules(folder):
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in folder.rglob("*.py")}


def test_the_package_is_the_export_of_the_notebooks(tmp_path):
    for pins in ("pyproject.toml", "constraints.txt"):  # another nbdev would export differently
        assert f"nbdev=={version('nbdev')}" in (ROOT / pins).read_text(encoding="utf-8")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("scratch", "runs"))
    environment = {key: value for key, value in os.environ.items() if key != "IN_TEST"}  # which silences the export
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, env=environment, check=True)
    exported, committed = modules(tmp_path / "lmbook"), modules(ROOT / "lmbook")
    differing = sorted(name for name in exported.keys() | committed.keys() if exported.get(name) != committed.get(name))
    assert not differing, "run `make export`, and delete the modules of chapters that are gone"


def test_every_chapter_has_a_title_a_promise_and_links_that_lead_somewhere():
    faults = []
    for chapter in CHAPTERS:
        cells = nbformat.read(chapter, as_version=4).cells
        if not re.fullmatch(r"# .+\n\n> .+", cells[0].source):
            faults.append(f"{chapter.name} does not open with a title and a promise")
        prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        for link in re.findall(r"\]\(([\w./-]+\.(?:ipynb|png|jpg))", prose):
            if not (chapter.parent / link).exists():
                faults.append(f"{chapter.name} links to {link}")
    assert not faults


def test_stored_outputs_hold_no_errors_and_no_absolute_paths():
    faults = []
    for chapter in CHAPTERS:
        for cell in nbformat.read(chapter, as_version=4).cells:
            for output in cell.get("outputs", []):
                texts = [value for kind, value in output.get("data", {}).items() if kind.startswith("text/")]
                shown = re.sub(r"base64,[\w+/=]+", "", "".join([output.get("text", ""), *texts]))
                if output.output_type == "error" or re.search(r"(?<![\w.])/(home|root|tmp|work|Users)/", shown):
                    faults.append(f"{chapter.name}: {shown[:200]}")
    assert not faults


def test_the_workflows_pass_actionlint():
    actionlint = shutil.which("actionlint") or shutil.which("actionlint", path=ROOT / ".tools" / "bin")
    if not actionlint:
        pytest.skip("actionlint is not installed; `make tools` gets it")
    result = subprocess.run([actionlint, *(ROOT / ".github/workflows").iterdir()], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
