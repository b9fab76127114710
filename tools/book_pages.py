"""The pages that Quarto is given: each notebook with its source shown, the sidebar, and the lists of contents."""

import ast
import re
import shutil
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from address import ROOT, colab_link, repository
from fastcore.nbio import read_nb, write_nb
from nbdev.process import Processor
from nbdev.processors import FilterDefaults, mk_cell

BOOK = ROOT / "nbs"
SOURCE_INDEX = "source/index.qmd"


class ShowSource(Processor):
    """Show `exports` cells, fold `export` cells away, and link each notebook to its module and its repository."""

    def begin(self) -> None:
        if address := repository():
            name = Path(self.nb.path_).name
            colab = name[0].isdigit() and colab_link(address, name)  # only the chapters install lmbook
            links = f"[Open in Colab]({colab}) · " * bool(colab) + f"[Repository]({address})"
            self.nb.cells.insert(1, mk_cell(f"[{links}]{{.source-link}}", "markdown"))
        for cell in list(self.nb.cells):
            if cell.cell_type == "code" and (module := cell.directives_.get("default_exp")):
                path = "lmbook/" + module.replace(".", "/")
                link = f"[This notebook exports [`{path}.py`](/{path}.html).]{{.source-link}}"
                self.nb.cells[self.nb.cells.index(cell)] = mk_cell(link, "markdown")

    def cell(self, cell: Any) -> None:
        if cell.cell_type == "markdown" and cell.source:  # a link to a C file in the checkout leads to its page
            cell.source = re.sub(r"\((?:\.\./)+(lmbook/[\w/]+\.[ch])\)", r"(/\1.html)", cell.source)
        if cell.cell_type == "code" and cell.source and {"export", "exporti"} & cell.directives_.keys():
            kinds = (ast.FunctionDef, ast.ClassDef)
            names = [node.name for node in ast.parse(cell.source).body if isinstance(node, kinds)]
            label = ", ".join(f"`{name}`" for name in names) or ("imports" if "import " in cell.source else "constants")
            cell.source = f'#| code-fold: true\n#| code-summary: "Source: {label}"\n{cell.source}'


def plain_html(notebook: Any) -> None:
    """Hand HTML outputs over as raw blocks of Markdown. For an HTML output, Quarto loads scripts from another host."""
    for cell in notebook.cells:
        for shown in (output.get("data", {}) for output in cell.get("outputs", [])):
            if "text/html" in shown:
                shown["text/markdown"] = f"`````{{=html}}\n{''.join(shown.pop('text/html'))}\n`````\n"


def heading(name: str) -> tuple[str, str]:
    """The title and the promise of the notebook at this path in nbs/."""
    title, promise = read_nb(BOOK / name).cells[0].source.split("\n\n")
    return title.removeprefix("# "), promise.removeprefix("> ")


def number(name: str) -> int | None:
    """A chapter's number. Other pages have none."""
    return int(name[:2]) if name[:2].isdigit() else None


def sidebar(names: Sequence[str]) -> list[Any]:
    """The entries of sidebar.yml for these pages. A pattern's pages come in their order in the index's table."""
    prose = "\n".join(cell.source for cell in read_nb(BOOK / "index.ipynb").cells)
    links = re.findall(r"\]\((\S+?)\)", "".join(re.findall(r"^\|.*", prose, re.MULTILINE)))
    place = {link: at for at, link in enumerate(links)}
    entries = yaml.safe_load((BOOK / "sidebar.yml").read_text(encoding="utf-8"))["website"]["sidebar"]["contents"]
    for section in (entry for entry in entries if "section" in entry):
        listed = section["contents"]
        if isinstance(listed, str):
            matching = (name for name in names if Path(name).match(listed))
            listed = sorted(matching, key=lambda name: place.get(name, len(links)))
        section["contents"] = [{"href": name, "text": label(name)} for name in listed if name in names]
    return [entry for entry in entries if "section" not in entry or entry["contents"]]


def label(name: str) -> str:
    title, _ = heading(name)
    return title if number(name) is None else f"[{number(name)}]{{.chapter-number}} {title}"


def lead_with_chapters(index: Any, entries: list[Any]) -> None:
    """List the chapters on the first page, before its first commands, in place of the README's rows for them."""
    parts = []
    for section in (entry for entry in entries if "section" in entry):
        if names := [page["href"] for page in section["contents"] if number(page["href"]) is not None]:
            links = "".join(f"{number(name)}. [{heading(name)[0]}]({name})\n" for name in names)
            parts.append(f"::: {{}}\n**{section['section']}**\n\n{links}:::\n")
    for cell in index.cells:
        cell.source, rows = re.subn(r"\| [\w ]+ \|(,? \[[^]]+\]\(\d\d_\w+\.ipynb\))+ \|\n", "", cell.source)
        if rows:
            cell.source = cell.source.replace("## The book", "## Beyond the chapters")
    contents = '\n\n:::: {.contents data-pagefind-ignore="all"}\n' + "\n".join(parts) + "::::"
    opening = index.cells[1]
    opening.source = re.sub(r"(?=\n\n.+\n\n```)|\Z", lambda _: contents, opening.source, count=1)


def source_index(names: Sequence[str]) -> str:
    """One page that lists the source notebooks. In every page's sidebar, they would take most of Quarto's time."""
    page = "---\ntitle: Source\ndescription: The plumbing and the fast paths, one notebook for each module.\n---\n"
    paths = sorted((Path(name) for name in names if name.startswith("source/")), key=lambda path: (path.parent, path))
    for folder, notebooks in groupby(paths, lambda path: path.parent):
        page += f"\n## {'.'.join(['lmbook', *folder.parts[1:]])}\n\n"
        for path in notebooks:
            title, promise = heading(path.as_posix())
            page += f"- [{title}](/{path.as_posix()}) (`{path.stem}`). {promise}\n"
    return page


def stage(names: Sequence[str], folder: Path) -> None:
    """Write into `folder` a Quarto project of the notebooks at these paths in nbs/."""
    for shared in ("images", "theme"):
        shutil.copytree(BOOK / shared, folder / shared)
    shutil.copy(BOOK / "_quarto.yml", folder)
    entries = sidebar(names)
    (folder / "sidebar.yml").write_text(yaml.dump({"website": {"sidebar": {"contents": entries}}}), encoding="utf-8")
    (folder / SOURCE_INDEX).parent.mkdir()
    (folder / SOURCE_INDEX).write_text(source_index(names), encoding="utf-8")
    for name in names:
        notebook = read_nb(BOOK / name)
        if name == "index.ipynb":
            lead_with_chapters(notebook, entries)
        plain_html(notebook)
        FilterDefaults()(notebook)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_nb(notebook, folder / name)
