"""Every command on the how-to pages runs, in order, and does what its page says.

Only the budgets, the models and the cluster are made small. A page with commands needs a function here of its own name,
which runs each of them with `page(...)` and checks what came of it.
"""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partialmethod
from itertools import pairwise, product
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

import gguf
import pytest
import torch
import transformers
from book import BOOK, read
from older_tools import put, put_characters, put_nanogpt, stock_gpt2, taught
from saved import weights
from servers import program
from tiny_models import chat_folder, encoder_folder, gpt_folder, stand_in

import lmbook
from lmbook.bench.watching import serve
from lmbook.data.tokenizer import encode
from lmbook.infer.scorer import token_logprobs
from lmbook.infer.writer import OpenModel

PAGES = [*sorted((BOOK / "howto").glob("*.ipynb")), BOOK / "reference" / "errors.ipynb"]
ONE_MACHINE = {"--nnodes": "1", "--nproc-per-node": "2", "--rdzv-endpoint": "127.0.0.1:0"}
QUIET = ["--sample-every", 0, "--precision", "fp32", "--batch-size", 8]
SMALL = ["--layers", 1, "--heads", 2, "--width", 32, "--block-size", 32, "--no-kernels", *QUIET]
CHECKPOINTS = ["--save-every", 1, "--keep", "last"]

# A language of 64 sentences, small enough to learn in a moment.
PARTS = (
    ["a cold", "a warm", "one dark", "the last"],
    ["day", "night", "year", "hour"],
    ["here", "there", "too", "again"],
)
SENTENCES = [f"It was {' '.join(words)}." for words in product(*PARTS)]


def story(step, count=500):
    return "".join(f"{SENTENCES[(n * step + n * n // 7) % 64]}\n" for n in range(count))


def commands(path):
    prose = "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")
    blocks = "".join(re.findall(r"```(?:sh|bash|shell|console)\n(.*?)```", prose, re.DOTALL)).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in blocks.splitlines() if line.strip()]


class Page:
    """The commands of a page that have not been run yet."""

    def __init__(self, path, cli):
        self.path, self.left, self.cli = path, commands(path), cli

    def take(self, start, *flags, steps=None):
        """The next command, which must begin with `start`, with `flags` added and a budget of `steps`."""
        words = self.left.pop(0)
        assert " ".join(words).removeprefix("lmbook ").startswith(start), f"The page now says: {shlex.join(words)}"
        for place, word in enumerate(words):
            if word in ("--time", "--steps", "--epochs", "--tokens"):
                words[place : place + 2] = "--steps", steps
        return [str(word) for word in (*words, *flags)]

    def __call__(self, start, *flags, steps=None):
        program, *arguments = self.take(start, *flags, steps=steps)
        result = self.cli(*arguments)
        assert (program, result.code) == ("lmbook", 0), result.err
        return result

    def rows(self, start, *flags):
        return [json.loads(line) for line in self(start, *flags, "--json").out.splitlines()]


def as_if_killed(run):
    """Take the finished `run` back to its last checkpoint but one, and return the weights that it had."""
    ended = {name: weight.clone() for name, weight in weights(run).items()}
    shutil.rmtree(Path(run, "checkpoints", f"step-{lmbook.load(run).status.step}"))
    shutil.rmtree(Path(run, "model"))
    Path(run, "status.json").unlink()
    return ended


def share_in(texts, known):
    return sum(text in known for text in texts) / len(texts)


