"""The native kernels: equal to the plain model, built by either compiler, and safe to keep in a cache."""

import ctypes
import ctypes.util
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from book import ROOT
from readers import check_reader, ours
from safetensors.torch import load_file

import lmbook
from lmbook.fast import kernels, products, speed
from lmbook.fast.kernels import SOURCES, compile_kernels, compiler, load_kernels, native_command, with_threads
from lmbook.fast.speed import fast_loss
from lmbook.hardware.devices import Hardware
from lmbook.infer import native
from lmbook.infer.engine import make_reader
from lmbook.launch import doctor
from lmbook.model.gpt import GPT, GPTConfig
from lmbook.read.demo import demo_prose

IN_CI = os.environ.get("CI") == "true"
pytestmark = pytest.mark.skipif(compiler() is None and not IN_CI, reason="the kernels need gcc or clang")

FORWARD = {"add_norm", "attend", "swiglu", "cross_entropy"}
BACKWARD = {"add_norm_back", "attend_back", "swiglu_back"}
PRODUCTS = {"times", "summed_products"}
SHAPES = [
    {"rows": 1, "length": 3},
    {"rows": 3, "length": 33, "mlp_width": 80, "tied": False},
    {"rows": 2, "length": 64, "heads": 1, "width": 96},
    {"rows": 9, "length": 128, "heads": 1, "vocab_size": 2100},
    {"rows": 1, "length": 288, "heads": 5, "width": 320, "mlp_width": 288},
]


def need(program):
    if not shutil.which(program):
        (pytest.fail if IN_CI else pytest.skip)(f"{program} is not installed; .ci/run gets it")


def need_instructions(name):
    if not hasattr(torch.cpu, "get_capabilities"):
        pytest.skip("this PyTorch cannot list the CPU's instructions")
    if not torch.cpu.get_capabilities().get(name):
        pytest.skip(f"this CPU has no {name}")


def example(rows, length, heads=2, width=64, mlp_width=96, vocab_size=301, tied=True):
    torch.manual_seed(0)
    model = GPT(GPTConfig("modern", vocab_size, length, 2, heads, width, mlp_width, tied=tied))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    inputs, targets = torch.randint(vocab_size, (2, rows, length))
    targets[0, 1::3] = -100
    return model, inputs, targets, (torch.rand(rows, length, width) > 0.2) / 0.8


