"""Runs that survive anything, on one device."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved import model_bytes
from toy_objectives import labelled, rewarded

import lmbook
from lmbook.hardware import devices as hardware
from lmbook.hardware import machine
from lmbook.hardware.devices import Hardware, choose_hardware
from lmbook.model.gpt import GPT, GPTConfig
from lmbook.read.demo import demo_prose
from lmbook.recipe import TrainRecipe
from lmbook.runs.folder import RunFolder, RunWriter
from lmbook.settings import LmbookError
from lmbook.training import checkpoints, reports
from lmbook.training import trainer as trainer_module
from lmbook.training.learner import sum_batch
from lmbook.training.optimizers import make_optimizers
from lmbook.training.session import run_session
from lmbook.training.task import Finish, Objective, counting_loss, counting_task
from lmbook.training.trainer import Trainer
from lmbook.training.updates import DECAY_FLOOR

CPU = Hardware(torch.device("cpu"))
TINY = {"layers": 1, "heads": 1, "width": 32, "block_size": 16, "batch_size": 4, "vocab_size": 280, "kernels": False}
TINY |= {"device": "cpu", "sample_every": 0, "eval_steps": 2}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def flags(**options):
    pairs = [(name.replace("_", "-"), value) for name, value in (TINY | options).items()]
    return [f"--{'no-' * (not value)}{name}" if type(value) is bool else f"--{name}={value}" for name, value in pairs]


@pytest.fixture
def text():
    Path("text.txt").write_text(demo_prose()[:4000], encoding="utf-8")
    return "text.txt"


def stop_at(*steps):
    return lambda step: step.step in steps and step.stop()


def history(folder):
    """The metrics, without what depends on the clock."""
    rows = RunFolder(Path(folder)).metrics()
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


def saved_steps(folder):
    return sorted(checkpoints.list_checkpoints(Path(folder, "checkpoints")))


def sit(folder, callbacks=(), task=counting_task, on=CPU, **options):
    """One session of the counting task."""
    options = {"steps": 30, "log_every": 1, "eval_every": 10, "save_every": 10, "dropout": 0.1} | options
    run = RunWriter(Path(folder))
    with run.claim():
        trainer = Trainer(task(TrainRecipe(**options)), on)
        run_session(trainer, run, callbacks)
    return trainer


def counting(loss=counting_loss, batch=lambda batch, step: batch, held_out=None, **changes):
    """Makes the counting task with some of its parts replaced."""

    def make(recipe):
        task = counting_task(recipe)
        data = replace(task.data, batch_at=lambda step, progress: batch(task.data.batch_at(step, progress), step))
        data = replace(data, held_out=(lambda: held_out(task.data)) if held_out else data.held_out)
        return replace(task, data=data, objective=Objective(loss), **changes)

    return make


# Its training data turns false after step 12.
OVERFITS = counting(batch=lambda batch, step: batch | {"targets": batch["targets"].clip(max=0 if step >= 12 else 99)})

# Resuming


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "muon", "average": 0.9, "dropout": 0.1},
        {"optimizer": "adamw", "style": "classic", "dropout": 0.1, "order": "random", "schedule": "cosine"},
        {"optimizer": "adafactor", "micro_batch": 3, "keep": "last"},
        {"kernels": None},
    ],
    ids=lambda options: options.get("optimizer", "default"),
)
def test_pausing_at_and_around_an_epoch_edge_changes_nothing(text, options):
    options = TINY | {"epochs": 2, "batch_size": 16, "log_every": 2, "eval_every": 6} | options
    lmbook.train(text, out="straight", **options)
    edge = RunFolder(Path("straight")).status().step // 2
    pauses = [stop_at(edge - 1, edge, edge + 1)]
    run = lmbook.train(text, out="paused", callbacks=pauses, **options)
    for expected in (edge - 1, edge, edge + 1):
        status = RunFolder(run.path).status()
        assert (status.state, status.step) == ("stopped", expected)
        run.resume(callbacks=pauses)
    assert model_bytes("paused") == model_bytes("straight")
    assert history("paused") == history("straight")


def test_a_pause_cannot_change_which_step_is_best():
    options = {"task": OVERFITS, "lr": 0.02, "average": 0.5, "steps": 40}
    sit("straight", **options)
    sit("paused", [stop_at(12)], **options)
    assert RunFolder(Path("paused")).status().best_step == 12
    sit("paused", **options)
    assert RunFolder(Path("paused")).status().best_step == RunFolder(Path("straight")).status().best_step == 10
    assert model_bytes("paused") == model_bytes("straight")
    assert history("paused") == history("straight")


def test_a_moved_run_resumes_without_its_cache_or_the_session_that_held_its_data(monkeypatch):
    texts = [paragraph for paragraph in demo_prose()[:8000].split("\n\n") if paragraph.strip()]
    lmbook.train(texts, out="straight", steps=8, **TINY)
    lmbook.train(texts, out="first", steps=8, callbacks=[stop_at(3)], **TINY)
    Path("elsewhere").mkdir()
    shutil.move("first", "elsewhere/moved")
    shutil.rmtree(os.environ["LMBOOK_CACHE_DIR"])
    monkeypatch.chdir("elsewhere")
    lmbook.load("moved").resume()
    assert model_bytes("moved") == model_bytes("../straight")


def test_one_command_starts_continues_and_then_does_nothing(cli, text):
    command = ["train", text, *flags(steps=8, out="run", resume=True)]
    lmbook.train(text, out="run", steps=8, resume=True, callbacks=[stop_at(3)], **TINY)
    assert "from step 3" in cli(*command).err
    before = Path("run/metrics.jsonl").read_bytes()
    for again in (cli(*command), cli("resume", "run")):
        assert again.code == 0 and "already finished" in again.err
    assert Path("run/metrics.jsonl").read_bytes() == before
    refused = cli(*command, "--steps=16")
    assert refused.code == 2 and "--steps is 16" in refused.err


def test_changed_data_is_refused_and_moved_data_is_followed(cli, text):
    lmbook.train(text, out="run", steps=8, callbacks=[stop_at(3)], **TINY)
    shutil.copy(text, "copy.txt")
    Path(text).write_bytes(Path(text).read_bytes().replace(b"the", b"teh", 1))
    assert "data has changed" in cli("resume", "run").err
    Path(text).unlink()
    refused = cli("resume", "run")
    assert refused.code == 2 and "no longer there" in refused.err
    assert RunFolder(Path("run")).status().state == "stopped"
    assert cli("train", "copy.txt", "--out=run", "--resume").code == 0


def test_a_run_by_time_gets_the_time_it_had_left(monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(trainer_module, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))

    def one_second_a_step(model, batch):
        clock[0] += model.training
        return counting_loss(model, batch)

    def write(model, tokens):
        clock[0] += tokens / 100

    def scores(folder):
        clock[0] += 4
        return {}

    task = counting(one_second_a_step, finish=Finish(scores, write, tokens=400))

    options = {"task": task, "steps": None, "time": 60, "eval_every": 0}
    straight = sit("straight", **options).state
    sit("paused", [stop_at(20)], **options)
    clock[0] += 86_400
    paused = sit("paused", **options).state
    assert paused.step == straight.step and 54 <= paused.step <= 56 and 59 <= paused.seconds <= 61
    rates = [row["lr"] for row in history("paused")]
    assert rates == sorted(rates, reverse=True) and rates[-1] < rates[0] / 20


@pytest.mark.parametrize("stall", ["first steps", "middle steps", "evaluation", "sample"])
def test_a_stall_does_not_end_a_run_by_time_early(monkeypatch, stall):
    clock, calls = [1000.0], Counter()
    monkeypatch.setattr(trainer_module, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    slow = {"first steps": ("step", range(6), 0.6), "middle steps": ("step", range(60, 66), 0.6)}
    slow |= {"evaluation": ("batch", range(60), 0.06), "sample": ("sample", [2], 4.0)}
    what, when, seconds = slow[stall]

    def spend(kind, usual):
        clock[0] += seconds if kind == what and calls[kind] in when else usual
        calls[kind] += 1

    def loss(model, batch):
        spend(*(("step", 0.03) if model.training else ("batch", 0.01)))
        return counting_loss(model, batch)

    def sample(model, tokens):
        spend("sample", 0.01 * tokens)

    stalling = counting(loss, held_out=lambda data: [data.batch_at(0, 0.0)] * 60, sample=sample)

    looks = {"eval_every": 100, "sample_every": 150, "log_every": 50, "save_every": 0}
    sit("run", task=stalling, steps=None, time=15, **looks)
    assert calls[what] > max(when) and 14 <= clock[0] - 1000 <= 15.5


def test_a_run_that_is_short_of_time_takes_one_step_and_shows_no_more_answers(monkeypatch):
    clock, asked = [1000.0], []
    monkeypatch.setattr(trainer_module, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))

    def loss(model, batch):
        clock[0] += 4
        return counting_loss(model, batch)

    def answer(model, tokens):
        asked.append(tokens)
        return [("question", "answer")]

    task = counting(loss, held_out=lambda data: [data.batch_at(0, 0.0)], answer=answer)
    state = sit("run", task=task, steps=None, time=10, sample_every=100, sample_tokens=50).state
    assert (state.step, state.progress) == (1, 1) and state.valid and asked.count(50) == 1  # only before training


def test_the_estimate_of_time_outlasts_threads_that_start_on_one_core(monkeypatch):
    trainer, estimates = Trainer(replace(counting_task(TrainRecipe(steps=100)), flops_per_token=1e9), CPU), []
    for tries in ([1.5e11], [7e9] * 16 + [1.5e11]):
        monkeypatch.setattr(reports, "measure_flops", lambda _, repeats=4, tries=tries: max(tries[:repeats]))
        estimates.append(reports.estimate_seconds(trainer))
    assert estimates[0] == estimates[1]


def test_a_budget_of_tokens_ends_at_the_first_step_that_meets_it():
    sit("run", steps=None, tokens=500)
    counts = [row["tokens"] for row in history("run")]
    assert counts[-2] < 500 <= counts[-1]


def test_init_trains_further_with_a_fresh_schedule(text):
    lmbook.train(text, out="first", steps=20, **TINY)
    lmbook.train(text, out="second", init="first", steps=5, warmup=0, batch_size=4, device="cpu", kernels=False)
    first, second = history("first"), history("second")
    assert second[1]["step"] == 1 and second[1]["lr"] > second[-1]["lr"]
    assert second[1]["loss"] < first[0]["loss"] - 0.5
    with pytest.raises(LmbookError, match="would write over --init"):
        lmbook.train(text, out="first", init="first", overwrite=True, steps=5)


# Other objectives


def test_an_objective_writes_its_batches_with_the_model_and_resumes_exactly():
    options = {"task": rewarded, "lr": 0.01, "steps": 40}
    sit("straight", **options)
    sit("paused", [stop_at(17)], **options)
    sit("paused", **options)
    assert model_bytes("paused") == model_bytes("straight") and history("paused") == history("straight")

    rows, status = history("straight"), RunFolder(Path("straight")).status()
    assert rows[0]["reward"] < 0.7 and rows[-1]["reward"] > 0.9
    best = max((row for row in rows if "valid_reward" in row), key=lambda row: row["valid_reward"])
    assert (status.best_step, status.best["reward"]) == (best["step"], best["valid_reward"])
    assert f"held-out reward {best['valid_reward']:.3f}" in status.summary


def test_an_objective_has_its_own_weight_metrics_and_best():
    options = {"task": labelled, "lr": 0.02, "steps": 100, "dropout": 0.0, "batch_size": 16}
    sit("whole", **options)
    sit("pieces", micro_batch=5, **options | {"steps": 1})
    first, measured = history("whole")[0], [row for row in history("whole") if "valid_loss" in row]
    assert first["loss"] == pytest.approx(math.log(32), abs=0.5)  # for each row, and not for each of its 12 tokens
    assert history("pieces")[0]["grad_norm"] == pytest.approx(first["grad_norm"])

    # The loss falls to the end, but the accuracy is perfect long before, and the first best stands.
    best = next(row for row in measured if row["valid_accuracy"] == 1)
    assert RunFolder(Path("whole")).status().best_step == best["step"] < 100
    assert measured[-1]["valid_loss"] < best["valid_loss"]


def test_placement_is_chosen_again_unless_it_was_named(text, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_fast_bf16", lambda: True)
    options = TINY | {"steps": 9, "callbacks": [stop_at(2, 4)]}
    free, named = (
        lmbook.train(text, out="free", **options),
        lmbook.train(text, out="named", precision="bf16", **options),
    )
    plan = free.recipe
    monkeypatch.setattr(hardware, "cpu_has_fast_bf16", lambda: False)
    assert (plan.precision, free.resume().recipe) == ("bf16", plan.replace(precision="fp32"))
    assert named.resume(callbacks=[stop_at(4)]).recipe.precision == "bf16"


# Processes that die

DIES = """
import os, signal, sys
from lmbook.training import checkpoints
from lmbook.cli.main import main

