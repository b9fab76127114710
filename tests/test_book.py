"""The book as a whole: lmbook/ is its export, its pages hold together, and its workflows are valid."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import address
import book_pages
import pytest
import yaml
from book import BOOK, CHAPTERS, FULL_SCALE, PROGRESS, ROOT, SOLUTION, name_of, read
from nbdev.process import NBProcessor


def modules(folder):
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in folder.rglob("*.py")}


def test_the_package_is_the_export_of_the_notebooks(tmp_path):
    for pins in ("pyproject.toml", "constraints.txt"):  # another nbdev would export differently
        assert f"nbdev=={version('nbdev')}" in (ROOT / pins).read_text(encoding="utf-8")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("scratch"))
    environment = {key: value for key, value in os.environ.items() if key != "IN_TEST"}  # which silences the export
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, env=environment, check=True)
    exported, committed = modules(tmp_path / "lmbook"), modules(ROOT / "lmbook")
    differing = sorted(name for name in exported.keys() | committed.keys() if exported.get(name) != committed.get(name))
    assert not differing, "run `make export`, and delete the modules of chapters that are gone"


def exports(notebook):
    """The paths in lmbook/, without a suffix, that `notebook` exports to."""
    code = "\n".join(cell.source for cell in read(notebook).cells if cell.cell_type == "code")
    return [
        name.replace(".", "/") for name in re.findall(r"^#\| (?:default_exp|export[is]?) (\S+)", code, re.MULTILINE)
    ]


def test_each_module_has_one_notebook_and_source_mirrors_the_package():
    exported = {name_of(notebook): exports(notebook) for notebook in CHAPTERS}
    written = {name.removesuffix(".py") for name, text in modules(ROOT / "lmbook").items() if text} - {"_modidx"}
    assert sorted(module for found in exported.values() for module in found) == sorted(written)
    for name, found in exported.items():
        if name.startswith("source/"):
            module = name.removeprefix("source/")
            assert found == [{"package": "__init__", "main": "__main__"}.get(module, module)], name
        elif re.fullmatch(r"\d\d_\w+", name):
            assert len(found) <= 1, name
        else:
            assert re.fullmatch(r"index|(howto|reference)/\w+", name) and not found, name


def test_the_chapters_are_numbered_in_a_row_and_listed_on_the_index():
    chapters = [path.name for path in BOOK.glob("[0-9]*.ipynb")]
    assert sorted(int(name[:2]) for name in chapters) == list(range(len(chapters)))
    index = (BOOK / "index.ipynb").read_text(encoding="utf-8")
    assert not [name for name in chapters if f"]({name})" not in index]


def test_every_chapter_begins_its_code_by_installing_lmbook_where_it_is_missing():
    assert not list(address.outdated()), "run `make export`, or `python tools/address.py`"
    for chapter in BOOK.glob("[0-9]*.ipynb"):
        code = [cell.source for cell in read(chapter).cells if cell.cell_type == "code"]
        assert [place for place, source in enumerate(code) if "%pip install" in source] == [0], chapter.name


def test_one_setting_gives_the_address_to_the_chapters_the_readme_and_the_site(tmp_path, monkeypatch):
    names, at = ["README.md", "nbs/index.ipynb", "nbs/01_tokenizer.ipynb"], "https://github.com/ann/lmbook"
    (tmp_path / "nbs").mkdir()
    for name in names:
        shutil.copy(ROOT / name, tmp_path / name)
    for setting in (f'Repository = "{at}.git"', ""):
        (tmp_path / "pyproject.toml").write_text(f"[project.urls]\n{setting}", encoding="utf-8")
        changes = address.outdated(tmp_path)
        assert [at in changes[tmp_path / name] for name in names] == [bool(setting)] * 3
        for path, text in changes.items():
            path.write_text(text, encoding="utf-8")

        monkeypatch.setattr(book_pages, "repository", lambda: address.repository(tmp_path))
        page = NBProcessor(tmp_path / names[2], book_pages.ShowSource, rm_directives=False)
        page.process()
        link = "(https://colab.research.google.com/github/ann/lmbook/blob/main/nbs/01_tokenizer.ipynb)"
        assert (link in page.nb.cells[1].source) == bool(setting)


def test_no_page_installs_lmbook_by_its_name_alone():
    """It is on no index, where that name could be anybody's."""
    for path in [*CHAPTERS, *ROOT.glob("*.md")]:
        text = path.read_text(encoding="utf-8")
        assert not re.search(r"pip install [^\n`]*(?<![\w/.-])lmbook(?!\[\w+\] @)", text), path.name


