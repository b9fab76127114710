"""The engine and its readers: the plain logits whatever the rows do, nothing read twice, and memory within bounds."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from readers import check_reader, ours, stock
from tiny_models import finished, gpt_folder, shaken, stand_in, stock_folder

import lmbook
from lmbook.infer.decoding import plain_logits
from lmbook.infer.engine import make_reader
from lmbook.infer.int8 import Int8Weight
from lmbook.infer.readers import GPTReader, SoloReader, StockReader
from lmbook.infer.writer import OpenModel
from lmbook.options import Sampling
from lmbook.read.demo import demo_prose
from lmbook.settings import LmbookError

GREEDY = Sampling(temperature=0, max_tokens=8)


@pytest.mark.parametrize("style", ["modern", "classic"])
@pytest.mark.parametrize("memory", [2**30, 2**17])
def test_our_gpt_in_pytorch_gives_the_plain_logits(style, memory):
    check_reader(GPTReader(model := ours(style), memory), model)


@pytest.mark.parametrize("make", [ours, lambda: stock("qwen3")])
def test_a_model_that_has_written_in_pytorch_is_unchanged_and_can_train(make):
    model, ids = make().requires_grad_(), torch.tensor([[1, 2, 3]])
    before = [(name, dict(vars(part))) for name, part in model.named_modules()]
    reader, threads = make_reader(model, kernels=False), torch.get_num_threads()
    assert reader.stand_in is not None and len(reader({0: [1, 2]})) == len(reader({0: [1, 2, 3]})) == 1
    assert before == [(name, vars(part)) for name, part in model.named_modules()]
    assert torch.get_num_threads() == threads
    getattr(output := model(ids), "logits", output).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_one_row_of_a_wide_model_is_multiplied_in_blocks_and_equals_stock(monkeypatch):
    model, row, calls, bmm = stock("llama", intermediate_size=1600), [5, 6, 7], [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda *both: calls.append(1) or bmm(*both))
    (reader := make_reader(model, kernels=False))({0: row[:-1]})
    torch.testing.assert_close(reader({0: row}), plain_logits(model, [row]), atol=2e-4, rtol=0)
    assert len(calls) == 6


OTHERS = {
    "gpt_neox": (StockReader, {}),
    "gemma2": (StockReader, {"sliding_window": 7}),
    "opt": (StockReader, {"ffn_dim": 64, "word_embed_proj_dim": 64}),
    "bloom": (SoloReader, {}),
    "mamba": (SoloReader, {}),
}


@pytest.mark.parametrize("design", OTHERS)
def test_other_families_give_the_plain_logits(design):
    kind, settings = OTHERS[design]
    reader = make_reader(model := stock(design, **settings))
    assert type(reader) is kind
    check_reader(reader, model, steps=8)


@pytest.fixture(scope="module", params=["modern", "gpt_neox"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "model"
    if request.param == "modern":
        return gpt_folder(path, block_size=128)
    return stock_folder(path, request.param, max_position_embeddings=128)


def test_a_shared_beginning_and_an_earlier_turn_are_read_once(folder):
    model, system = OpenModel(folder), list(range(10, 60))
    model.ends.clear()
    engine = model.engine()
    rows = [engine.add([*system, 100 + number], GREEDY, reply=True) for number in range(5)]
    engine.finish()
    assert model.reader.tokens_read == 50 + 5 * 8
    later = finished(model.engine(), [*rows[2].ids, 7, 8], GREEDY, reply=True)
    assert model.reader.tokens_read == 50 + 5 * 8 + 3 + 7
    fresh = OpenModel(folder)
    fresh.ends.clear()
    assert later.ids == finished(fresh.engine(), later.prompt, GREEDY, reply=True).ids


def test_memory_is_bounded_and_rows_that_pause_come_out_the_same(folder):
    texts = []
    for cache_bytes in (2**30, 100 * 1024):
        model = OpenModel(folder)
        model.cache_bytes = cache_bytes
        engine, reader = model.engine(), model.reader
        rows = [engine.add([10 + n] * (3 + n % 9), GREEDY.replace(max_tokens=6 + n % 5)) for n in range(70)]
        while engine:
            engine.step()
            assert sum(len(past.ids) for past in reader.running.values()) <= reader.room
            assert sum(len(past.ids) for past in reader.kept) <= reader.room / 2 and len(reader.kept) <= 32
        texts.append([row.text for row in rows])
    assert texts[0] == texts[1]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "t5"
    stand_in(str(path), demo_prose()[:5000])
    shaken(transformers.AutoModelForSeq2SeqLM.from_pretrained(path)).save_pretrained(path)
    return path


def check_rows_that_come_and_go(model):
    prompts = [model.prompt_ids(prompt) for prompt in ("The", "A value of", "If it is so", "No", "The list", "For")]
    settings = [Sampling(temperature=n % 2, top_k=3, seed=n, max_tokens=14 - n) for n in range(len(prompts))]
    engine, rows, steps = model.engine(), [], []
    dropped = engine.add(prompts[0], GREEDY)
    for prompt, sampling in zip(prompts, settings, strict=True):
        rows.append(engine.add(prompt, sampling, logprobs=2))
        steps += engine.step()
        engine.drop(dropped)
    while engine:
        steps += engine.step()
    assert dropped.tokens == 1
    for row, sampling in zip(rows, settings, strict=True):
        own = [step for step in steps if step.row is row]
        assert row.text == "".join(step.text for step in own) == finished(model.engine(), row.prompt, sampling).text
        assert [step.finish for step in own] == [None] * (row.tokens - 1) + [row.finish] and row.seconds > 0
    return rows[1], [step for step in steps if step.row is rows[1]]


def test_rows_join_and_leave_with_their_own_settings(folder):
    row, steps = check_rows_that_come_and_go(model := OpenModel(folder))
    expected = torch.tensor(plain_logits(model.model, [row.ids[:-1]])[0]).log_softmax(0)
    assert steps[-1].logprob == pytest.approx(expected[row.ids[-1]].item(), abs=1e-3)
    assert [token for token, _ in steps[-1].top] == expected.topk(2).indices.tolist()


def test_so_do_those_of_a_seq2seq_model(t5):
    check_rows_that_come_and_go(OpenModel(t5))


def test_two_streams_of_one_model_can_take_turns(folder):
    model = OpenModel(folder)
    pieces = list(zip(model.stream("The", GREEDY), model.stream("A value", GREEDY), strict=False))
    for prompt, own in zip(("The", "A value"), zip(*pieces, strict=True), strict=True):
        assert OpenModel(folder).generate([prompt], GREEDY)[0].startswith("".join(own))


@pytest.mark.parametrize("ids", [[], [400], [3, -1]])
def test_ids_that_the_model_lacks_are_refused(folder, ids):
    with pytest.raises(LmbookError, match="from 0 to 399"):
        OpenModel(folder).engine().add(ids, GREEDY)


def test_json_counts_tokens_and_seconds(folder, cli):
    row = json.loads(cli("generate", folder, "--prompt", "The", "--max-tokens", 5, "--temperature", 0, "--json").out)
    assert (row["tokens"], row["finish"]) == (5, "length") and row["seconds"] > 0


def test_int8_writes_and_scores_nearly_as_full_precision(folder, cli):
    Path("text.txt").write_text(demo_prose()[:3000], encoding="utf-8")
    full, small = (
        json.loads(cli("evaluate", folder, "text.txt", "--json", *flags).out)["loss"]
        for flags in ([], ["--quantize", "int8"])
    )
    assert small != full and small == pytest.approx(full, rel=0.01)
    run = lmbook.load(folder, quantize="int8")
    asked = cli("generate", folder, "--prompt", "The", "--max-tokens", 8, "--temperature", 0, "--quantize", "int8")
    assert asked.out == f"The{run.generate('The', temperature=0, max_tokens=8)}\n"
    assert sum(isinstance(weight, Int8Weight) for weight in run._writer().model.parameters()) == 9
    refused = cli("generate", folder, "--quantize", "int4")
    assert refused.code == 2 and "int8" in refused.err


def test_int8_serves_a_seq2seq_model(t5):
    pairs = [{"source": "The value", "target": "of a list"}]
    full, small = (lmbook.load(t5, quantize=choice).evaluate(pairs)["loss"] for choice in (None, "int8"))
    assert small != full and small == pytest.approx(full, rel=0.03)


@pytest.mark.gpu
def test_a_gpu_takes_16_bits_instead(folder):
    model = OpenModel(folder, "cuda", quantize="int8")
    assert {weight.element_size() for weight in model.model.parameters()} == {2}
    assert all(model.generate(["The", "A value of"], GREEDY))