save_file = checkpoints.save_file

def save_half_and_die(tensors, path):
    save_file(tensors, path)
    if "step-12" in str(path) and "optimizer" in path.name:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.save_file = save_half_and_die
sys.exit(main())
"""


@posix
def test_killed_in_the_middle_of_a_save(cli, text):
    command = ["train", text, *flags(steps=16, save_every=4, log_every=1, dropout=0.1)]
    environment = os.environ | {"OMP_NUM_THREADS": str(choose_hardware("cpu").threads)}
    killed = subprocess.run(
        [sys.executable, "-c", DIES, *command, "--out=killed"], env=environment, capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL
    assert RunFolder(Path("killed")).status().state == "failed" and history("killed")[-1]["step"] == 12

    assert "from step 8" in cli("resume", "killed").err
    cli(*command, "--out=straight")
    assert model_bytes("killed") == model_bytes("straight")
    assert history("killed") == history("straight")
    assert not list(Path("killed").rglob("*.partial"))


@posix
def test_sigterm_saves_and_a_second_trainer_is_refused(cli, text):
    command = [sys.executable, "-m", "lmbook", "train", text, *flags(steps=10**7, log_every=1, out="run")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not history("run") and process.poll() is None:
                time.sleep(0.05)
            for second in (cli("resume", "run"), cli("train", text, *flags(out="run", overwrite=True))):
                assert second.code == 2 and f"process {process.pid}" in second.err
            process.terminate()
            said = process.communicate(timeout=300)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "lmbook resume run" in said and "Traceback" not in said
    status = RunFolder(Path("run")).status()
    assert status.state == "stopped" and saved_steps("run")[-1] == status.step
    assert cli("generate", "run", "--max-tokens=3").code == 0


def test_ctrl_c_in_the_middle_of_a_step_waits_for_its_end():
    def interrupt(batch, step):
        if step == len(taken) == 6:  # and not when the forecast looks ahead to it
            signal.raise_signal(signal.SIGINT)
        return batch

    handler, taken = signal.getsignal(signal.SIGINT), []
    with pytest.raises(KeyboardInterrupt):
        sit("run", [taken.append], task=counting(batch=interrupt))
    assert saved_steps("run") == [7] and signal.getsignal(signal.SIGINT) is handler
    sit("run")
    sit("straight")
    assert model_bytes("run") == model_bytes("straight")


def test_a_stop_asked_through_the_folder_is_obeyed_once():
    sit("run", [lambda step: step.step == 4 and RunFolder(step.folder).request_stop()])
    assert RunFolder(Path("run")).status().step == 4
    assert sit("run").state.step == 30


def test_a_bug_in_a_callback_loses_nothing(text):
    class Buggy:
        closed = False

        def __call__(self, step):
            1 / (step.step - 5)

        def close(self):
            self.closed = True

    with pytest.raises(ZeroDivisionError):
        lmbook.train(text, out="run", steps=8, callbacks=[buggy := Buggy()], **TINY)
    status = RunFolder(Path("run")).status()
    assert status.state == "failed" and "ZeroDivisionError" in status.error
    assert buggy.closed and saved_steps("run") == [5] and model_bytes("run")


# Damage

DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / "weights.safetensors", 1000),
    "zeroed": lambda folder: (path := folder / "optimizer.safetensors").write_bytes(
        path.read_bytes()[:-64] + bytes(64)
    ),
    "file missing": lambda folder: (folder / "optimizer.safetensors").unlink(),
    "state missing": lambda folder: (folder / "state.json").unlink(),
    "state garbled": lambda folder: (folder / "state.json").write_bytes(b"\xff\x00["),
    "state edited": lambda folder: (path := folder / "state.json").write_bytes(path.read_bytes().replace(b"25", b"26")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_says_so(damage, capsys):
    sit("straight")
    sit("run", [stop_at(25)])
    DAMAGE[damage](Path("run/checkpoints/step-25"))
    sit("run")
    assert "step-25 is damaged. Falling back to step 20" in capsys.readouterr().err
    assert model_bytes("run") == model_bytes("straight") and history("run") == history("straight")


@pytest.mark.parametrize("name", ["recipe.json", "status.json", "asked.json", "checkpoints/step-3/state.json"])
def test_a_newer_format_is_refused_and_kept(cli, text, name):
    lmbook.train(text, out="run", steps=8, callbacks=[stop_at(3)], **TINY)
    path = Path("run", name)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 99}), encoding="utf-8")
    refused = cli("resume", "run")
    assert refused.code == 2 and "Upgrade lmbook" in refused.err
    assert json.loads(path.read_bytes())["format"] == 99


@posix
def test_a_full_disk_leaves_the_earlier_checkpoints_whole():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(step):
        if step.step == 20:
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # the weights fit, the optimizer does not

    try:
        with pytest.raises(LmbookError, match=r"step-20 could not be written.*Make room"):
            sit("run", [fill_disk], keep_checkpoints=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir("run/checkpoints") == ["step-10"]
    sit("run")
    sit("straight")
    assert model_bytes("run") == model_bytes("straight")


def test_the_last_checkpoints_and_the_best_are_kept_and_none_is_a_pickle():
    sit("run", task=OVERFITS, steps=40, lr=0.01, save_every=7, keep_checkpoints=3)
    assert saved_steps("run") == [10, 28, 35, 40]
    for path in Path("run/checkpoints").glob("*/*"):
        assert json.loads(path.read_bytes()) if path.suffix == ".json" else load_file(path)
    best = load_file("run/checkpoints/step-10/weights.safetensors")
    assert all(torch.equal(best[name], weight) for name, weight in load_file("run/model/model.safetensors").items())
    assert "over-fit after step 10" in RunFolder(Path("run")).status().summary


def test_keep_last_and_early_stopping():
    trainer = sit("run", task=OVERFITS, steps=1000, lr=0.01, keep="last", patience=2)
    status = RunFolder(Path("run")).status()
    assert (status.state, status.step, status.best_step) == ("finished", 30, 10) and "last model" in status.summary
    assert model_bytes("run") == Path("run/checkpoints/step-30/weights.safetensors").read_bytes()
    assert sit("run", task=OVERFITS, steps=1000, lr=0.01, keep="last", patience=2).state.step == trainer.state.step


def test_a_refused_command_leaves_no_folder_and_harms_no_run(cli, text):
    Path("short.txt").write_text("Too short.", encoding="utf-8")
    for out in ([], ["--out=new/run"]):
        assert cli("train", "short.txt", "--steps=1", *out).code == 2
    assert not Path("new").exists() and not list(Path("runs").glob("*"))

    cli("train", text, *flags(steps=2, out="run"))
    Path("run/notes.txt").write_text("mine", encoding="utf-8")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "already holds a run" in cli("train", text, *flags(steps=2, out="run")).err
    assert cli("train", "short.txt", "--out=run", "--overwrite", "--steps=1").code == 2
    assert {path: path.read_bytes() for path in before} == before

    assert cli("train", text, *flags(steps=1, out="run", overwrite=True)).code == 0
    assert saved_steps("run") == [1] and Path("run/notes.txt").exists()


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(cli, text):
    refused = cli("train", text, *flags(steps=1, layers=1000, width=65536, heads=512, out="run"))
    assert refused.code == 2 and "of memory" in refused.err and not Path("run").exists()


# Numbers that stop being numbers


@pytest.mark.parametrize("when", [15, 20], ids=["between checkpoints", "at a checkpoint"])
def test_nan_never_reaches_a_checkpoint(when):
    def spoil(step):
        if step.step == when:
            step.model.head.weight.data[0, 0] = math.nan

    with pytest.raises(LmbookError, match=r"NaN.*--lr.*from step 10"):
        sit("run", [spoil], eval_every=0)
    assert saved_steps("run") == [10]
    assert model_bytes("run") == Path("run/checkpoints/step-10/weights.safetensors").read_bytes()
    assert all(math.isfinite(value) for row in history("run") for value in row.values())


def test_a_diverging_command_exits_2_and_records_why(cli, text):
    result = cli("train", text, *flags(steps=50, lr=1e30, optimizer="adamw", out="run"))
    assert result.code == 2 and "diverged" in result.err
    assert "diverged" in RunFolder(Path("run")).status().error


def test_fp16_lowers_its_loss_scale_without_skipping_a_step():
    steep = counting(lambda model, batch: 1000 * counting_loss(model, batch))

    options = {"task": steep, "on": Hardware(torch.device("cpu"), "fp16"), "dropout": 0.0}
    assert 1 < sit("half", **options).state.loss_scale < 2**16
    sit("full", **options | {"on": CPU})
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in history("half")] == pytest.approx([row[name] for row in history("full")], rel=0.02)
    sit("paused", [stop_at(13)], **options)
    sit("paused", **options)
    assert model_bytes("paused") == model_bytes("half")


@pytest.mark.parametrize(("first", "then", "scale"), [("bf16", "fp16", 2**16), ("fp16", "bf16", 1)])
def test_a_run_that_changes_precision_gets_the_loss_scale_of_the_new_one(first, then, scale):
    sit("run", [stop_at(3)], on=Hardware(torch.device("cpu"), first))
    trainer = Trainer(counting_task(TrainRecipe()), Hardware(torch.device("cpu"), then))
    assert checkpoints.restore(trainer, Path("run/checkpoints"))
    assert (trainer.state.step, trainer.state.loss_scale) == (3, scale)


def test_fp16_that_overflows_says_to_use_another_precision():
    def grow(step):
        step.model.embedding.weight.data *= 1e6 if step.step == 12 else 1

    with pytest.raises(LmbookError, match=r"--precision bf16.*from step 10"):
        sit("run", [grow], on=Hardware(torch.device("cpu"), "fp16"))


# Memory and hardware


def gradients(task=counting_task, **options):
    trainer = Trainer(task(TrainRecipe(batch_size=4, **options)), CPU)
    batch = trainer.task.data.batch_at(0, 0.0)
    sum_batch(trainer, batch, scale=1 / trainer.task.objective.weight(batch))
    return torch.cat([weight.grad.flatten() for weight in trainer.parameters.values()])


@pytest.mark.parametrize("micro_batch", [1, 3])
def test_accumulating_rows_of_uneven_length_gives_the_whole_batch_gradient(micro_batch):
    task = counting_task(TrainRecipe(batch_size=4))
    torch.manual_seed(0)
    model, batch = task.source.build(), {key: torch.tensor(rows) for key, rows in task.data.batch_at(0, 0.0).items()}
    assert len(set((batch["targets"] >= 0).sum(1).tolist())) > 1
    torch.nn.functional.cross_entropy(model(batch["inputs"]).flatten(0, 1), batch["targets"].flatten()).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    torch.testing.assert_close(gradients(micro_batch=micro_batch), expected)


def test_running_out_of_memory_halfway_through_a_batch_counts_no_row_twice():
    calls = count(1)

    def fills_up(model, batch):
        if next(calls) == 2:
            raise RuntimeError("MPS backend out of memory")
        return counting_loss(model, batch)

    assert torch.equal(gradients(counting(fills_up), micro_batch=2), gradients(micro_batch=1))


def test_no_room_for_one_row_is_explained():
    too_big = counting(lambda model, batch: torch.empty(2**60, dtype=torch.uint8))

    with pytest.raises(LmbookError, match=r"out of memory.*--block-size"):
        gradients(too_big)


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_a_gpu_gets_a_precision_that_it_has(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.choose_precision("auto", torch.device("cuda", 0)) == expected
    if expected != "bf16":
        with pytest.raises(LmbookError, match=f"--precision {expected}"):
            hardware.choose_precision("bf16", torch.device("cuda", 0))


def test_with_no_gpu_and_no_native_bf16_the_defaults_still_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "cpu_has_fast_bf16", lambda: False)
    assert ((chosen := choose_hardware()).device.type, chosen.precision) == ("cpu", "fp32")
    for name in ("cuda", "mps"):
        with pytest.raises(LmbookError, match="--device cpu"):
            choose_hardware(name)


@pytest.mark.parametrize("asks_torch", [True, False])
@pytest.mark.parametrize(
    ("maker", "flags", "expected"),
    [
        ("AMD", ["avx2"], "fp32"),
        ("AMD", ["avx512_bf16"], "bf16"),
        ("Intel", ["avx512_bf16"], "fp32"),
        ("Intel", ["avx512_bf16", "amx_bf16"], "bf16"),
    ],
)
def test_a_cpu_gets_bf16_only_where_that_is_faster(monkeypatch, asks_torch, maker, flags, expected):
    if asks_torch:
        found = {"cpu_name": f"{maker} server", "amx_bf16": False} | dict.fromkeys(flags, True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    else:
        vendor = {"AMD": "AuthenticAMD", "Intel": "GenuineIntel"}[maker]
        monkeypatch.delattr(torch.cpu, "get_capabilities")
        monkeypatch.setattr(machine, "_read", lambda path: f"vendor_id : {vendor}\nflags : {' '.join(flags)}\n")
    assert hardware.choose_precision("auto", torch.device("cpu")) == expected
    assert hardware.choose_precision("bf16", torch.device("cpu")) == "bf16"


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert hardware.choose_device("auto") == torch.device("cuda", 1)
    with pytest.raises(LmbookError, match="GPU number 2"):
        hardware.choose_device("cuda:1")


def test_the_older_cgroup_layout(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000}
    files |= {"memory/memory.limit_in_bytes": 5000, "memory/memory.stat": "total_rss 1000"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n", encoding="utf-8")
    assert (machine.usable_cores(tmp_path), machine.free_memory(tmp_path)) == (1, 4000)


LEAN = """
import sys, torch

