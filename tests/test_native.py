"""The step in C: the plain logits for every family and kind of weight that it takes, and hands off the rest."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from readers import check_reader, ours, rounded, stock
from tiny_models import shaken

import lmbook
from lmbook.fast.kernels import compiler
from lmbook.hf import llama
from lmbook.hf.lora import add_lora
from lmbook.infer import int8, native
from lmbook.infer.decoding import plain_logits
from lmbook.infer.engine import make_reader
from lmbook.infer.int8 import Int8Weight, to_int8
from lmbook.infer.native import NativeReader
from lmbook.infer.readers import GPTReader, StockReader
from lmbook.infer.sampling import choose
from lmbook.options import Sampling
from lmbook.settings import LmbookError

pytestmark = pytest.mark.skipif(compiler() is None, reason="the kernels need gcc or clang")

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCHED = {"original_max_position_embeddings": 32, "rope_theta": 100.0}
MODELS = {
    "modern": lambda: ours(),
    "odd sizes": lambda: ours(width=42, heads=7, mlp_width=51, tied=False),
    "wide heads": lambda: ours(width=80, heads=1),
    "classic": lambda: ours("classic", width=45, heads=3),
    "exact gelu": lambda: ours("classic", exact_gelu=True, tied=False),
    "llama": lambda: stock("llama", attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3 | STRETCHED),
    "mistral": lambda: stock("mistral", sliding_window=37, num_key_value_heads=1),
    "qwen2": lambda: stock("qwen2", rope_parameters={"rope_type": "yarn", "factor": 4.0} | STRETCHED),
    "qwen3": lambda: stock(
        "qwen3", head_dim=64, tie_word_embeddings=True, use_sliding_window=True, sliding_window=5, max_window_layers=1
    ),
}


def in_c(model):
    reader = make_reader(model)
    assert type(reader) is NativeReader
    return reader


@pytest.mark.parametrize("name", MODELS)
def test_floats_and_bytes_give_the_plain_logits(name):
    check_reader(in_c(model := MODELS[name]()), model, steps=8)
    small, plain = rounded(model)
    check_reader(in_c(small), plain, steps=8, tolerance=3e-3)
    rows = [*range(1, 100), *range(20)]
    np.testing.assert_allclose(plain_logits(small, [rows]), plain_logits(plain, [rows]), atol=3e-3)


@pytest.mark.parametrize("name", MODELS)
def test_so_do_they_without_the_kernels(name, monkeypatch):
    reader = make_reader(model := MODELS[name](), kernels=False)
    assert reader.stand_in is not None
    check_reader(reader, model, steps=8)
    small, plain = rounded(model, kernels=False)
    monkeypatch.setattr(int8, "FEW_ROWS", 0)  # as on Windows; otherwise a few rows are rounded to bf16
    monkeypatch.setattr(Int8Weight, "floats", None)  # no whole matrix turns back into floats
    check_reader(make_reader(small, kernels=False), plain, steps=3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("frozen", [torch.float32, torch.bfloat16])
def test_a_model_in_training_is_read_with_its_adapters_unmerged(tied, frozen):
    model = shaken(add_lora(stock("qwen3", tie_word_embeddings=tied).to(frozen), rank=4, new_rows=[3, 4]), 0.05)
    rows = {0: [3, 9, 4, 20]}
    before = in_c(model)(rows)
    model.get_base_model().model.layers[0].mlp.up_proj.lora_B["default"].weight.mul_(3)
    assert abs(in_c(model)(rows) - before).max() > 0.01
    plain = copy.deepcopy(model).float()
    check_reader(in_c(model), plain, steps=4, tolerance=2e-4 if frozen == torch.float32 else 0.05)
    check_reader(make_reader(plain, kernels=False), plain, steps=2)
    with model.disable_adapter(), plain.disable_adapter():
        check_reader(in_c(model), plain, steps=2, tolerance=2e-4)


@pytest.mark.parametrize("quantize", [lambda model: model, to_int8])
def test_logits_do_not_depend_on_company_threads_or_what_was_reused(quantize, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    model = quantize(stock("llama", mlp_bias=True))
    rows = {n: np.random.default_rng(n).integers(101, size=3 + 5 * n).tolist() for n in range(15)}
    torch.set_num_threads(3)
    together = in_c(model)(rows)
    torch.set_num_threads(1)
    for number, row in rows.items():
        reader = in_c(model)
        reader({0: row[:-1]})
        assert (reader({0: row})[0] == together[number]).all() and reader.tokens_read == len(row)


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


def swapped(model):
    model.model.layers[1].input_layernorm = torch.nn.LayerNorm(64)
    return model


UNKNOWN = {
    "activation": lambda: stock("llama", hidden_act="gelu"),
    "rope": lambda: stock("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}),
    "a hook": lambda: hooked(stock("llama")),
    "a part": lambda: swapped(stock("qwen2")),
    "doubles": lambda: stock("mistral").double(),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_the_c_does_not_know_takes_transformers(name):
    reader = make_reader(model := UNKNOWN[name]())
    assert type(reader) is StockReader and reader.stand_in is None
    check_reader(reader, model, steps=2)


def test_so_does_a_setting_that_we_have_not_read(monkeypatch):
    monkeypatch.setattr(llama, "_KNOWN", llama._KNOWN.replace("mlp_bias", ""))
    assert in_c(stock("llama")) and type(make_reader(stock("llama", mlp_bias=True))) is StockReader


def test_without_a_compiler_everything_still_works(monkeypatch):
    for module in (int8, native):
        monkeypatch.setattr(module, "load_kernels", lambda *_, **__: None)
    small, plain = rounded(ours())
    reader = make_reader(small)
    assert type(reader) is GPTReader
    check_reader(reader, plain, steps=6, tolerance=0.05)


def test_the_largest_sums_of_bytes_do_not_overflow():
    product = F.linear(torch.ones(7, 20_000), Int8Weight(-torch.ones(3, 20_000)))
    torch.testing.assert_close(product, torch.full((7, 3), -20_000.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("quantize", [lambda model: model, to_int8])
@pytest.mark.parametrize("name", ["layers.0.attention.k_norm.weight", "layers.1.mlp.up.weight"])
@pytest.mark.parametrize("reader_of", [in_c, GPTReader])
def test_a_nan_is_not_swallowed(quantize, name, reader_of):
    (model := ours()).get_parameter(name).view(-1)[5] = torch.nan
    reader = reader_of(quantize(model))
    with pytest.raises(LmbookError, match="not numbers"):
        reader.choose(reader({0: [1, 2, 3]})[0], [], Sampling(), np.random.default_rng(0))


@pytest.mark.parametrize("size", [1, 7, 400, 49_153])
@pytest.mark.parametrize("reader_of", [in_c, GPTReader])
def test_a_quick_draw_is_the_plain_draw(size, reader_of, monkeypatch):
    reader, logits = reader_of(ours()), np.random.default_rng(size).normal(0, 4, size).astype(np.float32)
    logits[1::3] = -np.inf
    monkeypatch.setattr("lmbook.infer.readers.choose", None)
    for seed in range(100):
        sampling = Sampling(temperature=[None, 0.01, 1.5][seed % 3])
        drawn = [each(logits, [], sampling, np.random.default_rng(seed)) for each in (reader.choose, choose)]
        assert drawn[0] == drawn[1]


def test_a_run_without_kernels_writes_its_samples_without_them(monkeypatch):
    asked = []
    monkeypatch.setattr("lmbook.infer.engine.native_reader", lambda *arguments: asked.append(arguments))
    tiny = {"layers": 1, "width": 32, "heads": 1, "steps": 1, "block_size": 16, "vocab_size": 260, "sample_tokens": 2}
    run = lmbook.train(["some text " * 50], kernels=False, **tiny)
    assert (run.path / "samples.jsonl").exists() and not asked
    lmbook.train(["some text " * 50], kernels=True, **tiny)
    assert asked

    asked.clear()  # nor does a new model wait for them to be built
    monkeypatch.setenv("LMBOOK_CACHE_DIR", "empty")
    run = lmbook.train(["some text " * 50], kernels=True, **tiny)
    assert (run.path / "samples.jsonl").exists() and not asked
