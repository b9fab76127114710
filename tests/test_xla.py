"""Each job on XLA, against the same run on the CPU. `make xla` runs these on XLA's own CPU device."""

import importlib.util
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from saved import weights

import lmbook
from lmbook.training import reports

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(importlib.util.find_spec("torch_xla") is None, reason="no torch-xla; `make xla` runs these"),
]

GIVEN = Path(__file__).parent / "stored" / "format-1" / "given"
SHARED = {"steps": 12, "batch_size": 4, "dropout": 0, "keep": "last", "log_every": 1, "eval_every": 0}
SHARED |= {"sample_every": 0}
TEXT = {"data": GIVEN / "text.txt", "block_size": 16}
PAIRS = {"data": GIVEN / "pairs.jsonl", "valid": GIVEN / "pairs-valid.jsonl"}
CODE = {"data": GIVEN / "code.jsonl", "valid": GIVEN / "code-valid.jsonl"}
PREFERENCES = [{"prompt": "red", "chosen": "green " * n, "rejected": "green blue"} for n in range(1, 8)]
RUNS = {
    "dpo": ("dpo", {"data": PREFERENCES, "valid": PREFERENCES[:3], "model": GIVEN / "llama", "lr": 0.02}),
    "train": ("train", TEXT | {"layers": 1, "heads": 1, "width": 16, "vocab_size": 270, "kernels": False}),
    "finetune": ("finetune", TEXT | {"model": GIVEN / "llama", "lora": False, "lr": 0.02}),
    "finetune-lora": ("finetune", PAIRS | {"model": GIVEN / "llama", "lora": True, "lr": 0.02}),
    "seq2seq": ("seq2seq", CODE | {"model": GIVEN / "t5", "lr": 0.02}),
}


@pytest.fixture(scope="module", autouse=True)
def xla_first():
    """PyTorch counts its devices at a process's first backward pass, and here that is on the CPU."""
    importlib.import_module("torch_xla").device()


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    """The matrix that measures a TPU's speed would take its CPU stand-in most of each test."""
    monkeypatch.setattr(reports, "measure_flops", partial(reports.measure_flops, size=128))


def start(kind, **changes):
    job, options = RUNS[kind]
    return getattr(lmbook, job)(**SHARED | options | changes)


def losses(run):
    return [row["loss"] for row in run.metrics if row["step"]]


@pytest.mark.parametrize("kind", RUNS)
def test_a_job_learns_what_it_does_on_the_cpu_and_resumes(cli, kind):
    places = set()

    def watch(step):
        places.update(weight.device.type for weight in step.model.parameters())

    plain = start(kind, device="cpu", precision="fp32")
    run = start(kind, device="xla", precision="fp32", callbacks=[watch])
    assert places == {"xla"} and len(losses(run)) == 12
    assert losses(run)[-1] < 0.9 * losses(run)[0]
    assert losses(run) == pytest.approx(losses(plain), rel=0.005)
    assert run.metrics[-1]["valid_loss"] == pytest.approx(plain.metrics[-1]["valid_loss"], rel=0.005)

    paused = start(kind, device="xla", precision="fp32", callbacks=[lambda step: step.step == 5 and step.stop()])
    assert (paused.status.state, paused.status.step) == ("stopped", 5)
    result = cli("resume", paused.path)
    assert result.code == 0, result.err
    assert (paused.status.state, paused.recipe.device) == ("finished", "xla")
    torch.testing.assert_close(weights(paused), weights(run), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", RUNS)
def test_a_job_learns_in_bf16_by_default_and_writes_samples(kind):
    plain, run = (
        start(kind, device="cpu", precision="fp32"),
        start(kind, device="xla", sample_every=12, sample_tokens=3),
    )
    assert run.recipe.precision == "bf16" and losses(run)[-1] < 0.9 * losses(run)[0]
    assert losses(run) == pytest.approx(losses(plain), rel=0.1)
    assert run.samples[-1]["step"] == 12


def test_a_run_moves_from_xla_to_the_cpu():
    plain = start("train", device="cpu", precision="fp32")
    run = start("train", device="xla", precision="fp32", callbacks=[lambda step: step.step == 5 and step.stop()])
    assert run.resume(device="cpu").recipe.device == "cpu"
    assert losses(run) == pytest.approx(losses(plain), rel=0.05)  # this CPU may choose bf16


@pytest.mark.parametrize("name", ["train-finished", "finetune-lora-finished", "seq2seq-finished"])
def test_a_model_writes_on_xla_what_it_writes_on_the_cpu(cli, name):
    expected = json.loads((GIVEN.parent / "expected.json").read_bytes())[name]
    greedy = ["--prompt", expected["prompts"][0], "--temperature", 0, "--max-tokens", 8, "--json"]
    result = cli("generate", GIVEN.parent / name, *greedy, "--device", "xla")
    assert result.code == 0, result.err
    assert json.loads(result.out)["text"] == expected["stored"]["texts"][0]
