"""A model or a loss of the user's own, and changes to our GPT."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from shutil import copytree

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from saved import model_bytes
from tiny_models import stock_folder
from torch import nn

import lmbook
from lmbook import LmbookError
from lmbook.model.gpt import GPT, MLP
from lmbook.read.demo import demo_pairs, demo_prose

TINY = {"layers": 1, "heads": 1, "width": 32, "block_size": 32, "batch_size": 8, "vocab_size": 300, "steps": 12}
TINY |= {"device": "cpu", "precision": "fp32", "sample_every": 6, "sample_tokens": 4, "eval_every": 6}
PAUSE = [lambda step: step.step == 5 and step.stop()]
SMOOTHED = partial(F.cross_entropy, label_smoothing=0.3)
GREEDY = {"temperature": 0, "max_tokens": 8}


class Recurrent(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.memory = nn.GRU(config.width, config.width, batch_first=True)
        self.head = nn.Linear(config.width, config.vocab_size)

    def forward(self, ids):
        return self.head(self.memory(self.embedding(ids))[0])


class Doubled(Recurrent):
    def forward(self, ids):
        return 2 * super().forward(ids)


def squared_relu(self, x):
    gate, signal = self.up(x).chunk(2, dim=-1)
    return self.down(F.relu(gate).square() * signal)


@pytest.fixture
def text():
    Path("text.txt").write_text(demo_prose()[:8000], encoding="utf-8")
    return "text.txt"


def test_an_own_model_gets_all_that_a_run_has(text, cli):
    Path("valid.txt").write_text(demo_prose()[9000:9040], encoding="utf-8")  # one block, so both scores see the same
    options = TINY | {"valid": "valid.txt", "make_model": Recurrent}
    run = lmbook.train(text, out="run", **options)
    assert [sample["step"] for sample in run.samples] == [6, 12] and run.plot().axes
    assert run.status.best_valid_loss < run.metrics[0]["loss"]
    assert run.status.parameters == sum(map(torch.numel, load_file("run/model/model.safetensors").values()))

    opened = lmbook.load("run", make_model=Recurrent)
    assert opened.generate("The", **GREEDY) == run.generate("The", **GREEDY) != ""
    assert opened.evaluate("valid.txt")["loss"] == pytest.approx(run.status.best_valid_loss, abs=0.2)
    assert json.loads(cli("runs", "run", "--json").out)["own_model"] == "Recurrent"

    lmbook.train(text, out="paused", callbacks=PAUSE, **options)
    assert model_bytes(lmbook.load("paused", make_model=Recurrent).resume()) == model_bytes(run)
    further = lmbook.train(text, init="run", make_model=Recurrent, steps=1, lr=1e-9, valid="valid.txt", device="cpu")
    assert further.metrics[0]["valid_loss"] == pytest.approx(run.status.best_valid_loss, abs=0.02)


def test_an_own_model_opens_only_with_its_own_code(text, cli):
    from transformers import AutoModelForCausalLM

    lmbook.train(text, out="run", make_model=Recurrent, callbacks=PAUSE, **TINY)
    commands = [["generate", "run"], ["resume", "run"], ["finetune", text, "--model=run"], ["evaluate", "run", text]]
    for command in [*commands, ["export", "run", "--gguf=m.gguf"], ["publish", "run", "a/b"], ["train", "--init=run"]]:
        refused = cli(*command)
        assert refused.code == 2 and "Recurrent" in refused.err and "make_model=" in refused.err, command
    with pytest.raises(ValueError, match="lmbook_own"):
        AutoModelForCausalLM.from_pretrained("run/model")
    with pytest.raises(LmbookError, match="does not build"):
        lmbook.load("run", make_model=Doubled).generate()
    with pytest.raises(LmbookError, match="computes something else"):
        lmbook.load("run").resume(make_model=Doubled)
    assert (lmbook.load("run").status.state, lmbook.load("run").status.step) == ("stopped", 5)


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"make_model": nn.Linear(2, 2)}, "and not the model"),
        ({"make_model": lambda config: None}, "must return a torch.nn.Module"),
        ({"make_model": lambda config: nn.Embedding(config.vocab_size, 7)}, r"\(1, 32, 300\), but returned"),
        ({"make_model": Recurrent, "devices": 2}, "only in this process"),
        ({"loss": SMOOTHED, "devices": 2}, "only in this process"),
        ({"loss": "focal"}, "should be a function"),
        ({"loss": lambda logits, targets: logits}, "one loss for each target"),
        ({"loss": lambda logits, targets: (logits.argmax(-1) != targets).float()}, "no gradient"),
    ],
)
def test_code_that_cannot_work_is_refused_before_a_run_begins(text, own, words):
    with pytest.raises(LmbookError, match=words):
        lmbook.train(text, out="run", **TINY | own)
    assert not Path("run").exists()


@pytest.mark.parametrize("kernels", [None, False])
def test_a_replaced_method_is_trained_and_never_saved_as_stock(text, monkeypatch, kernels):
    options = TINY | {"kernels": kernels, "spelling": False}
    stock = lmbook.train(text, out="stock", callbacks=PAUSE, **options)
    before = stock.evaluate(text)["loss"]
    with monkeypatch.context() as patch:
        patch.setattr(MLP, "forward", squared_relu)
        run = lmbook.train(text, out="changed", callbacks=PAUSE, **options)
        written = run.generate("The", **GREEDY)
        assert lmbook.load("changed", make_model=GPT).generate("The", **GREEDY) == written
        assert lmbook.load("stock").evaluate(text)["loss"] == pytest.approx(before, abs=1e-4)
        with pytest.raises(LmbookError, match=r"began without.*MLP\.forward"):
            stock.resume()

    # The two start from the same weights, and see the same batches, so the change alone parts them.
    ours, theirs = ([row["loss"] for row in each.metrics] for each in (run, stock))
    assert ours[0] == pytest.approx(theirs[0], abs=1e-4) and abs(ours[-1] - theirs[-1]) > 1e-3
    assert not run.recipe.kernels and "lmbook_own" in Path("changed/model/config.json").read_text(encoding="utf-8")
    with pytest.raises(LmbookError, match=r"MLP\.forward"):
        lmbook.load("changed", make_model=GPT).generate()
    with pytest.raises(LmbookError, match=r"MLP\.forward"):
        lmbook.load("changed").resume()


def test_a_part_that_a_callback_changes_is_trained_and_never_saved_as_stock(text):
    def bend(model):
        model.layers[0].mlp.register_forward_hook(lambda part, inputs, output: output.tanh() * 3)
        return model

    stock = lmbook.train(text, out="stock", **TINY)
    run = lmbook.train(text, out="run", callbacks=[lambda step: step.step == 1 and bend(step.model)], **TINY)
    assert abs(run.metrics[-1]["loss"] - stock.metrics[-1]["loss"]) > 1e-3
    with pytest.raises(LmbookError, match=r"layers\.0\.mlp"):
        run.generate()
    opened = lmbook.load("run", make_model=lambda config: bend(GPT(config)))
    assert opened.evaluate(text)["loss"] < run.metrics[0]["loss"]


def test_an_edited_and_exported_chapter_counts_as_a_change(text):
    copytree(Path(lmbook.__file__).parent, "lmbook", ignore=lambda folder, names: {"book"} & {*names})
    source = Path("lmbook/model/gpt.py").read_text(encoding="utf-8")
    assert "F.silu(" in source
    Path("lmbook/model/gpt.py").write_text(source.replace("F.silu(", "F.relu("), encoding="utf-8")
    script = f"import lmbook; lmbook.train('{text}', out='run', **{TINY}).generate(max_tokens=2)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "has been changed" in done.stderr, done.stderr
    assert json.loads(Path("run/model/config.json").read_bytes())["model_type"] == "lmbook_own"


def test_an_own_loss_is_descended_logged_and_needed_to_resume(text, cli):
    def loss(logits, targets):
        return {"loss": SMOOTHED(logits, targets), "accuracy": (logits.argmax(-1) == targets).float()}

    options = TINY | {"dropout": 0.1}
    stock = lmbook.train(text, out="stock", **options)
    same = lmbook.train(text, out="same", loss=F.cross_entropy, **options)
    run = lmbook.train(text, out="run", loss=loss, **options)
    assert same.metrics[-1]["valid_loss"] == pytest.approx(stock.metrics[-1]["valid_loss"], abs=1e-3)
    last = run.metrics[-1]
    assert last["valid_own_loss"] > last["valid_loss"] != pytest.approx(stock.metrics[-1]["valid_loss"], abs=1e-3)
    assert 0 < last["own_accuracy"] < 1 and run.status.best["own_accuracy"] == last["valid_own_accuracy"]
    assert cli("generate", "run", "--max-tokens=2").code == 0  # the model is a stock one

    lmbook.train(text, out="paused", loss=loss, callbacks=PAUSE, **options)
    assert "loss=" in cli("resume", "paused").err
    with pytest.raises(LmbookError, match="computes something else"):
        lmbook.load("paused").resume(loss=F.cross_entropy)
    assert model_bytes(lmbook.load("paused").resume(loss=loss)) == model_bytes(run)


@pytest.mark.parametrize("job", ["finetune", "seq2seq"])
def test_the_other_jobs_take_an_own_loss(text, job):
    stock_folder(Path("base"))
    data, options = (text, {"model": "base"}) if job == "finetune" else (demo_pairs()[:60], {"model": "scratch"})
    options |= {"steps": 3, "sample_every": 0, "lr": 0.003, "precision": "fp32"}
    if job == "seq2seq":
        options |= {"eval_pairs": 0, "width": 32, "layers": 1, "vocab_size": 300}
    usual = getattr(lmbook, job)(data, **options)
    upwards = getattr(lmbook, job)(data, loss=lambda logits, targets: -F.cross_entropy(logits, targets), **options)
    assert upwards.metrics[1]["loss"] == pytest.approx(usual.metrics[1]["loss"], rel=1e-4)
    assert usual.metrics[-1]["valid_loss"] < usual.metrics[0]["valid_loss"] < upwards.metrics[-1]["valid_loss"]


def test_tokenize_gives_a_tokenizer_that_a_job_takes(text):
    lines = [line for line in demo_prose()[:6000].splitlines() if line.strip()]
    tokenizer = lmbook.tokenize(lines, vocab_size=310, out="words")
    assert tokenizer.get_vocab_size() == 310 and tokenizer.decode(tokenizer.encode("Γεια σου").ids) == "Γεια σου"
    lmbook.train(text, out="run", tokenizer="words", **TINY | {"vocab_size": None, "steps": 1})
    assert Path("run/model/tokenizer.json").read_bytes() == Path("words/tokenizer.json").read_bytes()
    with pytest.raises(LmbookError, match="overwrite"):
        lmbook.tokenize(text, vocab_size=300, out="words")
    with pytest.raises(LmbookError, match="no option layers"):
        lmbook.tokenize(text, layers=2)
