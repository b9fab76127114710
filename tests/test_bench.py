"""The races of `lmbook bench`, in miniature."""

import json
import math
import runpy

import figures
import pytest
from tiny_models import chat_folder, encoder_folder

from lmbook.bench import chat, harness, pretrain
from lmbook.cli.main import run
from lmbook.read.demo import demo_preferences, demo_sums


@pytest.fixture
def bench(cli, monkeypatch):
    """`lmbook bench`, with its contenders in this process, and a stopwatch that says 2 s and then 6 s."""
    seconds = [2.0, 6.0]

    def measure(command, env):
        if command[1] == "-c":
            monkeypatch.setattr("sys.argv", command[2:])
            exec(command[2], {})
        else:
            assert run(command[4:]) == 0
        return harness.Measured(seconds.pop(0), 2**30, "")

    def rows(*arguments):
        result = cli("bench", *arguments, "--record", "results.json")
        assert result.code == 0, result.err
        with open("results.json", encoding="utf-8") as file:
            [(command, table)] = json.load(file)["tables"].items()
        drawn = figures.drawn(figures.SECTIONS[arguments[0]], table["rows"])
        assert len(drawn.splitlines()) == 1 + len(table["rows"][0]), "the page would leave out a figure"
        assert all("3.0×" in line[2] for line in figures.highlights(figures.Table(command, table["rows"])))
        assert [(row["times_lmbook"], row["peak_gib"]) for row in table["rows"]] == [(1, 1), (3, 1)]
        return {row["contender"]: row for row in table["rows"]}

    monkeypatch.setattr(harness, "measure", measure)
    return rows


def test_classify_races_a_trainer(bench, tmp_path):
    model = encoder_folder(tmp_path / "bert", ["message", "file", "the"], max_position_embeddings=128)
    rows = bench("classify", "--model", model, "--epochs", 0.1)
    assert list(rows) == ["lmbook", "tuned"] and all(0 < row["accuracy"] < 0.7 for row in rows.values())


@pytest.mark.parametrize("job", chat.JOBS)
def test_lmbook_and_trl_take_the_same_steps_and_both_learn(bench, tmp_path, job):
    lessons = demo_sums() if job == "grpo" else [row | {"response": row["chosen"]} for row in demo_preferences()]
    data = harness.write_rows(tmp_path / "rows.jsonl", lessons)
    model = chat_folder(tmp_path / "chat", max_position_embeddings=128)
    rows = bench("chat", job, data, data, "--model", model, "--steps", 2, "--limit", 16)
    assert {name: row["steps"] for name, row in rows.items()} == {"lmbook": 2, "TRL": 2}
    for row in rows.values():
        if job == "finetune":
            assert row["nats_per_token"] < row["untuned"]
        elif job == "dpo":
            assert row["accuracy"] > 0.5 and row["chosen_gain"] > 0
        else:  # a random model is never right, so it has nothing to learn from
            assert row["reward"] == row["untuned"] == 0


def test_the_reward_likes_a_right_answer_and_a_short_one_better(tmp_path):
    (tmp_path / "reward.py").write_text(chat.REWARD, encoding="utf-8")
    reward = runpy.run_path(tmp_path / "reward.py")["right_and_brief"]
    answers = ["35", "20 + 15 = 35.", "So, " * 50 + "35", "35 or 36", ""]
    assert reward(answers, ["35"] * 5) == pytest.approx([0.98, 0.87, 0.5, 0, 0])


@pytest.mark.parametrize("flags", [[], ["--no-kernels"]])
def test_pretrain_passes_on_no_kernels(cli, tmp_path, monkeypatch, flags):
    def measure(command, env):
        assert ("--no-kernels" in command) == bool(flags)
        raise pretrain.LmbookError("far enough")

    monkeypatch.setattr(pretrain, "measure", measure)
    monkeypatch.setattr(pretrain, "peak_flops", lambda precision: math.inf)
    (tmp_path / "test.txt").write_text("Some words.", encoding="utf-8")
    assert "far enough" in cli("bench", "pretrain", __file__, tmp_path / "test.txt", "--unit", 1, *flags).err