def outcome(loss_function, model, *batch, bf16=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = loss_function(model, *batch)
    return loss.detach(), *torch.autograd.grad(0.5 * loss, list(model.parameters()))


@pytest.fixture(scope="module")
def plain_outcomes():
    cases = [example(**shape) for shape in SHAPES]
    return [(case, outcome(GPT.loss, *case)) for case in cases]


@pytest.fixture
def check_library(plain_outcomes, ran, monkeypatch):
    """Compares one build's loss and gradients with the plain ones, on every shape."""

    def check(library, bf16):
        assert library
        monkeypatch.setattr(speed, "load_kernels", lambda bf16: library)
        # Our products are tested even where PyTorch's would be chosen.
        monkeypatch.setattr(speed, "_in_blocks", lambda x, n: bf16 and not any(size % 32 for size in (*x.shape, n)))
        monkeypatch.setattr(products, "_suits", lambda *_: not bf16)
        for shape, (case, expected) in zip(SHAPES, plain_outcomes, strict=True):
            ran.clear()
            for plain, fast in zip(expected, outcome(fast_loss, *case, bf16=bf16), strict=True):
                assert (plain - fast).norm() <= (0.06 if bf16 else 1e-4) * plain.norm(), shape
            in_blocks = set() if shape["length"] % 32 else PRODUCTS
            assert ran == FORWARD | BACKWARD | (in_blocks if bf16 else {"large_product"})

    return check


@pytest.mark.parametrize("bf16", [False, True])
def test_loss_and_gradients_equal_the_plain_ones(bf16, check_library):
    command = native_command(compiler())  # without bf16's instructions, they are spelt out
    check_library(load_kernels(bf16) or with_threads(compile_kernels(command, bf16, even_if_slow=True)), bf16)


def test_a_run_uses_the_kernels_unless_told_not_to_and_learns_the_same(ran):
    Path("text.txt").write_text(demo_prose()[:20_000], encoding="utf-8")
    options = {"layers": 1, "heads": 1, "width": 32, "block_size": 32, "batch_size": 4, "vocab_size": 280, "steps": 4}
    options |= {"device": "cpu", "precision": "fp32", "sample_every": 0, "keep": "last"}
    lmbook.train("text.txt", out="plain", kernels=False, **options)
    assert not ran
    lmbook.train("text.txt", out="fast", **options)
    assert ran >= FORWARD | BACKWARD
    plain, fast = (load_file(f"{run}/model/model.safetensors") for run in ("plain", "fast"))
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


def test_results_repeat_bit_for_bit_on_several_threads(ran):
    case, threads = example(rows=16, length=128), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = outcome(fast_loss, *case), outcome(fast_loss, *case)
    finally:
        torch.set_num_threads(threads)
    assert ran >= FORWARD | BACKWARD and all(map(torch.equal, first, second))
    assert ("large_product" in ran) == bool(load_kernels(False).beats_library())


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", ["layers.0.attention.q_norm.weight", "layers.1.mlp.up.weight", "embedding.weight"])
def test_a_nan_is_not_swallowed(name, bf16, ran):
    if bf16:
        need_instructions("avx512_bf16")
    model, *batch = example(rows=2, length=32)
    model.get_parameter(name).data.view(-1)[5] = torch.nan
    assert outcome(fast_loss, model, *batch, bf16=bf16)[0].isnan() and ran >= FORWARD


@pytest.mark.parametrize("part", ["norm", "layers.0.mlp", "layers.1.attention.q_norm"])
def test_the_fast_paths_follow_a_changed_model(part, ran):
    model, inputs, targets, _ = example(rows=2, length=32)
    model.set_submodule(part, torch.nn.Identity())
    assert fast_loss(model, inputs, targets) == model.loss(inputs, targets) and not ran
    logits = make_reader(model.eval())(dict(enumerate(inputs.tolist())))
    torch.testing.assert_close(torch.tensor(logits), model(inputs)[:, -1], atol=1e-4, rtol=1e-4)


def verdicts(device="cpu", precision="fp32"):
    return [verdict for _, verdict in doctor.describe_kernels(Hardware(torch.device(device), precision))]


def test_the_doctor_says_whether_they_are_in_use(monkeypatch):
    for verdict in verdicts():
        assert re.fullmatch(rf"in use: (gcc|clang) \d+, (AVX|SSE|NEON).*, {torch.get_num_threads()} threads?", verdict)
    assert all(verdict.startswith("not in use") for verdict in verdicts("cuda", "bf16"))
    monkeypatch.setattr(doctor, "load_kernels", lambda bf16, decoding=False: None if bf16 else load_kernels(False))
    training, writing = verdicts(precision="bf16")
    assert "--precision fp32" in training and writing.startswith("in use")
    monkeypatch.setenv("PATH", "")
    for system, remedy in [("Linux", "install gcc"), ("Darwin", "xcode-select --install"), ("Windows", "WSL")]:
        monkeypatch.setattr(platform, "system", lambda system=system: system)
        assert all("plain PyTorch" in verdict and remedy in verdict for verdict in verdicts())


# clang, and a Mac. Other processors are in test_kernel_forms.py.


@pytest.mark.parametrize("tools", ["installed", "missing", "removed"])
def test_a_mac_without_its_tools_is_not_made_to_offer_them(tools, tmp_path, monkeypatch):
    Path("installed/usr/bin").mkdir(parents=True)
    answer = "exit 2" if tools == "missing" else f"echo '{tmp_path / tools}'"
    for name, script in [("xcode-select", answer), ("clang", ": > dialog"), ("gcc", ": > dialog")]:
        Path(name).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert compiler() == (str(tmp_path / "clang") if tools == "installed" else None) and not Path("dialog").exists()


def test_a_machine_with_only_clang_trains_and_writes_with_its_build(check_library, monkeypatch):
    need("clang")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "gcc" else which(name))
    monkeypatch.setattr(kernels, "_compiled", functools.cache(kernels._compiled.__wrapped__))
    monkeypatch.setattr(kernels, "_native_kernels", functools.cache(kernels._native_kernels.__wrapped__))
    assert all(verdict.startswith("in use: clang") for verdict in verdicts())
    check_library(load_kernels(False), False)
    check_reader(native.native_reader(model := ours()), model, steps=3)


LOOP = """
#pragma omp for schedule({}) nowait
for (long turn = 0; turn < turns * {step}; turn += {step}) counts[{row} * turns + turn / {step}]++;
"""
SCHEDULES = ["static", "static, 1", "static, 4", "dynamic", "dynamic, 4", "guided"]


@pytest.fixture
def loops(tmp_path):
    """clang's build of a loop under each schedule, after one that notes which thread took each of three turns."""
    need("clang")
    shutil.copy(SOURCES / "threads.c", tmp_path)
    each = "".join(
        LOOP.format(schedule, row=row, step=step) for row, (schedule, step) in enumerate(product(SCHEDULES, (1, "two")))
    )
    Path("loops.c").write_text(
        "#include <pthread.h>\nvoid loops(long turns, long two, long *counts, pthread_t *threads) {\n"
        "#pragma omp parallel\n{\n#pragma omp for\n"
        f"for (long turn = 0; turn < 3; turn++) threads[turn] = pthread_self();{each}}}}}",
        encoding="utf-8",
    )
    return compile_kernels(native_command("clang"), False, tmp_path)


