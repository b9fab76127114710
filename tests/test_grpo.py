"""Learning from rewards: the loss, what a reward is given, what a run keeps, and every way that a reward can fail."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from saved import model_bytes
from tiny_models import chat_folder, stock_folder

import lmbook
from lmbook import LmbookError
from lmbook.batches import IGNORE
from lmbook.fast.kernels import compiler
from lmbook.hardware.devices import Hardware
from lmbook.hf.tree import with_trees
from lmbook.infer import engine
from lmbook.infer.native import NativeReader
from lmbook.jobs import Own
from lmbook.recipe import GrpoRecipe
from lmbook.tasks import rollouts
from lmbook.tasks.grpo import make_task
from lmbook.training.learner import find_gradients
from lmbook.training.trainer import Trainer

ROWS = [{"prompt": f"{n} + {n}", "answer": str(2 * n), "level": n % 3} for n in range(60)]
SMALL = {"steps": 6, "batch_size": 2, "group_size": 4, "max_tokens": 5, "lr": 0.01, "device": "cpu"}
SMALL |= {"precision": "fp32", "valid_fraction": 0.3, "eval_every": 2}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]
CPU = Hardware(torch.device("cpu"))
REWARDS = """
with open("ran.txt", "a") as file:
    file.write("ran\\n")


def vowels(completions, **others):
    return [sum(map(text.count, "aeiou")) / (len(text) + 1) for text in completions]
