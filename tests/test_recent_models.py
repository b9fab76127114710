"""What today's models do that GPT-2 did not, each on a miniature with random weights; and a Hub that moves on."""

import json
import shutil
from datetime import date, datetime
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import constants, snapshot_download
from saved import model_bytes
from tiny_models import stock_folder, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

import lmbook
from lmbook.batches import IGNORE
from lmbook.hardware.devices import Hardware
from lmbook.infer.scorer import causal_guesses, token_logprobs
from lmbook.presets import make_recipe
from lmbook.read.demo import demo_prose
from lmbook.runs.folder import RunFolder
from lmbook.settings import LmbookError
from lmbook.tasks.finetune import make_task

QUICK = {"steps": 4, "batch_size": 2, "device": "cpu", "precision": "fp32", "sample_every": 0, "eval_steps": 1}
PAUSE = [lambda step: step.step == 2 and step.stop()]


@pytest.fixture
def book():
    Path("book.txt").write_text(demo_prose()[:4000], encoding="utf-8")
    return "book.txt"


def pairs(answer="It is"):
    rows = [json.dumps({"prompt": f"Is {n}?", "response": f"{answer} {n}."}) for n in range(8)]
    Path("pairs.jsonl").write_text("\n".join(rows), encoding="utf-8")
    return "pairs.jsonl"


# A template that prints the date

DATED = (
    "{{ strftime_now('%d %b') }}{% for m in messages %}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}\n{% endif %}"
)


def test_a_template_that_prints_the_date_resumes_after_midnight(monkeypatch, new_cache):
    def set_clock(day):
        now = datetime(2031, 3, day, 23, 59)
        clock = type("Clock", (datetime,), {"now": staticmethod(lambda: now)})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        monkeypatch.setattr("lmbook.read.pins.datetime", clock)
        monkeypatch.setattr("lmbook.read.pins.date", type("Day", (date,), {"today": staticmethod(now.date)}))

    (stock_folder(Path("dated")) / "chat_template.jinja").write_text(DATED, encoding="utf-8")
    set_clock(1)
    lmbook.finetune(pairs(), model="dated", out="whole", **QUICK)
    paused = lmbook.finetune(pairs(), model="dated", out="paused", callbacks=PAUSE, **QUICK)
    set_clock(2)
    assert "02 Mar" in str(lmbook.inspect(pairs(), model="dated"))  # not yesterday's rows from the cache
    monkeypatch.setenv("LMBOOK_CACHE_DIR", str(new_cache()))
    paused.resume()
    assert model_bytes("paused") == model_bytes("whole")
    assert Path("paused/model/chat_template.jinja").read_text(encoding="utf-8") == DATED


# A tokenizer with one token more than the embedding

PICTURE = "<image_soft_token>"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    tokenizer = tiny_tokenizer()
    rows = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([PICTURE])
    return stock_folder(tmp_path_factory.mktemp("gemma"), "gemma3_text", tokenizer, vocab_size=rows, head_dim=16)


@pytest.mark.parametrize("options", [{}, {"lora": True}, {"add_tokens": ["<USER>"]}], ids=str)
def test_a_token_without_a_row_is_no_fault_until_it_occurs(gemma, book, cli, options):
    run = lmbook.finetune(book, model=gemma, out="run", **QUICK | options)
    stock = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    assert len(stock.get_input_embeddings().weight) == (402 if "add_tokens" in options else 400)
    words = transformers.AutoTokenizer.from_pretrained("run/model")
    ids = words("The class", return_tensors="pt").input_ids
    expected = words.decode(stock.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :])
    assert run.generate("The class", max_tokens=5, temperature=0) == expected
    assert cli("generate", "run", "--prompt", "The ", "--max-tokens", 3).code == cli("evaluate", "run", book).code == 0


def test_a_token_without_a_row_is_refused_by_name_wherever_it_occurs(gemma, book, cli):
    Path("picture.txt").write_text(f"{demo_prose()[:2000]}{PICTURE}", encoding="utf-8")
    for command in (
        ["finetune", "picture.txt", "--model", gemma],
        ["finetune", pairs(PICTURE), "--model", gemma],
        ["finetune", book, "--model", gemma, "--sample-prompt", PICTURE],
        ["generate", gemma, "--prompt", PICTURE],
        ["predict", gemma, "--prompt", PICTURE],
        ["evaluate", gemma, "picture.txt"],
        ["evaluate", gemma, pairs(PICTURE)],
    ):
        result = cli(*command)
        assert result.code == 2 and f"holds the token '{PICTURE}'" in result.err, command


def test_gemma_is_planned_and_trained_in_fp32_where_the_device_offers_fp16(gemma, book, monkeypatch):
    monkeypatch.setattr("lmbook.hardware.devices.cpu_has_fast_bf16", lambda: False)
    plans = [
        make_task(
            make_recipe("finetune", {"data": book, "model": gemma, "batch_size": 2}),
            Hardware(torch.device("cpu"), name),
        )
        for name in ("fp16", "fp32")
    ]
    assert plans[0].recipe == plans[1].recipe and plans[0].memory_bytes == plans[1].memory_bytes
    run = lmbook.finetune(book, model=gemma, out="run", **QUICK | {"precision": "fp16"})
    assert run.recipe.precision == "fp32" and "in fp32." in Path("run/train.log").read_text(encoding="utf-8")