def own_text(page):
    put("my-writing/one.txt", story(5, 300))
    put("my-writing/more/two.md", story(9, 200))
    put("unseen.txt", story(11, 40))
    shown = page("inspect my-writing").out
    assert f"{len(story(5, 300) + story(9, 200)):,}" in shown and SENTENCES[0] in shown

    assert page("train my-writing", *SMALL, *CHECKPOINTS, steps=20).out == "my-model\n"
    ended = as_if_killed("my-model")
    assert "from step 19" in page("resume my-model").err
    torch.testing.assert_close(weights("my-model"), ended, rtol=0, atol=0)

    rows = page.rows("generate my-model", "--max-tokens", 30, "--seed", 0)
    assert len({row["text"] for row in rows}) == 3 and {row["prompt"] for row in rows} == {"It was"}
    assert page("generate my-model", "--seed", 0).out == ""
    assert share_in(Path("page.txt").read_text(encoding="utf-8").split(), story(5).split()) > 0.8

    (scores,) = page.rows("evaluate my-model unseen.txt --copying")
    assert scores["bits_per_byte"] < 1 and scores["copying"]

    page("train my-writing --init my-model", *QUIET, "--no-kernels", steps=40)
    assert lmbook.load("my-model-2").status.parameters == lmbook.load("my-model").status.parameters
    first, further = page.rows("evaluate my-model my-model-2")
    assert further["bits_per_byte"] < first["bits_per_byte"] == scores["bits_per_byte"]
    names(page)


def names(page):
    possible = ["".join(parts) for parts in product(["ma", "lo", "ki", "su", "te"], "bdfgh", "nprvz")]
    listed = possible[::2]
    put("names.txt", "\n".join(listed))
    put("people.csv", "name,town\n" + "".join(f"{name},NEW {name.upper()}\n" for name in listed))

    page("train names.txt --lines", *SMALL, "--vocab-size", 262, steps=60)
    written = page("generate names -n 20", "--seed", 0).out.splitlines()
    assert len(written) == 20 and share_in(written, possible) > 0.7 and share_in(written, listed) > 0
    written = page("generate names --prompt ma", "--seed", 0).out.splitlines()
    assert len(written) == 5 and all(name.startswith("ma") for name in written) and share_in(written, possible) > 0.5
    page("generate names -n 20 --novel", "--seed", 0)
    written = Path("new-names.txt").read_text(encoding="utf-8").splitlines()
    assert len(written) == 20 and share_in(written, listed) == 0 and share_in(written, possible) > 0.5

    (found,) = page.rows("inspect people.csv")
    assert (found["documents"], "NEW" in str(found["preview"])) == (len(listed), False)
    page("train people.csv", *SMALL, "--vocab-size", 262, steps=60)
    assert share_in(lmbook.load("people").generate(n=20, seed=0), possible) > 0.7


def updating(page):
    stand_in("t5", "item Item")
    lmbook.seq2seq([{"source": f"item {n}", "target": f"Item {n}"} for n in range(9)], model="t5", steps=1, out="names")
    put("corrections.csv", "source,target\nitem 1,First\n")
    said = page("seq2seq corrections.csv", "--eval-pairs", 0, "--sample-every", 0).err
    assert "8 are mixed in" in said and "1 are replaced" in said and "New rows, trained on" in said


def finetune_a_book(page):
    put("book.txt", story(5))
    put("unseen.txt", story(11, 40))
    words = stand_in("openai-community/gpt2", story(5))

    said = page("finetune book.txt", *QUIET, "--lr", 0.01, steps=60).err
    before, after = (lmbook.load("my-gpt2").metrics[row]["valid_loss"] for row in (0, -1))
    assert after < before / 2 and f"{after:.3f}, from {before:.3f} before" in said
    written = page("generate my-gpt2", "--temperature", 0, "--max-tokens", 20).out
    assert written.splitlines()[0] in SENTENCES

    tuned, original = page.rows("evaluate my-gpt2 openai-community/gpt2")
    assert tuned["bits_per_byte"] < original["bits_per_byte"] / 2

    page("finetune book.txt --model openai-community/gpt2 --lora-rank", *QUIET, "--lr", 0.01, steps=10)
    assert weights("my-lora").keys() == weights("my-gpt2").keys()
    adapter = json.loads(Path("my-lora/model/adapter/adapter_config.json").read_bytes())
    assert (adapter["r"], adapter["lora_alpha"]) == (8, 16)
    assert lmbook.load("my-lora").evaluate("unseen.txt")["loss"] < original["loss"]

    model, ids = (
        transformers.AutoModelForCausalLM.from_pretrained("my-gpt2/model"),
        torch.tensor([words.encode("It was")]),
    )
    assert words.decode(model.generate(ids, max_new_tokens=20, do_sample=False)[0]) + "\n" == written
    assert page("export my-gpt2").out == "my-gpt2.gguf\n"
    table = next(tensor for tensor in gguf.GGUFReader("my-gpt2.gguf").tensors if tensor.name == "token_embd.weight")
    assert table.tensor_type.name == "Q8_0"
    exported = torch.from_numpy(gguf.dequantize(table.data, table.tensor_type))
    torch.testing.assert_close(exported, model.transformer.wte.weight.detach(), rtol=0, atol=0.01)


