"""The site in Chromium: a few of its pages built here, or all of the one that `BOOK_SITE` names."""

import os
import re
import shutil
import subprocess
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urljoin

import pytest
from book import ROOT

from lmbook.bench.watching import find_chromium, open_page

PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
# The source notebooks here compete with the chapters and how-tos in search.
PAGES = ["05_gpt", "09_callbacks", "15_lora", "howto/questions", "reference/benchmarks"]
PAGES += ["source/hf/lora", "source/training/checkpoints"]
# What people type, and the pages that would answer them.
ANSWERS = {
    **dict.fromkeys(["resume", "resume training", "training resume", "resu"], ("callbacks", "howto/long_runs")),
    **dict.fromkeys(["LoRA rank", "rank lora"], ("lora",)),
    **dict.fromkeys(["fine-tune csv", "fine tune csv", "csv finetune"], ("howto/questions", "finetune", "chat")),
}


def skip(reason):
    warnings.warn(f"The site was not tested: {reason}.", stacklevel=1)
    pytest.skip(reason)


@pytest.fixture
def site(tmp_path):
    if built := os.environ.get("BOOK_SITE"):
        assert (ROOT / built / "index.html").exists(), "run `make docs` first"
        assert find_chromium(), "chromium is not on the PATH"
        return ROOT / built
    ours = (ROOT / ".tools/bin/quarto").exists() and shutil.which("micromamba")
    if not ours and not shutil.which("quarto"):
        skip("Quarto is not installed; `make tools` gets it")
    if not find_chromium():
        skip("chromium is not on the PATH")
    command = [sys.executable, "tools/book_site.py", "docs", *PAGES, "--out", tmp_path / "site"]
    subprocess.run([ours, "run", "-p", ROOT / ".tools", *command] if ours else command, cwd=ROOT, check=True)
    return tmp_path / "site"


class Files(SimpleHTTPRequestHandler):
    """A static server with the site below its root, as GitHub Pages has it."""

    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/book") if path.startswith("/book/") else "/nothing")

    def log_message(self, *_):
        pass


class Reader:
    """Someone with the site in a browser, and the faults that they have met, by kind."""

    def __init__(self, page, home):
        self.page, self.home, self.faults = page, home, defaultdict(list)
        page.add_init_script(path=Path(__file__).with_name("site_checks.js"))
        page.context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), self.refuse)
        page.on("pageerror", lambda error: self.note("scripts", [error.message]))
        page.on("response", lambda response: self.note("missing files", [response.url] * (response.status >= 400)))

    def note(self, kind, faults):
        self.faults[kind] += [f"{self.page.url.removeprefix(self.home)}: {fault}" for fault in faults]

    def refuse(self, route):
        self.note("outside requests", [route.request.url])
        route.abort()

    def open(self, name, size):
        self.page.set_viewport_size(size)
        self.page.goto(self.home + name)
        self.page.add_style_tag(content="* { transition: none !important; animation: none !important }")
        self.page.evaluate("checks.unfold()")

    def check(self, *checks):
        for check in checks:
            self.note(check, self.page.evaluate(f"checks.{check}()"))

    def check_both_modes(self, *checks):
        for mode, red in (("dark", "< 64"), ("light", "> 192")):
            self.page.emulate_media(color_scheme=mode)
            self.page.wait_for_function(rf"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0] {red}")
            self.check(*checks)

    def enlarge_each_figure(self):
        for figure in self.page.locator("main img").all():
            small = figure.bounding_box()["width"]
            figure.dispatch_event("click")
            large = [each.bounding_box()["width"] for each in self.page.get_by_role("dialog").locator("img").all()]
            wanted = max(1.2 * small, min(figure.evaluate("figure => figure.naturalWidth"), 720))
            self.note("enlarging", [f"a figure of {small} px became {large}"] * (max(large, default=0) < wanted))
            self.page.keyboard.press("Escape")

    def start_search(self):
        self.page.get_by_role("button", name="Search").filter(visible=True).click()

    def search(self, words):
        """The pages found, best first."""
        window = self.page.get_by_role("dialog")
        window.locator("input").fill(words)
        window.locator("pagefind-summary").filter(has_text=re.compile(rf"results? for {words}$")).wait_for()
        for result in window.locator("[data-pf-result-index]").all():  # each loads as it comes into sight
            result.evaluate("result => result.scrollIntoView()")
            result.locator(".pf-result-link").wait_for()
        links = window.locator(".pf-result-link").evaluate_all("links => links.map(link => link.href)")
        return [link.removeprefix(self.home).removesuffix(".html") for link in links]


@contextmanager
def reading(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=site)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            with open_page({"port": server.server_port, "token": ""}) as page:
                yield Reader(page, urljoin(page.url, "/book/"))
        finally:
            server.shutdown()


def read_every_page(reader, site):
    pages = [page.relative_to(site) for page in sorted(site.rglob("*.html"))]
    modules = [page for page in pages if page.parts[0] == "lmbook"]
    for page in [page for page in pages if page not in modules] + modules[::20]:  # those are all made alike
        reader.open(page.as_posix(), PHONE)
        reader.check("sideways", "wrappedTables", "unmarkedScrolling")
        reader.enlarge_each_figure()
        if page.stem == "gpt":  # a phone has a top bar of its own
            reader.check_both_modes("contrast")
        reader.page.set_viewport_size(DESKTOP)
        reader.check("sideways")
        reader.check_both_modes("contrast", "figureContrast")


def search_in_any_order(reader):
    reader.open("source/hf/lora.html", PHONE)
    reader.start_search()
    found = {words: reader.search(words) for words in [*ANSWERS, "lora"]}
    assert not {words: found[words][:3] for words, pages in ANSWERS.items() if found[words][0] not in pages}
    assert found["fine tune csv"] == found["fine-tune csv"] == found["csv finetune"]
    parts = [{"": 1, "reference": 1, "source": 2}.get(page.split("/")[0], 0) for page in found["lora"]]
    assert parts == sorted(parts) and {*parts} == {0, 1, 2}
    reader.check_both_modes("contrast", "sideways")

    reader.open("index.html", DESKTOP)
    reader.start_search()
    reader.search("LoRA rank")
    reader.page.locator(".pf-heading-link").first.click()
    reader.page.wait_for_url(re.compile(f"{reader.home}lora.html#"))
    assert "rank" in reader.page.locator("section:target").inner_text()


def lead_with_the_chapters(reader):
    reader.open("index.html", DESKTOP)
    for place in ("main", "#quarto-sidebar .sidebar-menu-container"):
        link = reader.page.locator(place).get_by_role("link", name=re.compile("the GPT$", re.IGNORECASE))
        assert link.first.bounding_box()["y"] < DESKTOP["height"], f"{place} does not show the chapters at first sight"


@pytest.mark.browser
def test_the_site_as_a_reader_meets_it(site, subtests):
    """One test, since every worker that took a part of it would build the site again."""
    with reading(site) as reader:
        for step in (lead_with_the_chapters, search_in_any_order):
            with subtests.test(step.__name__):
                step(reader)
        read_every_page(reader, site)
    for kind, faults in reader.faults.items():
        with subtests.test(kind):
            assert not faults, "\n".join([f"{len(faults)} faults:", *faults[:20]])
