"""`lmbook train` from the outside: what it refuses, what it repeats, and what it saves."""

import json
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmbook
from lmbook.hardware.devices import Hardware
from lmbook.model.gpt import count_parameters
from lmbook.read.demo import demo_names, demo_prose
from lmbook.recipe import TrainRecipe
from lmbook.tasks import placement, pretrain
from lmbook.tasks.sizing import Situation, choose_learning, choose_shape
from lmbook.training.optimizers import averaged
from lmbook.training.trainer import Trainer

TINY = ["--layers", 1, "--width", 32, "--block-size", 32, "--batch-size", 4, "--sample-every", 0]
TRICKS = ["--dropout", 0.2, "--bpe-dropout", 0.3, "--average", 0.3]
CPU = Hardware(torch.device("cpu"))


@pytest.fixture
def text():
    path = Path("text.txt")
    path.write_text(demo_prose()[:20_000], encoding="utf-8")
    return path


def recipe_of(run):
    return json.loads(Path(run, "recipe.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("style", ["modern", "classic"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adafactor"])
def test_each_style_and_optimizer_learns_and_loads_in_stock_transformers(text, style, optimizer):
    from transformers import AutoModelForCausalLM

    options = {"layers": 1, "width": 32, "block_size": 32, "batch_size": 8, "style": style, "optimizer": optimizer}
    task = pretrain.make_task(TrainRecipe(data=text, steps=30, **options), CPU)
    trainer, steps = Trainer(task, CPU), []
    trainer.fit([steps.append])
    assert steps[-1].loss < steps[0].loss - 0.4

    Path("model").mkdir()
    ids = torch.tensor(task.data.held_out()[0]["inputs"])
    with averaged(trainer.optimizers), torch.no_grad():
        task.source.save(trainer.model, trainer.model.state_dict(), Path("model"))
        stock = AutoModelForCausalLM.from_pretrained("model")
        torch.testing.assert_close(stock(ids).logits, trainer.model.eval()(ids), atol=1e-4, rtol=1e-4)


def test_resuming_with_every_trick_on_and_an_empty_cache_is_exact(cli, text, monkeypatch):
    import lmbook

    options = {"layers": 1, "width": 32, "block_size": 32, "batch_size": 4, "sample_every": 0, "steps": 12}
    options |= {"dropout": 0.2, "bpe_dropout": 0.3, "average": 0.3, "device": "cpu"}
    lmbook.train(text, out="straight", **options)
    lmbook.train(text, out="paused", callbacks=[lambda step: step.step == 5 and step.stop()], **options)
    monkeypatch.setenv("LMBOOK_CACHE_DIR", "another-cache")
    assert cli("resume", "paused").code == 0
    assert Path("paused/model/model.safetensors").read_bytes() == Path("straight/model/model.safetensors").read_bytes()


@pytest.mark.parametrize("change", [["--micro-batch", 1], ["--no-kernels"], ["--gradient-checkpointing"]])
def test_how_a_step_is_computed_does_not_change_what_is_learnt(cli, text, change):
    shared = ["train", text, *TINY, *TRICKS, "--steps", 6, "--precision", "fp32"]
    assert cli(*shared, "--out", "one").code == cli(*shared, *change, "--out", "other").code == 0
    one, other = (load_file(f"{run}/model/model.safetensors") for run in ("one", "other"))
    torch.testing.assert_close(one, other, atol=1e-3, rtol=0)


@pytest.mark.parametrize("style", ["modern", "classic"])
def test_init_carries_on_from_a_finished_model(cli, text, style):
    assert cli("train", text, *TINY, "--style", style, "--steps", 30, "--out", "first").code == 0
    Path("new.txt").write_text(demo_prose()[20_000:40_000], encoding="utf-8")
    further = ["--steps", 1, "--lr", 1e-9, "--block-size", 16, "--sample-every", 0]
    assert cli("train", "new.txt", "--init", "first", *further, "--out", "second").code == 0
    first, second = (load_file(f"{run}/model/model.safetensors") for run in ("first", "second"))
    torch.testing.assert_close(first, second)
    assert Path("first/model/tokenizer.json").read_bytes() == Path("second/model/tokenizer.json").read_bytes()

    for option in (["--width", 64], ["--vocab-size", 999]):
        refused = cli("train", text, "--init", "first", *option, "--steps", 1, "--out", "third")
        assert refused.code == 2 and option[0] in refused.err and not Path("third").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--width", 30, "--heads", 2], "odd width"),
        (["--width", 33], "--width 34"),
        (["--block-size", 100_000], "lower --block-size"),
        (["--layers", 900, "--width", 16384], "memory"),
        (["--init", "nowhere/at/all"], "nowhere/at/all"),
    ],
)
def test_impossible_models_are_refused_before_training(cli, text, options, words):
    result = cli("train", text, "--steps", 1, "--out", "run", *options)
    assert result.code == 2 and words in result.err and not Path("run").exists()