def questions(page):
    answers = {"When do you open?": "At nine.", "Do you deliver?": "Yes, in town.", "Is it dear?": "No!"}
    lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in answers.items()]
    rows = "".join(f'{question},"{answer}"\n' for question, answer in answers.items())
    put("questions.csv", "question,answer\n" + rows * 4)
    put("unseen-questions.csv", "question,answer\n" + rows.replace("No!", "Rather."))
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", "".join(lines * 4), chat=True)
    stand_in("google-t5/t5-small", "".join(lines * 4))
    everything = ["--valid", put("valid.jsonl", "".join(lines)), *QUIET]  # three questions leave none to hold out

    assert re.search(r"When do you open\?.*⟦At nine\.", page("inspect questions.csv").out, re.DOTALL)
    page("finetune questions.csv", *everything, "--lr", 0.01, steps=120)
    assert page("generate helper").out == "At nine.\n"

    page("seq2seq questions.csv", *everything, "--lr", 0.02, steps=120)
    assert page("generate translator").out == "At nine.\n"
    scores = page("evaluate translator").out
    assert re.search(r"exact.match\s+(0\.6667|66\.7)", scores) and "chrf" in scores.lower()
    assert "bleu" not in scores.lower()  # these answers are too short to be sentences
    assert "Rather." in scores and "No!" in scores and "At nine." not in scores  # the one mistake


def preferences(page):
    kind, curt = "Let me look.", "No idea."
    rows = [{"prompt": f"Where is my {thing}?", "chosen": kind, "rejected": curt} for thing in ("parcel", "bag", "cup")]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    put("preferences.jsonl", lines * 4)
    put("unseen-preferences.jsonl", lines.replace("my", "the"))
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", lines * 4, chat=True)

    assert re.search(r"⟦Let me look\..*rejected: No idea\.", page("inspect preferences.jsonl").out, re.DOTALL)
    page("dpo preferences.jsonl", *QUIET, "--lr", 0.01, steps=120)
    assert page("generate polite").out == f"{kind}\n"
    tuned, start = page.rows("evaluate polite")
    assert (tuned["accuracy"], start["accuracy"]) == (1, 0.5) and tuned["chosen_gain"] > 0


def studio(page):
    with serve(Path("jupyter").resolve(), *page.take("studio")[1:]) as server:  # test_browser.py presses its buttons
        reply = urlopen(f"{server['url']}?token={server['token']}")
        assert "<title>lmbook studio</title>" in reply.read().decode()


