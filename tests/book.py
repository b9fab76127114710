"""Run a chapter as a reader would, in a fresh kernel. `python tests/book.py [NAME...]` stores the outputs."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
CHAPTERS = sorted((ROOT / "nbs").glob("*.ipynb"))


def run_chapter(path, folder):
    """Execute the chapter at `path` from the empty `folder`, and return it with its outputs."""
    shutil.copy(ROOT / "settings.ini", folder)
    shutil.copytree(ROOT / "nbs" / "images", folder / "images")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("LMBOOK_", "MPLBACKEND"))}
    environment |= {
        "LMBOOK_CACHE_DIR": str(folder / "cache"),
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
        resources={"metadata": {"path": folder}},
    )
    return client.execute(env=environment)


def store(notebook, path):
    """Write an executed chapter back, without what differs from one machine to the next."""
    notebook.metadata = {"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.execution_count = None
            for output in cell.outputs:
                if "execution_count" in output:
                    output.execution_count = None
                output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for chapter in CHAPTERS:
        if not sys.argv[1:] or chapter.stem in sys.argv[1:]:
            print(chapter.name, flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                store(run_chapter(chapter, Path(scratch)), chapter)