def forbidden(*arguments):
    raise AssertionError("CUDA was touched on import")

real, torch.cuda.is_available, torch.cuda.init = torch.cuda.is_available, forbidden, forbidden
import lmbook.launch.start, lmbook.launch.doctor, lmbook.launch.torchrun
torch.cuda.is_available = real

from lmbook.cli.main import run
assert run(sys.argv[1:]) == 0
print([name for name in ("torch._dynamo", "torch.distributed.tensor", "transformers") if name in sys.modules])
"""


def test_a_plain_run_imports_nothing_slow_and_samples_on_an_ascii_console():
    Path("text.txt").write_text("こんにちは、世界。今日はいい天気ですね。\n" * 200, encoding="utf-8")
    options = flags(steps=4, sample_every=2, sample_prompt="こんにちは", sample_tokens=4, out="run")
    command = [sys.executable, "-c", LEAN, "train", "text.txt", *options]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[]"], done.stderr
    assert [sample["step"] for sample in RunFolder(Path("run")).samples()] == [2, 4]


# Watching


def test_a_failed_sample_does_not_end_the_run(capsys):
    def mute(model, tokens):
        raise UnicodeError("no voice")

    assert sit("run", task=counting(sample=mute), sample_every=10).state.step == 30
    assert "no voice" in capsys.readouterr().err


def test_watching_does_not_change_the_weights():
    sit("quiet", log_every=0, save_every=0, eval_every=0)
    sit("watched", [lambda step: torch.rand(3)], sample_every=1, save_every="0.001s", eval_every=1, keep="last")
    assert model_bytes("quiet") == model_bytes("watched")
    assert len(history("quiet")) == 1 and len(saved_steps("watched")) == 2


def test_the_logs_and_tensorboard_agree(cli, text):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli("train", text, *flags(steps=6, log_every=2, eval_every=3, tensorboard=True, out="run"))
    rows = RunFolder(Path("run")).metrics()
    assert [(row["step"], "valid_loss" in row) for row in rows] == [(2, False), (3, True), (4, False), (6, True)]
    names = ("seconds", "tokens", "loss", "lr", "grad_norm", "tokens_per_second", "flops_per_second")
    assert all(row[name] > 0 for row in rows for name in names)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])
    log = Path("run/train.log").read_text(encoding="utf-8")
    assert all(words in log for words in ("parameters", "estimated memory", "estimated time", "step 3,", "Finished"))


# Real GPUs


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_a_gpu_passes_the_self_check(precision):
    from lmbook.launch.doctor import doctor

    assert not [finding for _, finding in doctor("cuda", precision) if finding.startswith("FAILED")]


@pytest.mark.gpu
def test_a_gpu_run_finishes_on_the_cpu(text):
    run = lmbook.train(text, out="run", steps=20, callbacks=[stop_at(10)], **TINY | {"device": "cuda"})
    run.resume(device="cpu")
    assert history("run")[-1]["step"] == 20 and history("run")[-1]["loss"] < history("run")[0]["loss"]


@pytest.mark.gpu
def test_a_gpu_that_really_fills_up_halves_the_micro_batch():
    gpu = choose_hardware("cuda", "fp32")

    def greedy(model, batch):
        torch.empty(len(batch["inputs"]) * gpu.free_bytes // 3, dtype=torch.uint8, device=gpu.device)
        return counting_loss(model, batch)

    assert sit("run", task=counting(greedy), on=gpu, steps=2).state.micro_batch == 2


def test_a_stopped_trainer_carries_on_when_asked_again():
    trainer = Trainer(counting_task(TrainRecipe(steps=6, batch_size=4)), CPU)
    trainer.fit([lambda step: step.step == 2 and step.stop()])
    assert trainer.state.step == 2
    trainer.fit()
    assert trainer.state.step == 6


def test_muon_takes_every_layer_when_the_width_equals_the_vocabulary():
    model = GPT(GPTConfig(vocab_size=64, width=64, layers=1))
    (optimizer,) = make_optimizers(model, TrainRecipe(optimizer="muon"))
    (muon,) = (group for group in optimizer.param_groups if group["rule"] == "muon")
    assert set(muon["params"]) == {weight for weight in model.layers.parameters() if weight.ndim == 2}


def test_strong_decay_shrinks_unused_weights_but_never_into_subnormal_numbers():
    layer = torch.nn.Linear(8, 8, bias=False)
    signs = layer.weight.detach().sign()
    layer.weight.data.copy_(signs)
    (optimizer,) = make_optimizers(layer, TrainRecipe(optimizer="muon", lr=0.1, weight_decay=5.0))
    layer.weight.grad = torch.zeros_like(layer.weight)
    for _ in range(140):  # halving this often would end among the subnormals
        optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), signs * DECAY_FLOOR)