def long_runs(page):
    put("corpus/one.txt", story(5))
    page("train corpus", *SMALL, *CHECKPOINTS, steps=3)
    ended = as_if_killed("long")
    assert "from step 2" in page("resume long").err
    torch.testing.assert_close(weights("long"), ended, rtol=0, atol=0)

    checks = page("doctor").out
    assert torch.__version__ in checks and "FAILED" not in checks

    assert page("train corpus --devices 2", *SMALL, *CHECKPOINTS, "--optimizer", "adamw", steps=3).out == "big\n"
    assert lmbook.load("big").recipe.devices == 2
    one = lmbook.train(config="big/recipe.json", devices=1, out="one")
    ended = as_if_killed("big")
    torch.testing.assert_close(ended, weights(one.path), rtol=0, atol=1e-3)
    assert "from step 2" in page("resume big --devices 1").err
    torch.testing.assert_close(weights("big"), ended, rtol=0, atol=1e-3)

    words = page.take("torchrun", *SMALL, "--keep", "last", "--optimizer", "adamw", steps=3)
    arguments = [ONE_MACHINE.get(flag, word) for flag, word in pairwise(words)]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    result = subprocess.run([*launcher, *arguments], capture_output=True, text=True, env=os.environ | loopback)
    assert (result.returncode, result.stdout) == (0, "cluster\n"), result.stderr
    torch.testing.assert_close(weights("cluster"), ended, rtol=0, atol=1e-3)

    (row,) = page.rows("runs cluster")
    assert (row["run"], row["state"], row["step"]) == ("cluster", "finished", 3)


def coming_from(page):
    text = "The fox ran.\n" * 200
    alphabet = sorted(set(text))
    put("book.txt", "The fan ran far.\n" * 200)
    put_characters("data", text)
    model = stock_gpt2(len(alphabet), layers=1, activation_function="gelu")
    put_nanogpt("out", taught(model, list(map(alphabet.index, text))), dataset=".")
    greedy = {"temperature": 0, "max_tokens": 14}

    assert page("import out/ckpt.pt").out == "from-nanogpt\n"
    assert page("generate from-nanogpt", "--temperature", 0, "--max-tokens", 14).out == "The fox ran.\nThe \n"
    page("finetune book.txt --model from-nanogpt", *QUIET, "--lr", 0.01, steps=150)
    assert lmbook.load("tuned").generate("The", **greedy) == " fan ran far.\n"

    page("train data/train.bin", *SMALL, steps=40)
    assert lmbook.load("from-tokens").generate("The", **greedy) == " fox ran.\nThe "

    listed = page("presets").out
    assert all(name in listed for name in ("aitextgen-cpu", "mingpt", "connorjl-117m", "pylingual", "low-memory"))
    page("train book.txt --preset aitextgen-cpu", "--layers", 1, *QUIET, steps=2)
    recipe = lmbook.load("like-before").recipe
    assert (recipe.style, recipe.width, recipe.lr, recipe.layers, recipe.steps) == ("classic", 128, 1e-3, 1, 2)


def tables(page):
    gpt_folder(Path("my-model"))
    put("reviews.csv", "id,Text\n007,It came late.\n")
    assert page("predict my-model reviews.csv", "--max-tokens", 4).out == "done.csv\n"
    [row] = map(json.loads, page("predict my-model --prompt", "--max-tokens", 4).out.splitlines())
    with open("done.csv", encoding="utf-8", newline="") as file:
        assert [*csv.DictReader(file)] == [{"id": "007", "Text": row["text"], "prediction": row["prediction"]}]


def classify(page):
    import pandas as pd

    from lmbook.tasks.label_rows import MODELS

    encoder_folder(Path(MODELS[0]), sorted({*" ".join(SENTENCES).lower().replace(".", " .").split()}))
    table = pd.DataFrame({"Subject": "It is about this", "Message": SENTENCES})
    teams = ["sun" if "day" in text else "moon" for text in SENTENCES]
    table.assign(Team=[*teams[:60], *[None] * 4]).to_excel("tickets.xlsx", index=False)
    table.assign(Team=teams).to_csv("later.csv")
    assert "2 labels: moon (44), sun (16)" in page("inspect").out
    assert "TF-IDF" in page("classify").err and Path("sorter/label-report/confusion.png").is_file()
    [scores] = page.rows("evaluate")
    assert scores["accuracy"] > scores["commonest_accuracy"] == 0.75
    page("predict")
    done = pd.read_excel("sorted.xlsx")
    assert (done["prediction"] == teams).mean() == scores["accuracy"] and done["probability"].between(0.5, 1).all()


