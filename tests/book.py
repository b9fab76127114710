"""Run a chapter as a reader would, in a fresh kernel. `python tests/book.py [--full] [NAME...]` stores the outputs."""

import os
import re
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import nbformat
from forked_kernel import forking
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
BOOK = ROOT / "nbs"
CHAPTERS = sorted(
    path for path in BOOK.rglob("*.ipynb") if not {".ipynb_checkpoints", "scratch"} & {*path.relative_to(BOOK).parts}
)
# The first line of a solution. The site folds it by itself, and JupyterLab by the cell's metadata.
SOLUTION = '#| code-fold: true\n#| code-summary: "Solution"\n'
# `--full` runs these with `scale = full`.
FULL_SCALE = [*BOOK.glob("[0-9]*.ipynb"), *BOOK.glob("howto/*.ipynb")]
# A line such as " 64%  Writing", which appears only if the machine was slow. A table's row has a second wide gap.
PROGRESS = re.compile(r"^([ \d]{2}\d%  (?!.*  ).+|.+: [\d,]+ so far)\n", re.MULTILINE)


def name_of(path):
    return path.relative_to(BOOK).with_suffix("").as_posix()


def read(path):
    """The notebook at `path`, unchecked: `nbformat.read` validates it, which takes ten times as long."""
    return nbformat.v4.reads(path.read_text(encoding="utf-8"))


def run_chapter(path, folder, cache=None, forked=False, scale="quick"):
    """Execute the notebook at `path` from its place in a copy of the book at `folder`, and return it with outputs."""
    shutil.copy(ROOT / "settings.ini", folder)
    shutil.copytree(BOOK / "images", folder / "images")
    place = folder / path.parent.relative_to(BOOK)
    place.mkdir(parents=True, exist_ok=True)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("LMBOOK_", "MPLBACKEND"))}
    environment |= {
        "LMBOOK_CACHE_DIR": str(cache or folder / "cache"),
        "LMBOOK_SCALE": scale,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        timeout=600,
        startup_timeout=300,
        coalesce_streams=True,
        record_timing=False,
        extra_arguments=["--log-level=ERROR"],
        store_widget_state=False,
        resources={"metadata": {"path": place}},
    )
    with forking() if forked else nullcontext():
        return client.execute(env=environment)


def store(notebook, path):
    """Write an executed chapter back, without what differs from one machine to the next."""
    notebook.metadata = {"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.execution_count = None
            if cell.source.startswith(SOLUTION):
                cell.metadata["jupyter"] = {"source_hidden": True}
            for output in cell.outputs:
                if "execution_count" in output:
                    output.execution_count = None
                output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
                if "text" in output and path in FULL_SCALE:
                    output.text = PROGRESS.sub("", output.text)
            cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    names = set(sys.argv[1:]) - {"--full"}
    if unknown := names - set(map(name_of, CHAPTERS)):
        sys.exit(f"There is no notebook {min(unknown)}. Name it by its path in nbs/, such as source/read/corpus.")
    for chapter in CHAPTERS:
        if not names or name_of(chapter) in names:
            print(name_of(chapter), flush=True)
            scale = "full" if "--full" in sys.argv and chapter in FULL_SCALE else "quick"
            with tempfile.TemporaryDirectory() as scratch:
                store(run_chapter(chapter, Path(scratch), scale=scale), chapter)
