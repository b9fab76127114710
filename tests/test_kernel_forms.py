"""Every form of every kernel equals PyTorch: by either compiler, for x86 and Arm, and under the sanitizers.

Each form is built into a small server, which qemu can run too. The package's own code calls it in place of its library.
"""

import copy
import functools
import platform
import shutil
import subprocess
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel_client import THREADS, KernelDiedError, Kernels
from readers import check_reader, ours, rounded, stock
from test_fused import MIXED, assert_alike, fused, model_of
from test_fused import stock as stock_outcome
from test_kernels import IN_CI, SHAPES, example, need, need_instructions, outcome
from test_tree import branching
from tiny_models import shaken

from lmbook.fast import kernels, llama, products, speed
from lmbook.fast.kernels import FLAGS, SOURCES
from lmbook.hf.lora import add_lora
from lmbook.hf.tree import FREE_PAR, with_trees
from lmbook.infer.int8 import Int8Weight
from lmbook.infer.native import native_reader
from lmbook.infer.sampling import choose
from lmbook.model.gpt import GPT
from lmbook.options import Sampling

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="these builds start from Linux on x86"
)

PROCESSORS = {
    "sse2": ["-march=x86-64"],
    "avx2": ["-march=x86-64-v3"],
    "avx512_f": ["-march=x86-64-v4"],
    "avx512_bf16": ["-march=x86-64-v4", "-mavx512bf16", "-mavx512vnni"],
    "neon": ["-march=armv8-a"],
    "neon_sdot": ["-march=armv8.2-a+dotprod"],
}
# Unoptimised, so that no access is left out, and at a fixed address, since a random one can lie in the sanitizer's own.
SANITIZERS = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
GNU, LLVM = "libgomp.so.1", "libomp.so.5"  # the OpenMP libraries that PyTorch has on Linux, and on macOS


class Form(NamedTuple):
    program: str
    processor: str
    threads: str | None = GNU
    bf16: bool = False
    sanitized: bool = False

    @property
    def is_arm(self):
        return self.processor.startswith("neon")

    def __str__(self):
        parts = [self.program, self.processor, self.threads or "no OpenMP", "bf16" * self.bf16]
        return ", ".join(filter(None, [*parts, "sanitized" * self.sanitized]))


FORMS = [
    Form("gcc", "sse2", None),
    Form("gcc", "avx2"),
    Form("gcc", "avx512_f"),
    Form("gcc", "avx512_bf16", bf16=True),
    Form("gcc", "neon", None),
    Form("gcc", "neon_sdot"),
    Form("clang", "sse2", None),
    Form("clang", "avx2", LLVM),
    Form("clang", "avx512_f"),
    Form("clang", "avx512_bf16", bf16=True),
    Form("clang", "neon", None),
    Form("clang", "neon_sdot"),
    Form("gcc", "avx2", sanitized=True),
    Form("gcc", "avx512_f", sanitized=True),
    Form("gcc", "neon_sdot", sanitized=True),
    Form("clang", "sse2", sanitized=True),
    Form("clang", "avx2", None, bf16=True, sanitized=True),
]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def need_library(name):
    if not Path(run("clang", f"-print-file-name={name}").strip()).is_absolute():
        (pytest.fail if IN_CI else pytest.skip)(f"{name} is not installed; .ci/run gets it")


def build(form, sources):
    """Builds ./server, with warnings as errors, and returns the names of its kernels."""
    is_clang = form.program == "clang"
    gcc = "aarch64-linux-gnu-gcc" if form.is_arm else "gcc"
    need(gcc)  # clang uses its headers and libraries
    need(form.program)
    command = ["clang", *["--target=aarch64-linux-gnu"] * form.is_arm] if is_clang else [gcc]
    command += [*PROCESSORS[form.processor], *FLAGS, "-Wall", "-Wextra", "-Werror"]
    if form.threads:
        command += ["-Xclang", "-fopenmp"] if is_clang else ["-fopenmp"]
    if form.threads == LLVM:
        need_library(LLVM)
    if form.sanitized:
        command += SANITIZERS
        if is_clang:
            need_library("libclang_rt.asan-x86_64.a")
            command += ["-fno-sanitize=function"]  # threads.c and the server pass spare arguments
    run(*command, f"-DBF16={form.bf16:d}", "-c", *(file for file in sources.glob("*.c") if file.stem != "decode"))
    run(*command, "-DBF16=0", "-c", sources / "decode.c")
    objects, server = sorted(Path().glob("*.o")), Path(__file__).with_name("kernel_server.c")
    run(*command, *objects, server, "-no-pie", "-rdynamic", "-lm", "-ldl", "-o", "server")
    names = run("nm", "--extern-only", "--defined-only", *objects).splitlines()
    return {name for line in names if " T " in line and not (name := line.split()[-1]).startswith(("__kmpc", "omp_"))}