def chat_and_serve(page):
    """test_server.py and test_exported_chat.py run the three servers."""
    run, greedy = lmbook.load(chat_folder(Path("helper"))), {"temperature": 0, "max_tokens": 4}
    with patch("sys.stdin", io.StringIO("Hi\n")):
        said = page("chat helper", "--temperature", 0, "--max-tokens", 4).out
    assert said == run.chat("Hi", system="Answer in one sentence.", **greedy) + "\n"
    with patch("lmbook.server.app.serve") as serve:
        page("serve helper")
    assert serve.call_args.args[1:4] == ("helper", "127.0.0.1", 8000)
    page("export helper")
    assert all(Path(page.take(start)[-1]).is_file() for start in ("ollama create", "llama-server"))
    name, *arguments = page.take("llama-quantize")
    subprocess.run([program(name), *arguments], check=True, capture_output=True)
    assert Path("helper-q4.gguf").stat().st_size < Path("helper.gguf").stat().st_size * 0.7


def rewards(page):
    lines = [json.dumps({"prompt": f"What is {n % 9} + 0?", "answer": str(n % 9)}) + "\n" for n in range(9)]
    put("sums.jsonl", "".join(lines))
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", "".join(lines), chat=True)
    put("rewards.py", next(cell.source for cell in read(page.path).cells if cell.source.startswith("def brief")))
    assert re.search(r"What is 0 \+ 0\?.*⟦\(the model's own", page("inspect sums.jsonl").out, re.DOTALL)
    page("grpo sums.jsonl", "--precision", "fp32", steps=2)
    page("grpo sums.jsonl --model adder", "--precision", "fp32", steps=2)
    last = lmbook.load("terse").metrics[-1]
    assert last["reward"] == pytest.approx(last["reward_number"] + last["reward_brief"]) and last["reward_brief"] > 0
    page("generate terse", "--max-tokens", 2)


def ladder(page):
    """Each command takes the run before it. The page's own cells check what each stage teaches."""
    asked = [f"{when} {what}?" for when, what in product(*PARTS[:2])]

    def rows(name, each):
        put(name, "".join(json.dumps(row) + "\n" for row in each))

    answer = {"role": "assistant", "content": "It was here."}
    put("world.txt", story(5, 200))
    rows("chats.jsonl", ({"messages": [{"role": "user", "content": question}, answer]} for question in asked))
    rows("preferences.jsonl", ({"prompt": each, "chosen": "It was here.", "rejected": "too dark"} for each in asked))
    rows("questions.jsonl", ({"prompt": question, "answer": "It was here."} for question in asked))

    page("train world.txt", *SMALL, "--block-size", 48, steps=10)
    page("finetune chats.jsonl", *QUIET, "--lr", 0.01, steps=40)
    assert not Path("base/model/chat_template.jinja").exists()
    page("dpo preferences.jsonl", *QUIET, steps=1)
    page("grpo questions.jsonl", "--precision", "fp32", steps=1)
    with patch("sys.stdin", io.StringIO("a cold day?\n")):
        assert page("chat assistant", "--temperature", 0).out == "It was here.\n"


def errors(page):
    put("book.txt", story(5))
    run = lmbook.train("book.txt", steps=2, layers=1, width=16, kernels=False, callbacks=[lambda step: step.stop()])
    checks = page("doctor").out
    assert torch.__version__ in checks and "FAILED" not in checks
    assert SENTENCES[0] in page("inspect book.txt").out
    assert re.search(rf"{run.path.name} .* stopped", page("runs").out)
    assert "book.txt" in page.cli("cache").out
    assert page("cache clear").out.startswith("Freed") and "book.txt" not in page.cli("cache").out
    assert run.resume().status.state == "finished"


