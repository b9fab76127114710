"""The benchmarks page and the README say what the file of results says."""

import json
import re
import shutil

import figures
import pytest
from book import ROOT, read


@pytest.fixture
def results(tmp_path):
    """The recorded results, with a copy of the pages that are drawn from them."""
    (tmp_path / "nbs" / "reference").mkdir(parents=True)
    for name in (figures.PAGE, figures.INDEX):
        shutil.copy(ROOT / name, tmp_path / name)
    return json.loads((ROOT / figures.RESULTS).read_text(encoding="utf-8"))


def redrawn(root, results):
    (root / figures.RESULTS).write_text(json.dumps(results), encoding="utf-8")
    return {path.relative_to(root).as_posix(): text for path, text in figures.outdated(root).items()}


def test_the_page_and_the_index_agree_with_the_results():
    assert not list(figures.outdated()), "run `make figures`"


def test_the_readme_has_the_headline_of_the_index():
    def words(text):  # Quarto curls quotes, redraws a table's rule and moves links
        return re.findall(r"\w+(?:[.,]\d+)*", re.sub(r"\]\(.*?\)", "", text))

    [headline] = (cell.source for cell in read(ROOT / figures.INDEX).cells if cell.source.startswith(figures.HEADLINE))
    section = re.search(rf"(?ms)^{figures.HEADLINE}.*?(?=^## |\Z)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert words(section[0]) == words(headline), "run `make figures`"


def test_a_new_figure_reaches_both_pages(tmp_path, results):
    for table in results["tables"].values():
        table["rows"][0]["seconds"] = 987_654
    assert ["987,654" in text for text in redrawn(tmp_path, results).values()] == [True, True]


def test_the_page_says_nothing_of_a_benchmark_that_was_not_recorded(tmp_path, results):
    for name in {command.split()[2] for command in results["tables"]}:
        tables = {command: table for command, table in results["tables"].items() if command.split()[2] != name}
        page = redrawn(tmp_path, results | {"tables": tables})[figures.PAGE]
        assert f"bench/{name}.ipynb" not in page and all(command in page for command in tables)


def test_a_usual_recipe_never_stands_without_the_tuned_one():
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    assert not [line for line in lines if "usual recipe" in line and "tuned Trainer" not in line]


def test_every_benchmark_has_a_section():
    from lmbook.cli.tool_commands import BENCHMARKS

    assert sorted(figures.SECTIONS) == sorted(BENCHMARKS)
