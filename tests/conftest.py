"""Every test gets a working folder, a runs folder and a cache of its own."""

import gc
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hub_server import hub  # noqa: F401  (a fixture)
from hypothesis import settings

from lmbook.fast.kernels import load_kernels

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Much of a test's time is Python starting up, here and in every process that the test starts.
gc.set_threshold(100_000)
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def new_cache(tmp_path_factory, pytestconfig):
    """Makes a cache that holds only compiled kernels. Their names are hashes of their source, so all can share them."""
    store = getattr(pytestconfig, "cache", None)
    compiled = store.mkdir("compiled") if store else tmp_path_factory.mktemp("compiled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMBOOK_CACHE_DIR", str(compiled))
        load_kernels(bf16=False)
        load_kernels(bf16=True)
        load_kernels(bf16=False, decoding=True)

    def make():  # copies, since the kernels' folder may not be a link
        folder = tmp_path_factory.mktemp("cache")
        return shutil.copytree(compiled, folder, ignore=shutil.ignore_patterns("*.partial"), dirs_exist_ok=True)

    return make


@pytest.fixture(scope="session", autouse=True)
def shared_folders(tmp_path_factory, new_cache):
    """Keeps fixtures that outlive one test out of the user's own folders too."""
    with pytest.MonkeyPatch.context() as patch:
        for key in [key for key in os.environ if key.startswith("LMBOOK_")]:
            patch.delenv(key)
        patch.setenv("LMBOOK_RUNS_DIR", str(tmp_path_factory.mktemp("runs")))
        patch.setenv("LMBOOK_CACHE_DIR", str(new_cache()))
        yield


@pytest.fixture(autouse=True)
def own_folders(tmp_path, new_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMBOOK_RUNS_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("LMBOOK_CACHE_DIR", str(new_cache()))


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""
    from lmbook.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels for training that have been called."""
    from lmbook.fast import head, kernels, llama, products, speed

    names = set()

    def call(kernel, *arguments):
        names.add(kernel.__name__)
        kernels.call(kernel, *arguments)

    for module in (speed, llama, head, products):
        monkeypatch.setattr(module, "call", call)
    return names


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return (os.cpu_count() or 1) + 1  # at any moment some test is only waiting, for a kernel, a server or a rank


def pytest_collection_finish():
    gc.freeze()  # what is imported by now stays, so no collection need walk it again