def is_it_better(page):
    base = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat_folder(Path(base))
    for name, first in (("train", 0), ("billing", 40), ("delivery", 52)):
        rows = [f"{sentence},Yes\n" for sentence in SENTENCES[first : first + (12 if first else 40)]]
        put(f"{name}.csv", "".join(["question,answer\n", *rows]))
    lmbook.finetune("train.csv", model=base, out="helper", steps=30, lr=5e-3, sample_every=0)
    report = page("evaluate helper").out
    assert all(words in report for words in (f"helper is better than {base}", "delivery.csv (12 rows)", "Gained most"))
    assert Path("rows.xlsx").is_file()
    first, second = page.rows("evaluate helper")
    assert first["in_training_data"] == 0 and second["files"].keys() == first["against"][0]["files"].keys()
    assert "## Comparison" in Path("helper/model/README.md").read_text(encoding="utf-8")
    benchmarks(page)


def benchmarks(page):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    prose = "".join(cell.source for cell in read(page.path).cells)
    blocks = dict(re.findall(r"```(json|yaml)\n(.*?)```", prose, re.DOTALL))
    put("quiz.jsonl", blocks["json"])
    put("tasks/quiz.yaml", blocks["yaml"])
    shape = {"layers": 1, "heads": 2, "width": 32, "block_size": 32, "kernels": False, "sample_every": 0}
    run = lmbook.train([story(5)], out="my-model", steps=30, **shape)

    # Its thousands of built-in tasks take long to list and need the Hub, so ours stands in for HellaSwag.
    only_ours = partialmethod(TaskManager.__init__, include_defaults=False)
    for words in (page.take("lm-eval run", "--include_path", "tasks"), page.take("lm-eval run")):
        words = ["quiz" if word == "hellaswag" else word for word in words]
        with patch.object(sys, "argv", words), patch.object(TaskManager, "__init__", only_ours):
            cli_evaluate()
    (results,) = Path("results").rglob("results_*.json")
    assert json.loads(results.read_bytes())["results"]["quiz"]["acc,none"] == 1

    (samples,) = Path("results").rglob("samples_quiz_*.jsonl")
    theirs = float(json.loads(samples.read_bytes().splitlines()[0])["filtered_resps"][0][0])
    model = OpenModel(run.path)
    start, whole = (torch.tensor([encode(model.tokenizer, text)]) for text in ("It was a cold", "It was a cold day"))
    ours = token_logprobs(model.model, whole[:, :-1], whole[:, 1:])[0, start.shape[1] - 1 :].sum().item()
    assert theirs == pytest.approx(ours, abs=1e-3)


CHECKS = {
    check.__name__: check
    for check in (
        own_text,
        finetune_a_book,
        updating,
        questions,
        preferences,
        studio,
        long_runs,
        coming_from,
        tables,
        is_it_better,
        classify,
        chat_and_serve,
        rewards,
        ladder,
        errors,
    )
}


@pytest.mark.parametrize("name", sorted({*CHECKS, *(path.stem for path in PAGES if commands(path))}))
def test_a_page_keeps_its_promises(name, cli, monkeypatch):
    assert name in CHECKS, f"Write a function {name}(page) in this file, and add it to CHECKS."
    monkeypatch.setenv("LMBOOK_DEVICE", "cpu")
    page = Page(next(path for path in PAGES if path.stem == name), cli)
    CHECKS[name](page)
    assert not page.left, f"Nothing checks this command: {shlex.join(page.left[0])}"


def test_no_other_page_keeps_its_commands_in_a_table():
    """test_workflows.py runs those of coming_from. Any others would be run by nothing."""
    tables = [path.stem for path in PAGES if path.parent.name == "howto" and b"| `lmbook " in path.read_bytes()]
    assert tables == ["coming_from"]