def test_clang_takes_every_turn_once_on_as_many_threads_as_pytorch_has(loops, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for threads, turns in product((1, 3), (0, 1, 2, 7, 1000)):
        torch.set_num_threads(threads)
        counts, names = torch.zeros(2 * len(SCHEDULES) * turns + 9, dtype=torch.long), torch.zeros(3, dtype=torch.long)
        kernels.call(with_threads(loops).loops, turns, 2, counts, names)
        assert (counts[:-9] == 1).all() and not counts[-9:].any() and len(names.unique()) == threads
    assert not hasattr(loops, "__kmpc_fork_call") and not hasattr(loops, "GOMP_parallel")  # it brings no OpenMP


def test_without_threads_to_share_there_are_no_kernels(loops, monkeypatch):
    monkeypatch.setattr(torch._C, "__file__", ctypes.util.find_library("m"))
    assert loops and with_threads(loops) is None


def test_the_c_is_formatted():
    need("clang-format")
    files = sorted((ROOT / "lmbook").rglob("*.[ch]"))
    result = subprocess.run(["clang-format", "--dry-run", "--Werror", *files], capture_output=True, text=True, input="")
    assert files and result.returncode == 0, result.stderr


# The cache, on a library that is quick to build.


@pytest.fixture(params=["as it is", "without /proc"])
def build(tmp_path, monkeypatch, request):
    if request.param == "without /proc":
        monkeypatch.setattr(kernels, "OPEN_FILES", tmp_path / "missing")
    Path("cache").mkdir(mode=0o755)
    monkeypatch.setenv("LMBOOK_CACHE_DIR", str(tmp_path / "cache"))
    Path("answer.h").write_text("#define ANSWER 42\n", encoding="utf-8")
    Path("answer.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER; }\n', encoding="utf-8")
    return lambda: compile_kernels([compiler()], False, tmp_path)


@pytest.fixture
def kept(build):
    """The file in which the library is kept."""
    assert build().answer() == 42
    (file,) = Path("cache").glob("*/*")
    return file


@pytest.fixture
def loaded(kept, monkeypatch):
    """The inode of each library that is loaded after `kept` was."""
    inodes, load = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda path: inodes.append(os.stat(path).st_ino) or load(path))
    return inodes


def test_a_library_is_built_once_and_again_after_an_edit(build, kept, loaded):
    first = kept.stat().st_ino
    assert build().answer() == 42 and loaded == [first]
    Path("answer.h").write_text("#define ANSWER 43\n", encoding="utf-8")
    assert build().answer() == 43


@pytest.mark.parametrize("damage", ["emptied", "cut short", "zeroed"])
def test_a_damaged_library_is_built_again(kept, damage):
    whole = kept.read_bytes()
    kept.unlink()  # this process has it mapped
    kept.write_bytes(
        {"emptied": b"", "cut short": whole[:4096], "zeroed": whole[:4096].ljust(len(whole), b"\0")}[damage]
    )
    program = (
        "from pathlib import Path; from lmbook.fast.kernels import compile_kernels, compiler; import sys;"
        "print(compile_kernels([compiler()], False, Path.cwd()).answer(), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "42 False\n"), result.stderr
    assert kept.read_bytes() == whole


@pytest.mark.parametrize("flaw", ["open to all", "open to the group", "a link", "another's folder", "another's file"])
def test_a_library_that_someone_else_could_have_written_is_not_loaded(build, kept, loaded, flaw):
    doubtful = kept.stat().st_ino
    if flaw.startswith("open"):
        kept.parent.chmod(0o707 if flaw == "open to all" else 0o770)
    elif flaw == "a link":
        kept.parent.symlink_to(kept.parent.rename("elsewhere").absolute())
    elif os.geteuid() == 0:
        os.chown(kept if flaw == "another's file" else kept.parent, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert build().answer() == 42 and loaded and doubtful not in loaded


@pytest.mark.parametrize("mode", [0o777, 0o1777])
def test_without_proc_nor_is_one_whose_folder_someone_else_could_swap(build, kept, loaded, mode):
    Path("cache").chmod(mode)
    assert build().answer() == 42
    assert (kept.stat().st_ino in loaded) == (kernels.OPEN_FILES.is_dir() or mode == 0o1777)


def test_a_cache_that_cannot_be_written_does_not_stop_the_kernels(build):
    Path("cache").rmdir()
    Path("cache").touch()  # a file, where a folder should be
    assert build().answer() == 42


def test_a_mistake_in_the_source_is_shown(build, capsys):
    Path("answer.h").write_text("#define ANSWER forty_two\n", encoding="utf-8")
    assert build() is None and "forty_two" in capsys.readouterr().err
