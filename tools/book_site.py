"""Build the site: Quarto's pages, a page for each module, the search index, and a check of every link."""

import argparse
import ast
import html
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from address import ROOT
from book_pages import BOOK, stage
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_for_filename

SITE = ROOT / "_docs"
# The part of the book that a page is in, by its folder. nbs/theme/pagefind.js orders what search finds by these.
PARTS = {"index.html": "Overview", "howto": "How to", "reference": "Reference", "source": "Source"}


def build(names: Sequence[str], site: Path) -> None:
    """Write into `site` the pages of the notebooks at these paths in nbs/, and all that they need."""
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        stage(names, project)
        # The whole project at once: given a list of pages, as by nbdev-docs, Quarto compiles the theme again for each.
        subprocess.run(["quarto", "render"], cwd=project, check=True)
        shutil.rmtree(site, ignore_errors=True)
        shutil.move(project / SITE.name, site)
    write_search_index(site)
    write_source_pages(site)


def write_search_index(site: Path) -> None:
    """Run Pagefind on copies of the pages, marked with their part and with their headings' anchors."""
    with tempfile.TemporaryDirectory() as marked:
        for page in site.rglob("*.html"):
            name, text = page.relative_to(site), page.read_text(encoding="utf-8")
            part = PARTS.get(name.parts[0], "Chapters")
            text = text.replace("<main ", f'<main data-pagefind-body data-pagefind-filter="part:{part}" ', 1)
            (marked / name).parent.mkdir(parents=True, exist_ok=True)
            (marked / name).write_text(text.replace(' data-anchor-id="', ' id="'), encoding="utf-8")
        options = ["--site", marked, "--output-path", str(site / "pagefind"), "--quiet"]
        options += ["--exclude-selectors", ".quarto-page-breadcrumbs, .source-link, summary, math"]
        subprocess.run([sys.executable, "-m", "pagefind", *options], check=True)


def write_source_pages(site: Path) -> None:
    """A highlighted page for each module and C file that the site links to, with an anchor at each definition."""
    style = "pre{white-space:pre-wrap;overflow-wrap:anywhere}"
    for scheme, colours in (("light", "default"), ("dark", "github-dark")):
        style += f"@media (prefers-color-scheme:{scheme}){{{HtmlFormatter(style=colours).get_style_defs('body')}}}"
    link = re.compile(r'href="[./]*(lmbook/[\w/.]+\.html)')
    linked = {found for page in site.rglob("*.html") for found in link.findall(page.read_text(encoding="utf-8"))}
    for module in [*(ROOT / "lmbook").rglob("*.py"), *(ROOT / "lmbook").rglob("*.[ch]")]:
        name, source = module.relative_to(ROOT), module.read_text(encoding="utf-8")
        address = f"{name.as_posix().removesuffix('.py')}.html"
        if address not in linked:
            continue
        lexer = get_lexer_for_filename(module.name, stripnl=False)
        lines = highlight(source, lexer, HtmlFormatter(nowrap=True)).split("\n")
        for node in ast.walk(ast.parse(source)) if module.suffix == ".py" else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                lines[node.lineno - 1] = f'<a id="{node.name}"></a>{lines[node.lineno - 1]}'
        page = site / address
        page.parent.mkdir(parents=True, exist_ok=True)
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        head += f"<title>{html.escape(str(name))}</title>"
        page.write_text(f"<!doctype html>{head}<style>{style}</style><pre>{chr(10).join(lines)}</pre>", "utf-8")


class Page(HTMLParser):
    """The links on one page, and the anchors that others may link to."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links: list[str] = []
        self.anchors: set[str] = {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for key, value in attrs if key in ("href", "src") and value]
        self.anchors |= {value for key, value in attrs if key == "id" and value}


def broken_links(site: Path) -> list[str]:
    """Links within the site that lead to no file, or to no anchor in it."""
    pages = {path: Page(path) for path in site.rglob("*.html")}
    broken = []
    for path, page in pages.items():
        for link in page.links:
            if (address := urlsplit(link)).scheme:
                continue
            target = (path.parent / unquote(address.path)).resolve() if address.path else path
            if not target.exists() or (target in pages and unquote(address.fragment) not in pages[target].anchors):
                broken.append(f"{path.relative_to(site)} links to {link}, which is not there")
    return broken


def raw_formulas(site: Path) -> list[str]:
    """Pages with TeX that was not turned into MathML, and so would be shown as it was typed."""
    pages = (path for path in site.rglob("*.html") if b'<span class="math ' in path.read_bytes())
    return [f"{path.relative_to(site)} has a formula that could not be drawn" for path in pages]


def mend_readme() -> None:
    """The index page's links start from nbs/, and the README stands one folder above that."""
    readme = ROOT / "README.md"
    text = readme.read_text(encoding="utf-8")
    readme.write_text(re.sub(r"\]\((?:\./)?(?!nbs/)([\w/-]+\.(?:ipynb|png))", r"](nbs/\1", text), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["docs", "readme"])
    parser.add_argument(
        "pages", nargs="*", help="build only these, such as 05_gpt or reference/api, and check no links"
    )
    parser.add_argument("--out", type=Path, default=SITE, help="a new folder to build them in")
    asked = parser.parse_intermixed_args()
    if asked.what == "readme":
        mend_readme()
    elif asked.out != SITE and asked.out.exists():
        parser.error(f"{asked.out} is there already")
    elif asked.pages:
        build([f"{page}.ipynb" for page in dict.fromkeys(["index", *asked.pages])], asked.out)
    else:
        notebooks = (path.relative_to(BOOK) for path in sorted(BOOK.rglob("*.ipynb")))
        names = [path.as_posix() for path in notebooks if not {"scratch", ".ipynb_checkpoints"} & set(path.parts)]
        build(names, asked.out)
        sys.exit("\n".join(broken_links(asked.out.resolve()) + raw_formulas(asked.out)) or 0)
