"""`lmbook dpo` descends DPO's loss against the starting model, however a run is cut up, stopped or fed."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from saved import jsonl, weights
from tiny_models import chat_folder, stock_folder

import lmbook
from lmbook.hardware.devices import choose_hardware
from lmbook.read.demo import demo_preferences
from lmbook.recipe import DpoRecipe
from lmbook.tasks import dpo
from lmbook.tasks.margins import dpo_values
from lmbook.training.learner import find_gradients
from lmbook.training.trainer import Trainer

ROWS = demo_preferences()
# These answers begin alike, and two of the pairs have one prompt.
ALIKE = [
    {"prompt": "Name a colour.", "chosen": "It is red.", "rejected": "It is rude to ask."},
    {"prompt": "Name a colour.", "chosen": "It is red.", "rejected": "No."},
    {"prompt": "Count.", "chosen": "One, two, three.", "rejected": "One, two"},
]
QUICK = {"precision": "fp32", "device": "cpu", "sample_every": 0, "batch_size": 4}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("base"), max_position_embeddings=96)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    return lmbook.dpo(ROWS[:48], valid=ROWS[48:68], model=base, out=tmp_path_factory.mktemp("tuned"), **QUICK)


def trainer_for(rows, model, **options):
    hardware = choose_hardware("cpu", "fp32")
    recipe = DpoRecipe(data=jsonl(rows), model=model, valid_fraction=0, **QUICK | options)
    return Trainer(dpo.make_task(recipe, hardware), hardware)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@torch.no_grad()
def stock_logprobs(folder, rows):
    """(rows, 2), by transformers alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)

    def logprob(prompt, answer):
        asked = words.apply_chat_template([user(prompt)], add_generation_prompt=True)["input_ids"]
        said = words(answer + words.eos_token)["input_ids"]
        logits = model(torch.tensor([asked + said[:-1]])).logits[0, -len(said) :]
        return logits.log_softmax(-1)[range(len(said)), said].sum()

    return torch.tensor([[logprob(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in rows])


def test_the_loss_and_its_gradient_by_hand():
    # The first pair's margin is ln(3) / beta, so its sigmoid is 3/4. The second's is the opposite, and the third ties.
    gap = 2 * math.log(3)
    logprobs = torch.tensor([[-4.0, -6 - gap], [-6.0, -9 + gap], [-2.0, -3.0]], requires_grad=True)
    reference = torch.tensor([[-5.0, -7.0], [-5.0, -8.0], [-2.0, -3.0]])
    values = dpo_values(logprobs, reference, torch.tensor([2, 3, 4]), beta=0.5, sft_weight=0.2)
    assert values["loss"].tolist() == pytest.approx([math.log(4 / 3) + 0.4, math.log(4) + 0.4, math.log(2) + 0.1])
    assert values["margin"].tolist() == pytest.approx([gap, -gap, 0])
    assert (values["accuracy"].tolist(), values["chosen_gain"].tolist()) == ([1, 0, 0.5], [1, -1, 0])
    values["loss"].sum().backward()
    by_hand = [[-1 / 8 - 0.2 / 2, 1 / 8], [-3 / 8 - 0.2 / 3, 3 / 8], [-1 / 4 - 0.2 / 4, 1 / 4]]
    torch.testing.assert_close(logprobs.grad, torch.tensor(by_hand))


def test_the_loss_and_gradient_are_those_of_trl(base):
    import trl
    from datasets import Dataset

    rows = ALIKE + ROWS[:3]
    ours = trainer_for(rows, base, batch_size=6, micro_batch=4, sft_weight=0, beta=0.3, steps=1)
    ours.task.prepare(ours)
    assert "tree_ids" in ours.task.objective.lay_out(ours.next_batch()) and ours.next_batch()["shared"].any()

    chats = [
        {"prompt": [user(row["prompt"])]} | {side: [assistant(row[side])] for side in ("chosen", "rejected")}
        for row in rows
    ]
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    config = trl.DPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    theirs = trl.DPOTrainer(model, reference, args=config, train_dataset=Dataset.from_list(chats))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # both move away from the reference, in the same way
        for name, weight in model.named_parameters():
            ours.parameters[name].copy_(weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.02))
    loss = theirs.compute_loss(model, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()

    means, _ = find_gradients(ours, ours.next_batch())
    assert means["loss"] == pytest.approx(loss.item(), rel=1e-4) and abs(loss.item() - math.log(2)) > 0.02
    for name, weight in model.named_parameters():
        torch.testing.assert_close(ours.parameters[name].grad, weight.grad, rtol=1e-3, atol=1e-4)


def test_the_scores_are_those_of_the_saved_model_and_the_chosen_answers_gain(base, tuned, cli):
    now, before = (stock_logprobs(folder, ROWS[48:68]) for folder in (tuned.path / "model", base))
    chosen, rejected = (now - before).T
    expected = {"accuracy": (chosen > rejected).double(), "margin": chosen - rejected, "chosen_gain": chosen}
    expected = {name: values.mean().item() for name, values in expected.items()}
    assert expected["accuracy"] > 0.8 and expected["chosen_gain"] > 0
    scores = json.loads(cli("evaluate", tuned.path, jsonl(ROWS[48:68]), "--json").out)
    for reported in (scores, tuned.status.best):
        assert {name: reported[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert "better: accuracy went from 50.0%" in tuned.status.summary

    alone = lmbook.load(base).evaluate(ROWS[48:68])  # it has no reference
    assert alone["accuracy"] == (before[:, 0] > before[:, 1]).double().mean() and "margin" not in alone
    first, second = map(json.loads, cli("evaluate", tuned.path, base, "rows.jsonl", "--json").out.splitlines())
    assert (first["accuracy"], second["accuracy"], second["margin"]) == (scores["accuracy"], 0.5, 0)


@pytest.fixture
def scored(monkeypatch):
    """The numbers of the pairs whose reference is computed."""
    numbers, measure = [], dpo.measure_rows
    monkeypatch.setattr(dpo, "measure_rows", lambda *args: numbers.extend(args[1]["pairs"]) or measure(*args))
    return numbers


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_keeps_its_reference_and_ends_on_the_same_weights(base, scored, lora):
    options = {"model": base, "valid": ROWS[12:15], "steps": 7, "lora": lora, **QUICK}
    straight = lmbook.dpo(ROWS[:12], **options)
    assert sorted(scored) == list(range(15))  # each once, in more than two epochs
    stopped = lmbook.dpo(ROWS[:12], callbacks=[lambda step: step.step == 2 and step.stop()], **options)
    assert stopped.status.state == "stopped"
    scored.clear()
    torch.testing.assert_close(weights(stopped.resume()), weights(straight), rtol=0, atol=0)
    assert not scored and straight.metrics[-1]["margin"] > 0


def test_data_that_is_read_again_is_measured_from_the_starting_model_which_may_not_change(base, cli):
    shutil.copytree(base, "start")
    options = {"out": "run", "valid": jsonl(ROWS[20:23], "valid.jsonl"), "steps": 4, "lr": 1e-3, **QUICK}
    run = lmbook.dpo(jsonl(ROWS[:8]), model="start", callbacks=[lambda step: step.step == 3 and step.stop()], **options)
    jsonl(ROWS[8:20])
    shutil.copy(run.path / "model" / "model.safetensors", "start")
    assert "has changed since it began" in cli("resume", "run", "--reread").err
    assert "is gone or has changed" in cli("evaluate", "run", "valid.jsonl").err
    shutil.copy(base / "model.safetensors", "start")
    assert cli("resume", "run", "--reread").code == 0
    gains = stock_logprobs(run.path / "model", ROWS[20:23]) - stock_logprobs(base, ROWS[20:23])
    assert run.metrics[-1]["valid_chosen_gain"] == pytest.approx(gains[:, 0].mean().item(), abs=1e-3)


def test_pairs_that_a_budget_cannot_reach_get_no_reference(base, scored):
    trainer = trainer_for(ROWS[:80], base, steps=3)
    trainer.task.prepare(trainer)
    assert len(scored) == 12

    trainer = trainer_for(ROWS[:80], base, time=10)
    scored.clear()
    trainer.budget.elapsed = lambda: len(scored) / 4  # a second a batch
    trainer.task.prepare(trainer)
    assert len(scored) == 12
    for trainer.state.step in range(45):  # should it get further after all
        assert set(trainer.next_batch()["pairs"]) <= set(scored)


def test_two_devices_learn_what_one_does(base):
    options = {"model": base, "valid": jsonl(ALIKE), "steps": 3, "epsilon": 1e-3, "lr": 1e-3, **QUICK}
    data = jsonl(ROWS[:9], "train.jsonl")  # one batch has a single pair
    one, two = lmbook.dpo(data, **options), lmbook.dpo(data, **options, devices=2, strategy="fsdp")
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-5)
    assert two.metrics[-1]["valid_margin"] == pytest.approx(one.metrics[-1]["valid_margin"], abs=1e-3)


def says(role, text):
    return {"from": role, "value": text}


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}),
        ({"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]}, {}),
        ({"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}, {}),
        ({"prompt": "Q", "chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]}, {}),
        ({"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"}, {}),
        ({"conversations": [says("human", "Q")], "chosen": says("gpt", "A"), "rejected": says("gpt", "B")}, {}),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, {}),
        ({"ticket": "Q", "chosen": "A", "rejected": "B"}, {"source": "ticket"}),
        ({"ticket": "Q", "good": "A", "bad": "B"}, {"target": "good", "rejected": "bad"}),
    ],
)
def test_every_layout_gives_the_same_pair(base, row, options):
    report = lmbook.inspect([row], model=base, **options)
    asked, chosen = "user\nQ<|endoftext|>assistant\n", "A<|endoftext|>"
    assert report.examples == [[{"text": asked, "learned": False}, {"text": chosen, "learned": True}]]
    assert report.rejected == ["B<|endoftext|>"] and "rejected: B" in str(report)


def test_a_model_without_a_template_continues_its_prompt_and_equal_answers_are_counted():
    rows = [{"chosen": "It is red", "rejected": "It is rude"}, {"prompt": "Q", "chosen": "A", "rejected": "A"}]
    report = lmbook.inspect(rows, model=stock_folder(Path("plain")))
    assert [piece["text"] for piece in report.examples[0]] == ["It is", " red<|endoftext|>"]
    assert (report.rejected, report.rows, report.skipped) == ([" rude<|endoftext|>"], 1, 1)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "Q", "response": "A"}, [], "not preferences"),
        ({"prompt": "Q", "chosen": "A", "rejected": " "}, [], "line 1: the rejected answer is empty"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, [], "are the same"),
        ({"chosen": [user("Q"), assistant("A")], "rejected": [user("R"), assistant("B")]}, [], "differ before"),
        ({"prompt": "Q", "chosen": "so " * 99 + "A", "rejected": "so " * 99 + "B"}, [], "--block-size"),
        (ROWS[0], ["--rejected", "chosen"], "a column each"),
        (ROWS[0], ["--column", "chosen"], "is for running text"),
        (ROWS[0], ["--beta", 0], "--beta cannot be"),
    ],
)
def test_what_cannot_be_learned_is_refused(base, cli, row, flags, message):
    result = cli("dpo", jsonl([row]), "--model", base, "--out", "run", *flags)
    assert result.code == 2 and message in result.err and not Path("run").exists()


def test_other_jobs_point_here(cli):
    assert "lmbook dpo" in cli("train", jsonl(ROWS[:5])).err and "lmbook dpo" in cli("inspect", "rows.jsonl").out
