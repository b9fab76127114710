"""A program written from the first release's docs keeps working. A test here changes only with a changelog entry."""

import json
import math
from contextlib import closing
from pathlib import Path

import pytest
from saved import model_bytes

import lmbook
from lmbook.settings import by_scale

TEXT = "".join(f"Boat {n} carried {n * 5 % 23} crates down the river.\n" for n in range(400))
SMALL = {"layers": 1, "heads": 2, "width": 32, "block_size": 32, "vocab_size": 300, "spelling": False, "dropout": 0.1}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "boats.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture(scope="module")
def run(text):
    return lmbook.train(text, steps=8, out=text.parent / "run", **SMALL)


def test_a_callback_sees_each_step_and_stops_a_run_that_then_resumes(text, run):
    seen = []

    def watch(step):
        seen.append((step.step, step.loss, step.seconds, sum(weight.numel() for weight in step.model.parameters())))
        if step.step == 4:
            step.stop()

    paused = lmbook.train(text, steps=8, out="paused", callbacks=[watch], **SMALL)
    steps, losses, seconds, sizes = zip(*seen, strict=True)
    assert isinstance(paused, lmbook.Run) and paused.status.state == "stopped"
    assert steps == (1, 2, 3, 4) and losses[-1] < losses[0] and sorted(seconds) == list(seconds)
    assert set(sizes) == {run.status.parameters}

    resumed = lmbook.load(paused.path).resume()
    assert resumed.recipe.steps == resumed.metrics[-1]["step"] == 8
    assert [resumed.metrics[-1][key] for key in ("loss", "tokens")] == [
        run.metrics[-1][key] for key in ("loss", "tokens")
    ]
    assert model_bytes("paused") == model_bytes(run.path)


def test_streaming_generating_and_the_command_write_the_same(cli, run):
    greedy = run.generate("Boat", temperature=0, max_tokens=5)
    assert greedy and "".join(run.stream("Boat", temperature=0, max_tokens=5)) == greedy
    row = json.loads(cli("generate", run.path, "--prompt", "Boat", "--temperature", 0, "--max-tokens", 5, "--json").out)
    assert (row["prompt"], row["text"]) == ("Boat", greedy)

    drawn, again = (run.generate("Boat", n=2, top_k=5, seed=1, max_tokens=8) for _ in range(2))
    assert drawn == again and len(set(drawn)) == 2


def test_the_method_and_the_command_give_the_same_scores(cli, text, run):
    scores, row = run.evaluate(text), json.loads(cli("evaluate", run.path, text, "--json").out)
    for key in ("loss", "perplexity", "bits_per_byte"):
        assert row[key] == pytest.approx(scores[key])
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"])) and 0 < scores["bits_per_byte"] < 8


def test_a_run_is_a_model_to_fine_tune_with_lora(text, run):
    tuned = lmbook.finetune(text, model=run.path, steps=2, lora=True, out="tuned")
    assert Path("tuned/model/adapter").is_dir() and model_bytes("tuned") != model_bytes(run.path)
    assert tuned.generate("Boat", temperature=0, max_tokens=3)


def test_inspect_shows_the_text(cli, text):
    row = json.loads(cli("inspect", text, "--json").out)
    assert (row["documents"], row["characters"], len(row["sha256"])) == (1, len(TEXT), 64)
    assert "Boat 0 carried" in str(row["preview"]) and "Boat 0 carried" in str(lmbook.inspect(text))


def test_a_missing_file_is_the_users_to_fix(cli):
    with pytest.raises(lmbook.LmbookError, match=r"missing\.txt"):
        lmbook.train("missing.txt")
    result = cli("train", "missing.txt")
    assert (result.code, result.out) == (2, "") and "missing.txt" in result.err


def test_a_runs_recipe_is_a_config_beside_data(cli, text, run):
    assert cli("train", text, "--config", run.path / "recipe.json", "--out", "again").out == "again\n"
    assert model_bytes("again") == model_bytes(run.path)


def test_the_benchmarks_are_listed(cli):
    result = cli("bench", "--help")
    assert result.code == 0 and all(name in result.out for name in ("pretrain", "finetune", "seq2seq", "generate"))


def test_the_names_that_notebooks_use(monkeypatch):
    assert by_scale(quick="small", full="large") == "small"
    monkeypatch.setenv("LMBOOK_SCALE", "full")
    assert by_scale(quick="small", full="large") == "large"
    for _ in range(2):  # importing the studio's module must not replace the function
        with closing(lmbook.studio()) as studio:
            assert "application/vnd.jupyter.widget-view+json" in studio._repr_mimebundle_()