def test_the_sidebar_and_its_list_of_source_show_every_notebook_once():
    def pages(entry):
        if entry == book_pages.SOURCE_INDEX:
            listed = book_pages.source_index([path.relative_to(BOOK).as_posix() for path in CHAPTERS])
            return [BOOK / link for link in re.findall(r"^- .*?\]\(/(\S+)\)", listed, re.MULTILINE)]
        if isinstance(entry, str):
            found = list(BOOK.glob(entry))
            assert found, f"the sidebar names {entry}, which is not there"
            return found
        return pages(entry["contents"]) if isinstance(entry, dict) else [page for one in entry for page in pages(one)]

    sidebar = yaml.safe_load((BOOK / "sidebar.yml").read_text(encoding="utf-8"))["website"]["sidebar"]
    assert sorted(pages(sidebar)) == CHAPTERS


def test_the_readme_links_lead_somewhere():
    links = re.findall(r"\]\(([\w./-]+)[)#]", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert links and not [link for link in links if not (ROOT / link).exists()]


def test_every_chapter_has_a_title_a_promise_and_links_that_lead_somewhere():
    faults = []
    for chapter in CHAPTERS:
        cells = read(chapter).cells
        if not re.fullmatch(r"# .+\n\n> .+", cells[0].source):
            faults.append(f"{name_of(chapter)} does not open with a title and a promise")
        prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        for link in re.findall(r"\]\(([\w./-]+\.(?:ipynb|png|jpg|svg|c|h)\b)", prose):
            if not (chapter.parent / link).exists():
                faults.append(f"{name_of(chapter)} links to {link}")
    assert not faults


def test_every_exercise_has_a_check_and_a_folded_solution():
    faults = []
    for chapter in BOOK.glob("[0-9]*.ipynb"):
        cells = read(chapter).cells
        start = next((i for i, cell in enumerate(cells) if "## Exercises" in cell.source), len(cells))
        unsolved, solved = set(), 0
        for cell in cells[start:]:
            if cell.source.startswith(SOLUTION):
                called = unsolved & set(re.findall(r"(check_\w+)\(", cell.source))
                if not called:
                    faults.append(f"{chapter.stem}: a solution calls no check of its own")
                if not cell.metadata.get("jupyter", {}).get("source_hidden"):
                    faults.append(f"{chapter.stem}: a solution is not folded; run `make outputs`")
                unsolved, solved = unsolved - called, solved + 1
            elif cell.cell_type == "code":
                unsolved |= set(re.findall(r"^def (check_\w+)", cell.source, re.MULTILINE))
        faults += [f"{chapter.stem}: {check} has no solution" for check in unsolved]
        if cells[start:] and solved < 2:
            faults.append(f"{chapter.stem} has fewer than two solved exercises")
    assert not faults


def test_stored_outputs_hold_no_errors_and_no_absolute_paths():
    faults = []
    for chapter in CHAPTERS:
        for cell in read(chapter).cells:
            for output in cell.get("outputs", []):
                texts = [value for kind, value in output.get("data", {}).items() if kind.startswith("text/")]
                shown = re.sub(r"base64,[\w+/=]+", "", "".join([output.get("text", ""), *texts]))
                if output.output_type == "error" or re.search(r"(?<![\w.])/(home|root|tmp|work|Users)/", shown):
                    faults.append(f"{name_of(chapter)}: {shown[:200]}")
    assert not faults


def test_chapters_and_how_tos_show_no_half_done_progress():
    assert PROGRESS.sub("", " 64%  Writing\n100%  mail  dates\n") == "100%  mail  dates\n"
    for page in FULL_SCALE:
        printed = "".join(output.get("text", "") for cell in read(page).cells for output in cell.get("outputs", []))
        assert not PROGRESS.findall(printed), f"run `make outputs CHAPTERS={name_of(page)}`"


def test_the_workflows_pass_actionlint():
    actionlint = shutil.which("actionlint") or shutil.which("actionlint", path=ROOT / ".tools" / "bin")
    if not actionlint:
        pytest.skip("actionlint is not installed; `make tools` gets it")
    result = subprocess.run([actionlint, *(ROOT / ".github/workflows").iterdir()], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