def test_short_text_shrinks_the_block_and_says_so(cli):
    Path("short.txt").write_text("The quick brown fox jumps over a lazy dog, then naps.", encoding="utf-8")
    result = cli("train", "short.txt", "--steps", 2, "--out", "run")
    assert result.code == 0 and f"shrinks to {recipe_of('run')['block_size']}" in result.err


def test_records_get_a_short_context_without_complaint(cli):
    Path("names.txt").write_text("\n".join(demo_names()[:500]), encoding="utf-8")
    result = cli("train", "names.txt", "--lines", "--steps", 2, "--out", "run")
    assert result.code == 0 and recipe_of("run")["block_size"] == 64 and "shrinks" not in result.err


def test_without_a_compiler_training_goes_on_and_the_recipe_says_so(cli, text, monkeypatch):
    monkeypatch.setattr(placement, "load_kernels", lambda bf16: None)
    quiet = cli("train", text, *TINY, "--steps", 2, "--out", "quiet")
    asked = cli("train", text, *TINY, "--steps", 2, "--out", "asked", "--kernels", "--device", "cpu")
    assert quiet.code == asked.code == 0 and recipe_of("quiet")["kernels"] is recipe_of("asked")["kernels"] is False
    assert "gcc" in asked.err and "gcc" not in quiet.err


def test_training_imports_nothing_slow_and_leaves_the_collector_on(text):
    slow = {"transformers", "torch._dynamo", "sympy", "scipy", "sklearn", "pandas", "matplotlib", "huggingface_hub"}
    script = (
        f"import gc, sys, lmbook; lmbook.train('{text}', steps=2, layers=1, width=32, device='cpu');"
        "assert gc.isenabled() and not gc.get_freeze_count();"
        f"sys.exit(' '.join({slow} & set(sys.modules)) or None)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("device", "speed"), [("cpu", 5e10), ("cpu", 2e12), ("cuda", 5e13)])
@pytest.mark.parametrize("text_tokens", [40, 20_000, 400_000, 10**7, 10**10])
def test_the_sizing_rule_behaves_at_every_scale(device, speed, text_tokens):
    sizes = []
    for seconds in (0.5, 10, 60, 600, 3600, 86_400):
        situation = Situation(TrainRecipe(time=seconds), Hardware(torch.device(device), threads=4), text_tokens, speed)
        config = choose_shape(situation, vocab_size=2048)
        recipe = choose_learning(situation, config)
        assert recipe.lr * recipe.weight_decay < 0.1
        assert seconds < 10 or situation.tokens_seen(config) > 30 * recipe.batch_size * recipe.block_size
        assert situation.tokens_seen(config) > text_tokens or recipe.dropout == recipe.bpe_dropout == 0
        sizes.append(count_parameters(config))
    assert sizes == sorted(sizes)


def test_a_short_run_learns_to_copy_names_that_it_has_never_seen(tmp_path):
    """Each line says a random word twice. Only a model that copies can guess the second."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list(string.ascii_letters), 10)) for _ in range(4008)]
    (data := tmp_path / "twice.txt").write_text("".join(f"{word} {word}\n" for word in words[8:]), encoding="utf-8")
    options = {"layers": 2, "width": 64, "vocab_size": 257, "block_size": 32, "batch_size": 16, "steps": 40}
    copied = {}
    for name, induction in {"default": None, "plain": False}.items():
        run = lmbook.train(data, out=tmp_path / name, induction=induction, device="cpu", sample_every=0, **options)
        folder = run.path / "model"
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        ids = transformers.AutoTokenizer.from_pretrained(folder)([f"{word} {word}" for word in words[:8]])["input_ids"]
        ids = torch.tensor(ids)
        copied[name] = (model(ids).logits[:, 11:-1].argmax(dim=-1) == ids[:, 12:]).float().mean()
        assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert copied["default"] > 0.7 and copied["plain"] < 0.3