@pytest.fixture
def serve(monkeypatch, request):
    """Has the package use one form, and returns it with the names of its kernels."""

    def serve(form, sources=SOURCES):
        names = build(form, sources)
        need("qemu-aarch64") if form.is_arm else need_instructions(form.processor)
        if form.processor == "avx512_bf16":
            need_instructions("avx512_vnni")
        settings = [f"OMP_NUM_THREADS={THREADS}", "OMP_WAIT_POLICY=passive", "ASAN_OPTIONS=detect_leaks=0"]
        emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"] * form.is_arm
        library = Kernels(["env", *settings, *emulator, "./server"], monkeypatch)
        request.addfinalizer(library.close)
        if "share_threads" in names:
            assert library.share_threads(form.threads)
        monkeypatch.setattr(kernels, "_native_kernels", lambda bf16, decoding: library)
        # Our products are tested even where PyTorch's would be chosen.
        monkeypatch.setattr(speed, "_in_blocks", lambda x, n: form.bf16 and not any(s % 32 for s in (*x.shape, n)))
        monkeypatch.setattr(products, "_suits", lambda left, *_: not form.bf16)
        return library, names

    return serve


@functools.cache
def plain_case(index):
    case = example(**SHAPES[index])
    return case, outcome(GPT.loss, *case)


@functools.cache
def stock_case():
    model, batch = model_of("qwen3", **MIXED), with_trees(branching(), FREE_PAR)
    return model, batch, stock_outcome(model, batch)


def check_training(bf16, shapes):
    """Our GPT on rows of odd lengths, and a Qwen with shared keys and a window on a tree."""
    for case, expected in map(plain_case, range(shapes)):
        for plain, fast in zip(expected, outcome(speed.fast_loss, *case, bf16=bf16), strict=True):
            assert (plain - fast).norm() <= (0.06 if bf16 else 1e-4) * plain.norm()
    model, batch, expected = stock_case()
    llama.use_kernels(model)
    assert_alike(fused(model, batch, bf16), expected, 0.08 if bf16 else 1e-4)


def check_large_products():
    """Small whole numbers, which multiply exactly, in sizes that leave part of a tile and of a slab."""
    torch.manual_seed(0)
    for (rows, depth, columns), flipped, narrow in product([(1, 1, 1), (67, 5, 47), (13, 161, 291)], *[(0, 1)] * 2):
        left, right, out = (torch.randint(-3, 4, s).float() for s in ((rows, depth), (depth, columns), (rows, columns)))
        expected = left @ right + narrow * out
        left, right = (left.T.contiguous().T, right.T.contiguous().T) if flipped else (left, right)
        assert torch.equal(products.multiply(left, right.bfloat16() if narrow else right, out, bool(narrow)), expected)


@functools.cache
def writers():
    """Models with odd sizes in each kind of weight, their plain twins, and how near they must be."""
    odd = stock("qwen3", hidden_size=38, intermediate_size=27, head_dim=70, num_hidden_layers=1, num_attention_heads=2)
    adapted = shaken(add_lora(odd, rank=3), 0.05)
    for weight in adapted.parameters():
        weight.data = weight.data.bfloat16().float()
    plain = copy.deepcopy(adapted)
    for name, weight in adapted.named_parameters():
        weight.data = weight.data if "lora" in name else weight.data.bfloat16()
    classic = ours("classic", width=21, heads=3, mlp_width=35, layers=1, exact_gelu=True)
    small = rounded(ours(width=42, heads=1, mlp_width=51, layers=1))
    return [(classic, classic, 2e-4), (adapted, plain, 2e-4), (*small, 3e-3)]


def check_writing():
    for model, plain, tolerance in writers():
        check_reader(reader := native_reader(model), plain, steps=3, tolerance=tolerance)
    torch.manual_seed(0)
    for tokens, depth in [(1, 1), (2, 6), (101, 13), (13, 600)]:  # signs alone round to the largest whole numbers
        x, weight = torch.randn(tokens, depth), Int8Weight(torch.randn(35, depth))
        for each in (x, x.sign()):
            torch.testing.assert_close(F.linear(each, weight), each @ weight.floats().T, atol=0.01, rtol=0)
    for size, seed in product([1, 7, 4099], range(3)):
        logits = np.random.default_rng(size).normal(0, 4, size).astype(np.float32)
        ours_, plain = (each(logits, [], Sampling(), np.random.default_rng(seed)) for each in (reader.choose, choose))
        assert ours_ == plain


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_form_builds_without_warnings_and_equals_pytorch(form, serve):
    library, names = serve(form)
    assert library.beats_library() == (form.processor == "avx512_bf16")
    check_training(form.bf16, shapes=3 if form.is_arm or form.sanitized else len(SHAPES))
    if not form.bf16:
        check_large_products()
    check_writing()
    assert library.ran == names, "every kernel needs a check here"


@pytest.mark.parametrize(
    ("right", "wrong", "error", "words"),
    [
        ("log_of_2 = 0.69314718f", "log_of_2 = 0.69f", AssertionError, "norm"),
        ("*(const floats *)from;", "*(const floats *)from + 0 * from[LANES];", KernelDiedError, "buffer-overflow"),
        ("aligned(4), may_alias));\ntypedef int32", "may_alias));\ntypedef int32", KernelDiedError, "misaligned"),
    ],
    ids=["a wrong number", "one float too far", "an address taken to be aligned"],
)
def test_a_planted_mistake_is_found(right, wrong, error, words, serve):
    header = shutil.copytree(SOURCES, Path("planted")) / "vectors.h"
    header.write_text(header.read_text(encoding="utf-8").replace(right, wrong), encoding="utf-8")
    serve(Form("gcc", "sse2", None, sanitized=True), header.parent)
    with pytest.raises(error, match=words):
        check_training(False, shapes=1)