"""


def vowels(completions, **others):
    return [sum(map(text.count, "aeiou")) / (len(text) + 1) for text in completions]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("grpo") / "chat")


@pytest.fixture
def files():
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS), encoding="utf-8")
    Path("mine.py").write_text(REWARDS, encoding="utf-8")


def grpo(model, reward=vowels, data="sums.jsonl", **options):
    return lmbook.grpo(data, model=model, reward=reward, **SMALL | options)


def history(run):
    clocks = ("seconds", "tokens_per_second", "flops_per_second")
    return [{key: value for key, value in row.items() if key not in clocks} for row in lmbook.load(run).metrics]


def stop_at(number):
    return [lambda step: step.step == number and step.stop()]


def trainer_for(model, reward, **options):
    recipe = GrpoRecipe(data="sums.jsonl", model=model, reward="function:f", **SMALL | options)
    return Trainer(make_task(recipe, CPU, Own(rewards=(reward,))), CPU)


class Table(torch.nn.Module):
    """A model whose logits are a row of a table, picked by the token that it has just read."""

    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor([[1.0, 1, 2], [1, 1, 1], [1, 2, 1]]).log())

    def forward(self, ids):
        return self.logits[ids]


def test_the_loss_and_its_gradient_are_those_worked_by_hand():
    # After the prompt [0], the answer [1] earns 1 and [2, 1] earns 0. Their advantages are ±0.5 / (√0.5 + 0.0001).
    answers, gain = np.array([[[1, IGNORE], [2, 1]]]), 0.70700680
    rows = rollouts.rows_to_learn([[0]], answers, np.array([[1.0, 0.0]]))
    table, own = Table(), rollouts.Rollouts(GrpoRecipe(), None, None, (), 1)
    loss = own.loss(table, {key: torch.tensor(values) for key, values in rows.items()})["policy_loss"]
    loss.backward()
    assert loss.item() == pytest.approx(-(gain - 2 * gain) / 3)
    # Each token adds advantage * (probabilities - one-hot) / 3 to the row of the token before it.
    by_hand = [[0, -gain / 3, gain / 3], [0, 0, 0], [-gain / 12, gain / 6, -gain / 12]]
    torch.testing.assert_close(table.logits.grad, torch.tensor(by_hand))


def test_the_loss_and_its_gradient_are_those_of_trl(model, files, monkeypatch):
    trl, datasets, hf = map(pytest.importorskip, ("trl", "datasets", "transformers"))
    stock, words = hf.AutoModelForCausalLM.from_pretrained(model), hf.AutoTokenizer.from_pretrained(model)
    words.pad_token = words.eos_token

    def reward(completions):  # one group has no signal
        return [score * (place >= 4) for place, score in enumerate(vowels(completions))]

    ours, seen, next_token = trainer_for(model, reward, batch_size=3, temperature=0.7), [], rollouts.next_token
    monkeypatch.setattr(rollouts, "next_token", lambda model, rows: seen.append(rows) or next_token(model, rows))
    batch = ours.next_batch()
    batch["targets"][1, 0, 2:] = IGNORE  # answers of two lengths,
    batch["targets"][2, 1], batch["targets"][2, 2, :3] = batch["targets"][2, 0], batch["targets"][2, 0, :3]  # and alike
    answers = [answer[answer != IGNORE].tolist() for answer in batch["targets"].reshape(12, -1)]
    scores = batch["rewards"].ravel().tolist()
    means, _ = find_gradients(ours, batch)
    assert "tree_ids" in seen[0] and means["signal"] == pytest.approx(2 / 3)

    asked = ours.task.objective.complete.__self__.prompts.train.asked
    rows = [{"prompt": asked(place).before(-1)} for place in batch["places"] for _ in range(4)]
    settings = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 5, "temperature": 0.7}
    config = trl.GRPOConfig("trl", use_cpu=True, bf16=False, report_to=[], **settings)
    theirs = trl.GRPOTrainer(
        stock, lambda **_: scores, config, datasets.Dataset.from_list(rows), processing_class=words
    )
    monkeypatch.setattr(theirs, "_generate_single_turn", lambda *given, **named: (answers, None, None))
    stock.train()
    theirs.current_gradient_accumulation_steps = 1
    loss = theirs.compute_loss(stock, theirs._generate_and_score_completions(rows))
    loss.backward()
    assert means["policy_loss"] == pytest.approx(loss.item(), abs=1e-6) and abs(loss.item()) > 1e-4
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(ours.parameters[name].grad, weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("options", [{"micro_batch": 1}, {"lora": True}])
def test_the_gradient_is_the_same_from_trees_and_from_plain_rows(model, files, options):
    found = []
    for lay_out in (None, lambda rows: with_trees(rows, 10**6)):
        trainer = trainer_for(model, vowels, **options if lay_out is None else {"lora": options.get("lora")})
        trainer.task = replace(trainer.task, objective=replace(trainer.task.objective, lay_out=lay_out))
        find_gradients(trainer, trainer.next_batch())
        found.append(trainer.gradients())
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_group_reads_its_prompt_once_and_alike_answers_once(model, files, monkeypatch, kernels):
    readers = []
    monkeypatch.setattr(
        rollouts, "make_reader", lambda model: readers.append(engine.make_reader(model, kernels=kernels)) or readers[-1]
    )
    trainer = trainer_for(model, vowels, batch_size=1, group_size=8, temperature=0.3)
    batch = trainer.next_batch()
    own = trainer.task.objective.complete.__self__
    prompt, answers = own.prompts.train.ids(batch["places"][0]), batch["targets"][0].tolist()
    beginnings = {tuple(row[:end]) for row in answers for end in range(1, 5) if row[end] != IGNORE}
    assert readers[0].tokens_read == len(prompt) + len(beginnings) and 4 < len(beginnings) < 8 * 4
    assert isinstance(readers[0], NativeReader) == (kernels and bool(compiler()))

    sampling = lmbook.options.Sampling(max_tokens=5, temperature=0.3, seed=int(batch["seeds"][0]))
    for number in (0, 7):  # each is what it would have been alone
        alone = engine.Engine(
            engine.make_reader(trainer.model.eval()), own.prompts.template.markers.tokenizer, 48, own.ends
        )
        row = alone.add(prompt, sampling, number, reply=True)
        alone.finish()
        assert row.ids[len(prompt) :] == [token for token in answers[number] if token != IGNORE]


def test_only_groups_with_a_signal_reach_the_model(model, files, monkeypatch):
    seen, next_token = [], rollouts.next_token
    monkeypatch.setattr(rollouts, "next_token", lambda model, rows: seen.append(rows) or next_token(model, rows))
    half = trainer_for(model, lambda completions: [0, 1, 2, 3, 7, 7, 7, 7])
    assert find_gradients(half, half.next_batch())[0]["signal"] == 0.5 and len(seen[0]["inputs"]) == 4
    none = trainer_for(model, lambda completions: [0.1] * 4 + [7] * 4)
    means, norm = find_gradients(none, none.next_batch())
    assert (means["reward"], norm, len(seen), none.gradients()) == (pytest.approx(3.55), 0, 1, [])


@pytest.mark.parametrize("lora", [False, True])
def test_the_reward_rises_and_the_result_is_the_best_step(model, files, lora):
    run = grpo(model, steps=12, batch_size=4, group_size=8, lora=lora, lr=0.03 if lora else 0.01, sample_every=4)
    held = {row["step"]: row["valid_reward"] for row in run.metrics if "valid_reward" in row}
    best = max(list(held)[1:], key=held.get)
    assert held[best] > held[0] + 0.15 and run.status.best_step == best
    assert f"better: reward went from {held[0]:.3f} to {held[best]:.3f} on 18" in run.status.summary
    assert all({"reward", "length", "signal", "unfinished"} <= row.keys() for row in run.metrics[1:])
    assert [row["step"] for row in run.samples] == [4, 8, 12] and "\nreward 0." in run.samples[0]["text"]
    assert {"reward", "length"} <= {axes.get_title("left") for axes in run.plot().axes}

    asked = []
    grpo(run.path, lambda prompts: asked.append(prompts) or [0] * len(prompts), steps=1, batch_size=4, group_size=8)
    assert np.mean(vowels(run.generate(asked[0], temperature=0, max_tokens=5))) == pytest.approx(held[best])


def test_the_best_step_is_kept_when_a_later_one_is_worse(model, files):
    def peaks(completions, trainer_state):
        if trainer_state.global_step < trainer_state.max_steps:
            return vowels(completions)
        return [-abs(steps[-1] - 3)] * len(completions)  # held-out rows; a callback hears of a step after them

    steps = [0]
    best = grpo(model, peaks, callbacks=[lambda step: steps.append(step.step)])
    stopped = grpo(model, callbacks=stop_at(4), keep="last")
    assert best.status.best_step == 4 and model_bytes(best.path) == model_bytes(stopped.path)


def test_a_reward_gets_strings_or_messages_and_every_column(model, files):
    calls = []

    def keep(**given):
        calls.append(given)
        return vowels(map(str, given["completions"]))

    once = {"steps": 1, "valid_fraction": 0, "sample_every": 0}
    plain = grpo(model, keep, ROWS, **once)
    turns = [[{"role": "user", "content": row["prompt"]}] for row in ROWS]
    chats = grpo(model, keep, [row | {"prompt": each} for row, each in zip(ROWS, turns, strict=True)], **once)
    strings, messages = calls
    assert [*strings] == ["prompts", "completions", "answer", "level", "completion_ids", "trainer_state"]
    for prompt, answer, level in zip(strings["prompts"], strings["answer"], strings["level"], strict=True):
        assert {"prompt": prompt, "answer": answer, "level": level} in ROWS
    assert len(set(strings["prompts"][:4])) == 1 and len(strings["prompts"]) == 8
    assert messages["prompts"] == [[{"role": "user", "content": text}] for text in strings["prompts"]]
    assert messages["completions"] == [[{"role": "assistant", "content": text}] for text in strings["completions"]]
    assert plain.metrics[-1]["tokens"] == chats.metrics[-1]["tokens"] == sum(map(len, strings["completion_ids"]))


def test_rewards_are_summed_and_each_is_logged(model, files):
    def two(completions):
        return np.full(len(completions), 2)

    run = grpo(model, ["mine.py:vowels", two, "number"], steps=2)
    for row in run.metrics[1:]:
        assert row["reward"] == pytest.approx(row["reward_vowels"] + 2 + row["reward_number"]) == -row["loss"]
    assert str(Path.cwd()) not in (run.path / "model" / "README.md").read_text(encoding="utf-8")


def test_a_table_as_people_save_it_and_a_list_of_lines_give_the_same_run(model, files):
    lines = ["Question;answer;level", *(";".join(map(str, row.values())) for row in ROWS)]
    Path("sums.csv").write_bytes("\r\n".join(lines).encode("utf-16"))
    Path("sums.txt").write_text("\n\n".join(row["prompt"] for row in ROWS), encoding="utf-8")
    runs = [grpo(model, data=data, steps=2) for data in ("sums.jsonl", "sums.csv", "sums.txt")]
    assert len({model_bytes(run.path) for run in runs}) == 1
    assert runs[1].generate("1 + 1", max_tokens=2, seed=0, novel=True)  # its prompts are not text that it could copy


def test_a_model_without_a_template_continues_plain_prompts(files):
    run = grpo(stock_folder(Path("base")), steps=1)
    assert not (run.path / "model" / "chat_template.jinja").exists() and run.generate("1 + 1", max_tokens=2, seed=0)


def test_budgets_count_prompts_and_written_tokens(model, files):
    assert grpo(model, steps=None, epochs=0.1).status.step == math.ceil(0.1 * 42 / 2)
    *_, before, last = grpo(model, steps=None, tokens=100).metrics
    assert before["tokens"] < 100 <= last["tokens"]


def test_resuming_is_exact_runs_the_file_only_to_train_and_refuses_a_changed_one(cli, model, files):
    assert cli("grpo", "sums.jsonl", "--model", model, "--reward", "mine.py:vowels", "--out", "whole", *FLAGS).code == 0
    grpo(model, "mine.py:vowels", out="run", callbacks=stop_at(3))
    Path("ran.txt").unlink()
    lmbook.load("run")._repr_html_()
    for arguments in (
        ["runs", "run"], ["generate", "run", "--prompt", "1", "--max-tokens", 2], ["resume", "whole"],
        ["evaluate", "run", "sums.jsonl", "--limit", 2],
        ["inspect", "sums.jsonl", "--model", "run", "--reward", "mine.py:vowels"],
    ):  # fmt: skip
        assert cli(*arguments).code == 0
    assert "cannot name code" in cli("grpo", "--config", "run/recipe.json").err

    Path("mine.py").write_text(REWARDS.replace("aeiou", "xyz"), encoding="utf-8")
    changed = cli("resume", "run")
    assert changed.code == 2 and "(mine.py:vowels) has changed" in changed.err and not Path("ran.txt").exists()
    assert cli("resume", shutil.copytree("run", "other"), "--reread").code == 0 and history("other") != history("whole")

    Path("mine.py").unlink()
    assert "--reward FILE.py:NAME" in cli("resume", "run").err
    Path("moved.py").write_bytes(REWARDS.replace("\n", "\r\n").encode())
    assert cli("grpo", "--out", "run", "--resume", "--reward", "moved.py:vowels").code == 0
    assert model_bytes("run") == model_bytes("whole") and history("run") == history("whole")


def test_a_function_is_passed_again_as_it_was(cli, model, files):
    whole, run = (grpo(model, ["json", vowels], lora=True, callbacks=stop_at(at)) for at in (0, 3))
    assert "resume(reward=" in cli("resume", run.path).err
    with pytest.raises(LmbookError, match="has changed"):
        lmbook.load(run.path).resume(reward=lambda completions: [*map(len, completions)])
    assert model_bytes(lmbook.load(run.path).resume(reward=vowels).path) == model_bytes(whole.path)
    with pytest.raises(LmbookError, match=r"FILE\.py:NAME"):
        grpo(model, devices=2)


# In the fourth step, in the evaluation of that step, and in the closing one.
@pytest.mark.parametrize(("call", "saved"), [(8, 3), (10, 4), (14, 6)])
def test_a_reward_that_raises_stops_the_run_after_saving_and_it_resumes_exactly(model, files, call, saved):
    calls = []

    def flaky(completions):
        calls.append(len(calls))
        if call <= len(calls) < 1000:
            raise ConnectionError("the judge is away")
        return vowels(completions)

    with pytest.raises(
        LmbookError, match=rf"sums.jsonl, line \d+: .*ConnectionError: the judge is away.*step {saved},"
    ):
        grpo(model, flaky, out="run", valid_fraction=0.4, batch_size=3)
    run = lmbook.load("run")
    assert (run.status.state, run.status.step) == ("failed", saved) and run.generate("1 + 1", max_tokens=2, seed=0)
    calls += [0] * 1000
    whole = grpo(model, flaky, valid_fraction=0.4, batch_size=3)
    assert model_bytes(run.resume(reward=flaky)) == model_bytes(whole)
    assert history("run") == history(whole.path)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[1 / (int(a) - bad) for a in answer]",
         "line {line}: the reward f raised ZeroDivisionError: division by zero (bad.py, line 3)"),
        ("[float('nan') if int(a) == bad else 1 for a in answer]", "line {line}: the reward f gave NaN for the answer"),
        ("[1 for a in answer if int(a) != bad]", "the reward f gave 4 scores for 8 answers"),
    ],
)  # fmt: skip
def test_a_bad_score_names_its_row_and_cause(cli, model, files, body, cause):
    answers = []
    grpo(model, lambda answer: answers.append(answer) or [0] * 8, steps=3, valid_fraction=0)
    bad = int(answers[2][-1])
    Path("bad.py").write_text(f"bad = {bad}\ndef f(answer):\n    return {body}\n", encoding="utf-8")
    result = cli(
        "grpo", "sums.jsonl", "--model", model, "--reward", "bad.py:f", "--out", "run", *FLAGS, "--valid-fraction", 0
    )
    assert result.code == 2 and cause.format(line=bad // 2 + 1) in result.err and "saved at step 2" in result.err
    assert "Traceback" not in result.err and Path("run/checkpoints/step-2/optimizer.safetensors").exists()


def test_a_reward_that_never_varies_stops_the_run_even_across_a_pause(cli, model, files):
    run = grpo(model, "exact", steps=100, eval_every=0, max_tokens=2, callbacks=stop_at(12))
    result = cli("resume", run.path)
    assert result.code == 2 and "same for every answer" in result.err and "sums.jsonl, line" in result.err
    assert run.status.step == 20 and "saved at step 20" in run.status.error
    torch.testing.assert_close(load_file(run.path / "model/model.safetensors"), load_file(model / "model.safetensors"))
    assert "No step has changed the model" in cli("grpo", "--model", model, *FLAGS, "--steps", 1, "--data-rows", 9).err


def test_a_run_that_has_learnt_all_it_can_finishes_early(model, files):
    def mastered(completions, trainer_state):
        return [1] * len(completions) if trainer_state.global_step > 1 else [0, 1] * 4

    run = grpo(model, mastered, steps=100, max_tokens=2, eval_every=0)
    assert (run.status.state, run.status.step) == ("finished", 22)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Say what makes an answer good"),
        (["--reward", "mine.py"], "FILE.py:NAME"),
        (["--reward", "gone.py:f"], "gone.py cannot be read"),
        (["--reward", "mine.py:vowel"], "no function vowel"),
        (["--reward", "needy.py:f"], "needs solution"),
        (["--reward", "number", "--target", "nope"], "no column 'nope'"),
        (["--reward", "number", "--group-size", 1], "--group-size cannot be"),
        (["--reward", "number", "--block-size", 8], "no room for an answer"),
        (["--reward", "number", "--batch-tokens", 8], "--batch-size"),
        (["--reward", "exact", "--valid", "needy.py"], "needs the right answer"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_is_made(cli, model, files, arguments, cause):
    Path("needy.py").write_text("def f(completions, solution): ...", encoding="utf-8")
    result = cli("grpo", "sums.jsonl", "--model", model, "--out", "run", *arguments)
    assert result.code == 2 and cause in result.err and not Path("run").exists()
