"""The files that tests write, and those that a run leaves."""

import json
from pathlib import Path

from safetensors.torch import load_file

from lmbook import Run


def jsonl(rows, name="rows.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return name


def _weights_file(run):
    return Path(run.path if isinstance(run, Run) else run, "model", "model.safetensors")


def weights(run):
    """The tensors of the model that `run`, or the run in that folder, has saved."""
    return load_file(_weights_file(run))


def model_bytes(run):
    """The same, to be compared bit for bit."""
    return _weights_file(run).read_bytes()
