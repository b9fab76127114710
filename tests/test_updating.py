"""Going on from a run: its earlier rows are mixed in, judged apart, and never lost unseen."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved import model_bytes
from tiny_models import chat_folder, gpt_folder, stand_in, stock_folder

import lmbook
from lmbook.data.pairs import Pairs
from lmbook.read.demo import demo_prose
from lmbook.read.gathering import gather_for
from lmbook.recipe import Seq2SeqRecipe
from lmbook.runs.folder import RunFolder
from lmbook.tasks.updating import gather_update

OLD = {f"item {n}": f"Item {n}" for n in range(60)}
BRIEF = {"steps": 2, "sample_every": 0, "precision": "fp32"}
QUICK = BRIEF | {"eval_pairs": 0}
PAUSE = [lambda step: step.stop()]


def write(path, rows):
    rows = rows.items() if isinstance(rows, dict) else rows
    Path(path).write_text("".join(json.dumps({"source": a, "target": b}) + "\n" for a, b in rows), encoding="utf-8")
    return str(Path(path).absolute())


def rows_for(*data, **options):
    """The new, the earlier and the held-out pairs of a run with these options, and what it says of them."""
    recipe = Seq2SeqRecipe(data=[str(Path(name).absolute()) for name in data], **options)
    _, train, held = gather_update(recipe, partial(gather_for, pairs_only=True))
    parts = train.take(train.files >= 0), train.take(train.files < 0), held
    return *({*Pairs([part])} for part in parts), train.earlier


def first_run(**options):
    """The run `one`, on old.jsonl, with the rows that it trained on and those that it held out."""
    stand_in("t5", "item Item 0123456789")
    lmbook.seq2seq(write("old.jsonl", OLD), model="t5", out="one", **QUICK | options)
    train, _, held, _ = rows_for("old.jsonl", **options)
    return train, held


def test_a_chain_of_updates_keeps_what_was_held_out_and_what_was_corrected():
    train, held = first_run(seed=3)
    wrong, unseen, missed = min(train), min(held), max(held)
    fixes = {wrong.source: "Mended", unseen.source: "Mended too", missed.source: missed.target, "other": "Other"}
    new, earlier, kept, said = rows_for(write("fixes.jsonl", fixes), model="one/model")
    assert (new, earlier, kept) == ({*fixes.items()}, train - {wrong}, held - {unseen, missed})
    assert "2 are replaced" in said.remark and not said.unchecked

    lmbook.seq2seq([{"source": a, "target": b} for a, b in fixes.items()], model="one", out="two", **QUICK)
    shutil.rmtree("one")
    Path("two").rename("moved")
    last = rows_for(write("more.jsonl", {"other": "Another"}), model="moved")
    assert last[:3] == ({("other", "Another")}, earlier | new - {("other", "Other")}, kept) and not last[3].unchecked
    assert rows_for("more.jsonl", model="moved", replay=False) == ({("other", "Another")}, set(), set(), None)


def test_earlier_files_that_were_edited_moved_or_lost():
    train, held = first_run()
    wrong, fixes = min(train), write("fixes.jsonl", {"other": "Other"})
    again = rows_for("old.jsonl", model="one", seed=9)
    assert again[:3] == (train, set(), held)

    write("old.jsonl", dict(reversed(OLD.items())) | {wrong.source: "Mended"})
    *rows, said = rows_for("old.jsonl", model="one")
    assert rows == [{(wrong.source, "Mended")}, train - {wrong}, held] and not said.unchecked
    *rows, said = rows_for(fixes, model="one")
    assert rows[1:] == [train - {wrong}, held] and said.unchecked.startswith("1 of the earlier rows")
    assert "old.jsonl has changed" in said.unchecked

    Path("old.jsonl").unlink()
    *rows, said = rows_for(write("elsewhere.jsonl", OLD), fixes, model="one")
    assert rows == [{("other", "Other")}, train, held] and not said.unchecked
    shutil.copytree("one/model", "bare")
    for model, cause in {"one": "old.jsonl cannot be read now", "bare": "not inside its run folder"}.items():
        summary = RunFolder(lmbook.seq2seq(fixes, model=model, **QUICK).path).status().summary
        assert cause in summary and "is not checked" in summary and "New rows, trained on" in summary


def test_a_run_without_a_ledger_is_split_again():
    train, held = first_run(seed=5)
    Path("one/row-hashes.bin").unlink()
    assert rows_for(write("fixes.jsonl", {"other": "Other"}), model="one")[1:3] == (train, held)


def test_the_later_file_wins_but_one_file_may_hold_several_targets(cli):
    jokes = [("a joke", f"Joke {n}") for n in range(6)]
    write("a.jsonl", [("big", "grand"), ("big", "gros"), ("red", "vert"), *jokes])
    write("b.jsonl", [("red", "rouge"), ("red", "roux"), ("a joke", "Another")])
    new = rows_for("a.jsonl", "b.jsonl")[0]
    assert len(new) == 11 and ("red", "vert") not in new
    assert "another target in a later file are left out (1)" in cli("inspect", "a.jsonl", "b.jsonl").out
    assert len(rows_for("a.jsonl", "b.jsonl", replay=False)[0]) == len(rows_for("*.jsonl")[0]) == 12


def test_many_new_rows_have_some_held_out_and_the_users_own_stay_out():
    train, held = first_run()
    many = {f"thing {n}": "Thing" for n in range(1200)} | {pair.source: "Mended" for pair in train}
    new, earlier, kept, _ = rows_for(write("many.jsonl", many), model="one")
    assert not earlier and kept > held and not any(pair.target == "Mended" for pair in kept - held) and not new & kept
    own = write("valid.jsonl", [min(train)])
    assert min(train) not in rows_for(write("fixes.jsonl", {"other": "Other"}), model="one", valid=own)[1]


def test_corrections_are_learnt_and_the_rest_is_not_forgotten():
    words = ["red", "blue", "green", "pink", "gold", "grey", "teal", "plum", "rose", "lime", "sand", "mint"]
    old, fixes = {word: word.upper() for word in words}, {"red": "CRIMSON", "navy": "DARK"}
    lmbook.seq2seq(write("old.jsonl", old), model="scratch", width=32, layers=1, out="one", **QUICK | {"steps": 80})
    options = {"model": "one", "steps": 50, "lr": 0.02, "relative_lr": True, "sample_every": 0}
    run = lmbook.seq2seq(write("fixes.jsonl", fixes), **options)
    assert run.generate([*(old | fixes)]) == [*(old | fixes).values()]
    scores = {title: (each.before, each.after) for title, each in RunFolder(run.path).status().update.items()}
    assert scores == {"Earlier rows, trained on": (1, 1), "New rows, trained on": (0, 1)}
    assert "New rows, trained on" in (run.path / "model/README.md").read_text(encoding="utf-8")
    alone = lmbook.seq2seq("fixes.jsonl", replay=False, **options)
    assert alone.generate(words[1:]) != [*old.values()][1:]


@pytest.mark.parametrize("options", [{}, {"lora": True}, {"replay": False, "keep": "best", "valid": "old.jsonl"}])
def test_an_update_that_ends_worse_leaves_the_model_as_it_was(options):
    lmbook.finetune(write("old.jsonl", OLD), model=chat_folder(Path("base")), out="one", **BRIEF)
    options = BRIEF | options | {"model": "one", "lr": 0.9, "warmup": 0}
    run = lmbook.finetune(write("fixes.jsonl", {"item 1": "Mended"}), **options)
    assert RunFolder(run.path).status().best_step == 0 and "unchanged" in RunFolder(run.path).status().summary
    torch.testing.assert_close(*(load_file(Path(each, "model/model.safetensors")) for each in ("one", run.path)))


def test_an_update_resumes_exactly_and_not_on_other_earlier_rows(cli):
    first_run()
    options = QUICK | {"model": "one", "steps": 4, "keep": "last"}
    lmbook.seq2seq(write("fixes.jsonl", {"item 1": "Mended"}), out="straight", **options)
    lmbook.seq2seq("fixes.jsonl", out="paused", callbacks=PAUSE, **options)
    Path("old.jsonl").rename("away.jsonl")
    refusal = cli("resume", "paused")
    assert refusal.code == 2 and "runs before it" in refusal.err
    lmbook.seq2seq("fixes.jsonl", out="without", **options)
    lmbook.seq2seq("fixes.jsonl", out="paused-without", callbacks=PAUSE, **options)
    Path("away.jsonl").rename("old.jsonl")
    assert cli("resume", "paused").code == cli("resume", "paused-without").code == 0
    assert model_bytes("paused") == model_bytes("straight") != model_bytes("without") == model_bytes("paused-without")


def test_chats_keep_their_own_system_prompt_and_rows_that_were_too_long_stay_out(capsys):
    rows = OLD | {"word " * 100: "Long"}
    lmbook.finetune(
        write("old.jsonl", rows), model=chat_folder(Path("base")), out="one", system="A", skip_long=True, **BRIEF
    )
    fixes = write("fixes.jsonl", {"item 1": "Mended"})
    for system, replaced in {None: 1, "B": 0}.items():
        summary = RunFolder(lmbook.finetune(fixes, model="one", system=system, **BRIEF).path).status().summary
        assert f"and {replaced} are replaced" in capsys.readouterr().err and "not checked" not in summary


def test_running_text_is_mixed_in_and_other_kinds_are_not(cli):
    for number, name in enumerate(["a.txt", "b.txt"]):
        Path(name).write_text(demo_prose()[number * 12_000 :][:12_000], encoding="utf-8")
    options = BRIEF | {"batch_size": 4, "keep": "last"}
    first = lmbook.finetune("a.txt", model=stock_folder(Path("base")), out="one", **options)
    second = lmbook.finetune("b.txt", model="one", out="two", **options)
    assert RunFolder("two").status().update.keys() == {"Earlier text, held out", "New text, held out"}
    assert second.metrics[0]["valid_earlier_loss"] == pytest.approx(first.metrics[-1]["valid_loss"], rel=1e-4)
    lmbook.finetune("b.txt", model="one", out="alone", replay=False, **options)
    Path("a.txt").rename("moved.txt")
    lmbook.finetune(["moved.txt", "b.txt"], model="one", out="named", callbacks=PAUSE, **options)
    assert cli("resume", "named").code == 0 and model_bytes("named") == model_bytes("two") != model_bytes("alone")

    def summary(data, model):
        return RunFolder(lmbook.finetune(data, model=model, **options).path).status().summary

    assert "a.txt cannot be read now" in summary("b.txt", "one")
    assert "of another kind" in summary(write("rows.jsonl", OLD), "one")
    assert "it was for `lmbook train`" in summary("b.txt", gpt_folder(Path("trained")))