# A head that is capped or scaled


class Largest(TorchDispatchMode):
    """Notes the most numbers that any operation returns."""

    numbers = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.numbers = max(self.numbers, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(
    ("design", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 8}),
        ("granite", {"logits_scaling": 6.0}),
        ("cohere", {"logit_scale": 0.0625}),
    ],
    ids=["gemma2", "granite", "cohere"],
)
def test_a_capped_or_scaled_head_holds_only_the_chunk_of_logits_that_the_estimate_counts(design, settings):
    shape = {"vocab_size": 8192, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(design, **shape | settings))
    inputs, targets = torch.randint(8192, (2, 8, 80))
    targets[:, :5] = IGNORE
    stock = F.cross_entropy(model(inputs).logits.mT, targets, reduction="sum")
    expected = torch.autograd.grad(stock, model.parameters())
    for find in (
        lambda: causal_guesses(model, inputs, targets).loss(),
        lambda: -token_logprobs(model, inputs, targets).sum(),
    ):
        with Largest() as largest:
            gradients = torch.autograd.grad(loss := find(), model.parameters())
        assert largest.numbers == 256 * 8192
        torch.testing.assert_close(loss, stock)
        torch.testing.assert_close(gradients, expected, atol=1e-3, rtol=1e-3)


def test_a_head_with_any_other_ending_is_left_to_its_own_code():
    model = transformers.AutoModelForCausalLM.from_pretrained(stock_folder(Path("model")))
    model.register_forward_hook(lambda module, given, output: output.__setitem__("logits", output.logits.relu()))
    inputs, targets = torch.randint(400, (2, 2, 9), generator=torch.Generator().manual_seed(0))
    stock = F.cross_entropy(model(inputs).logits.mT, targets, reduction="sum")
    torch.testing.assert_close(causal_guesses(model, inputs, targets).loss(), stock)


# Revisions on the Hub


@pytest.mark.parametrize("cached", [True, False], ids=["the same machine", "a fresh machine"])
def test_resuming_gets_the_revisions_that_the_run_began_with(hub, cli, cached, monkeypatch, new_cache):
    def publish(size):
        hub.add_model("ann/tiny", stock_folder(Path(f"model-{size}"), tokenizer=tiny_tokenizer(size)))
        hub.add_model("ann/words", Path(f"model-{size}"))
        hub.add_dataset("ann/poems", {"train.txt": demo_prose()[size:4000]})
        return {"models/ann/tiny": hub.models["ann/tiny"].sha, "datasets/ann/poems": hub.datasets["ann/poems"].sha}

    first, options = publish(400), QUICK | {"block_size": 16, "tokenizer": "ann/words"}
    tuned, new = {"model": "ann/tiny", "lora": True}, {"layers": 1, "heads": 1, "width": 32, "kernels": False}
    for job, more in ((lmbook.finetune, tuned), (lmbook.train, new)):
        job("ann/poems", out=f"{job.__name__}-whole", **options | more)
        job("ann/poems", out=job.__name__, callbacks=PAUSE, **options | more)
    assert RunFolder("finetune").origin().pins.items() >= first.items()

    second = publish(350)
    if cached:  # where something else has fetched the newest since
        for name in ("ann/tiny", "ann/words"):
            snapshot_download(name)
    else:
        shutil.rmtree(constants.HF_HUB_CACHE)
        monkeypatch.setenv("LMBOOK_CACHE_DIR", str(new_cache()))
    assert cli("resume", "finetune").code == cli("train", "ann/poems", "--out", "train", "--resume").code == 0
    assert model_bytes("finetune") == model_bytes("finetune-whole")
    assert model_bytes("train") == model_bytes("train-whole")
    adapter = json.loads(Path("finetune/model/adapter/adapter_config.json").read_bytes())
    assert adapter["revision"] == first["models/ann/tiny"]
    lmbook.finetune("ann/poems", out="later", **options | tuned)
    assert RunFolder("later").origin().pins.items() >= second.items()


def test_reread_takes_the_newest_data_and_a_deleted_revision_is_explained(hub, capsys):
    hub.add_model("ann/tiny", stock_folder(Path("model")))
    hub.add_dataset("ann/poems", {"train.txt": demo_prose()[:4000]})
    runs = [lmbook.finetune("ann/poems", model="ann/tiny", out=out, callbacks=PAUSE, **QUICK) for out in "ab"]
    hub.add_dataset("ann/poems", {"train.txt": demo_prose()[:5000]})
    runs[0].resume(reread=True)
    assert RunFolder("a").origin().pins["datasets/ann/poems"] == hub.datasets["ann/poems"].sha

    Path("model/README.md").write_text("Only the card is new.", encoding="utf-8")
    hub.add_model("ann/tiny", Path("model"))
    hub.earlier.clear()
    shutil.rmtree(constants.HF_HUB_CACHE)
    with pytest.raises(LmbookError, match="--reread"):
        runs[1].resume()
    assert capsys.readouterr().err.count("The Hub no longer has revision") == 2
