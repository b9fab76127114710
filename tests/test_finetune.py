"""Fine-tuning as a user meets it: tiny models of several designs, the known pitfalls, and bad input."""

import json
import shutil
from pathlib import Path

import hub_server
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from saved import jsonl, weights
from tiny_models import QUESTIONS, saved_tokenizer, stand_in

import lmbook
from lmbook.data.tokenizer import save_tokenizer, train_tokenizer
from lmbook.hardware.devices import Hardware
from lmbook.hf.pretrained import download, load_pretrained
from lmbook.presets import make_recipe
from lmbook.read.demo import demo_prose
from lmbook.settings import LmbookError
from lmbook.tasks.finetune import make_task

VOCAB, CONTEXT = 300, 128
SHAPE = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"max_position_embeddings": CONTEXT, "bos_token_id": 0, "eos_token_id": 0}
DESIGNS = {
    "gpt2": transformers.GPT2Config(**SHAPE),
    "llama": transformers.LlamaConfig(**SHAPE, intermediate_size=64, num_key_value_heads=1, tie_word_embeddings=False),
    "gemma2": transformers.Gemma2Config(**SHAPE, intermediate_size=64, num_key_value_heads=1, head_dim=16),
    "opt": transformers.OPTConfig(**SHAPE, ffn_dim=64, word_embed_proj_dim=16),
    "gpt_neox": transformers.GPTNeoXConfig(**SHAPE, intermediate_size=64),
}
CHATML = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|start|>{{ m.role + '\n' + m.content }}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}"
)
QUICK = {"precision": "fp32", "sample_every": 0}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with one model of each design, and a chat model that was published in bf16."""
    root, words = tmp_path_factory.mktemp("models"), train_tokenizer([demo_prose()[:20_000]], VOCAB)
    for name, design in DESIGNS.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(design).save_pretrained(root / name)
        save_tokenizer(words, root / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "gpt2")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(root / "chat")
    design = transformers.LlamaConfig(**SHAPE | {"vocab_size": VOCAB + 20}, intermediate_size=64)
    transformers.LlamaForCausalLM(design).bfloat16().save_pretrained(root / "chat")
    return root


@pytest.fixture
def book():
    Path("book.txt").write_bytes(demo_prose()[:12_000].encode())
    return "book.txt"


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def task_for(data, free_bytes=2**32, **options):
    recipe = make_recipe("finetune", {"data": data, **options})
    return make_task(recipe, Hardware(torch.device("cpu"), free_bytes=free_bytes))


def stock(run):
    folder = run.path / "model"
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )


def stock_answer(run, prompt):
    model, tokenizer = stock(run)
    if isinstance(prompt, list):
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt")
    return tokenizer.decode(
        model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :]
    )


def refused(cli, *arguments):
    result = cli("finetune", *arguments, "--out", "run")
    assert (result.code, result.out) == (2, ""), result.err
    assert not Path("run").exists()
    return result.err


@pytest.mark.parametrize("design", DESIGNS)
def test_the_reported_losses_are_those_of_the_stock_models(models, book, design):
    run = lmbook.finetune(book, model=models / design, steps=6, **QUICK)
    (held_out,) = task_for(book, model=models / design, batch_size=8).data.held_out()
    inputs, targets = torch.tensor(held_out["inputs"]), torch.tensor(held_out["targets"])
    start = transformers.AutoModelForCausalLM.from_pretrained(models / design)
    expected = [torch.nn.functional.cross_entropy(m(inputs).logits.mT, targets).item() for m in (start, stock(run)[0])]

    assert [run.metrics[0]["valid_loss"], run.metrics[-1]["valid_loss"]] == pytest.approx(expected, abs=1e-4)
    assert expected[1] < expected[0] and f"{expected[0]:.3f} before" in run.status.summary
    assert run.recipe.block_size == CONTEXT
    before = load_file(models / design / "model.safetensors")
    assert weights(run).keys() == before.keys()
    assert all(not torch.equal(weight, before[name]) for name, weight in weights(run).items() if weight.ndim == 2)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("design", ["llama", "chat"])
def test_plain_transformers_gets_the_reported_loss_and_the_learnt_answers(models, design, lora):
    answers = {"Q: hi A:": " yo", "Q: how are you A:": " very well"}
    pairs = [{"prompt": prompt, "response": response} for prompt, response in answers.items()]
    held_out = {"Q: who are you A:": " very well", "Q: oh hi A:": " well yo"}
    valid = [{"prompt": prompt, "response": response} for prompt, response in held_out.items()]
    learning = {"steps": 80, "batch_size": 2, "lr": 0.01, "keep": "last", "eval_every": 0}
    run = lmbook.finetune(pairs, valid=valid, model=models / design, lora=lora, **learning, **QUICK)

    (model, tokenizer), end = stock(run), "<|end|>" if design == "chat" else "<|endoftext|>"
    losses = []
    for prompt, response in held_out.items():
        if design == "chat":
            prompt = tokenizer.apply_chat_template(chat(prompt), tokenize=False, add_generation_prompt=True)
        ids, start = torch.tensor(tokenizer.encode(prompt + response + end)), len(tokenizer.encode(prompt))
        logits = model.float()(ids[None]).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    reported = run.metrics[-1]["valid_loss"]
    assert reported == pytest.approx(np.mean(losses), abs=0.02 if model.config.dtype == torch.bfloat16 else 1e-4)
    assert f"held-out loss {reported:.3f}" in run.status.summary
    for prompt, response in answers.items():
        assert stock_answer(run, chat(prompt) if design == "chat" else prompt) == response + end


@pytest.mark.parametrize("lora", [False, True])
def test_the_saved_model_is_the_best_step_whose_loss_is_reported(models, lora):
    held_out = "one two three five four\n" * 4  # like the text, so that its loss falls before it rises
    learning = {"steps": 60, "eval_every": 5, "lr": 0.02, "block_size": CONTEXT, "batch_size": 2}
    Path("text.txt").write_bytes(b"one two three four five\n" * 60)
    Path("valid.txt").write_bytes(held_out.encode())
    run = lmbook.finetune(
        "text.txt", valid="valid.txt", model=models / "llama", lora=lora, keep="best", **learning, **QUICK
    )
    assert 0 < run.status.best_step < 60

    model, tokenizer = stock(run)
    ids = tokenizer(tokenizer.eos_token + held_out + tokenizer.eos_token, return_tensors="pt").input_ids
    assert model(ids, labels=ids).loss.item() == pytest.approx(run.status.best_valid_loss, abs=1e-4)


def test_an_epoch_holds_every_token_and_line_break(models):
    poem = "".join(f"red {number}\n\n  blue\r\n" for number in range(40))
    Path("poem.txt").write_bytes(poem.encode())
    Path("valid.txt").write_text("green\n" * 20, encoding="utf-8")
    task = task_for("poem.txt", model=models / "gpt2", valid="valid.txt", batch_size=1)
    targets = np.concatenate([task.data.batch_at(step, 0.0)["targets"][0] for step in range(task.data.steps_per_epoch)])
    learnt = saved_tokenizer(task).decode(targets, skip_special_tokens=True)
    assert len(targets) % CONTEXT  # so there was a remainder
    assert sorted(learnt.replace("\r", "")) == sorted(poem.replace("\r", ""))


def test_a_text_shorter_than_the_context_shrinks_the_block(models, cli):
    Path("short.txt").write_text("One short sentence is all there is.", encoding="utf-8")
    result = cli("finetune", "short.txt", "--model", models / "gpt2")
    assert result.code == 0 and "--block-size" in result.err and "No budget" in result.err


def test_a_run_that_made_the_model_worse_says_so(models, book):
    run = lmbook.finetune(book, model=models / "gpt2", steps=3, lr=0.3, **QUICK)
    assert "worse" in run.status.summary


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"lora": True, "add_tokens": "class"}, {"preset": "low-memory"}])
def test_a_resumed_run_ends_on_the_same_weights(models, book, options):
    options = options | {"model": models / "gpt2", "steps": 6, "sample_every": 0}
    straight = lmbook.finetune(book, **options)
    paused = lmbook.finetune(book, **options, callbacks=[lambda step: step.step == 3 and step.stop()])
    assert paused.status.state == "stopped"
    torch.testing.assert_close(weights(paused.resume()), weights(straight), rtol=0, atol=0)


def test_a_model_sharded_over_two_ranks_matches_one(models, book):
    options = QUICK | {"model": models / "llama", "steps": 3, "batch_size": 4, "gradient_checkpointing": True}
    options |= {"add_tokens": "class", "device": "cpu"}
    one, two = lmbook.finetune(book, **options), lmbook.finetune(book, **options, devices=2, strategy="fsdp")
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-4)


def test_with_no_model_answers_start_from_a_chat_model_and_a_stored_run_keeps_its_own(book, cli, monkeypatch):
    plain, chatty = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
    for name in (plain, chatty):
        stand_in(name, json.dumps(QUESTIONS), chat=name == chatty)
    assert Path(task_for(book).recipe.model) == Path(plain).resolve()
    assert Path(task_for(jsonl(QUESTIONS)).recipe.model) == Path(chatty).resolve()

    with monkeypatch.context() as patch:
        patch.setattr("lmbook.tasks.answering.CHAT_MODEL", plain)  # as it was in the first release
        run = lmbook.finetune("rows.jsonl", out="run", steps=2, callbacks=[lambda step: step.stop()], **QUICK)
    assert run.status.state == "stopped"
    assert cli("finetune", "rows.jsonl", "--out", "run", "--resume").code == 0
    assert (run.status.state, Path(run.recipe.model)) == ("finished", Path(plain).resolve())


def test_a_run_can_start_from_another(book):
    first = lmbook.train(book, steps=3, layers=1, width=32, heads=1, block_size=32, kernels=False, **QUICK)
    second = lmbook.finetune(book, model=first.path, steps=3, **QUICK)
    assert second.metrics[-1]["valid_loss"] < second.metrics[0]["valid_loss"]
    assert stock(second)[1].encode("A class") == stock(first)[1].encode("A class")


# Memory


def test_checkpointing_saves_memory_and_changes_nothing(models, book):
    kept, gradients = [], []
    for checkpointing in (False, True):
        task = task_for(book, model=models / "gpt2", gradient_checkpointing=checkpointing, kernels=False)
        model, sizes = task.source.build(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t):
            loss = task.objective.loss(
                model, {key: torch.tensor(rows) for key, rows in task.data.batch_at(0, 0.0).items()}
            )
        kept.append(sum(sizes))
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert kept[1] < kept[0] / 4
    torch.testing.assert_close(gradients[0], gradients[1])


def test_the_plan_gives_up_speed_only_as_memory_runs_out(models, book):
    large = shutil.copytree(models / "gpt2", "large")  # planning reads the config alone
    transformers.GPT2Config(n_layer=36, n_head=20, n_embd=1280).save_pretrained(large)

    def plan(gibibytes, **options):
        recipe = task_for(book, gibibytes * 2**30, model=large, **options).recipe
        return recipe.optimizer, recipe.gradient_checkpointing, recipe.lora

    assert plan(40) == ("adamw", False, False)
    assert plan(16) == ("adafactor", False, False)
    assert plan(9) == plan(40, preset="low-memory") == ("adafactor", True, False)
    assert plan(5) == ("adamw", True, True)
    assert task_for(book, 5 * 2**30, model=large, devices=4).recipe.strategy == "fsdp"
    with pytest.raises(LmbookError, match=r"2\.0 GiB is free.*smaller model"):
        plan(2)


def test_the_low_memory_preset_is_the_classic_recipe():
    recipe = make_recipe("finetune", {"preset": "low-memory"})
    assert recipe.model == "openai-community/gpt2-large"
    assert (recipe.batch_size, recipe.gradient_checkpointing, recipe.optimizer, recipe.epochs) == (
        1,
        True,
        "adafactor",
        3,
    )


# Pairs, chats and their pitfalls


def test_the_model_learns_to_stop_where_pad_is_the_end_token(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "gpt2")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("padded")
    pairs = [{"prompt": "Q: hi A:", "response": " yo"}, {"prompt": "Q: how are you A:", "response": " very well"}]
    run = lmbook.finetune(pairs, model=models / "gpt2", tokenizer="padded", steps=60, batch_size=2, lr=0.01, **QUICK)
    assert stock_answer(run, "Q: hi A:") == " yo<|endoftext|>"
    assert run.generate("Q: how are you A:", temperature=0) == " very well"


@pytest.mark.parametrize(("design", "end"), [("chat", "<|end|>"), ("gpt2", "<|endoftext|>")])
def test_a_chat_is_learnt_through_the_template_and_stops(models, design, end):
    chats = [{"messages": chat("hi", "yo", "bye", "so long")}, {"messages": chat("who", "me")}]
    run = lmbook.finetune(chats, model=models / design, steps=80, batch_size=2, lr=0.01, precision="fp32")
    assert stock_answer(run, chat("hi", "yo", "bye")) == f"so long{end}"
    assert run.generate("who", temperature=0) == "me"
    assert run.samples[-1]["text"] == "who → me"


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "hi", "completion": "yo"}, {}),
        ({"q": "hi", "a": "yo"}, {"source": "q", "target": "a"}),
        ({"instruction": "hi", "input": "", "output": "yo", "text": "hi yo"}, {}),
        ({"messages": [{"role": "system", "content": "Be brief."}, *chat("hi", "yo"), *chat("unanswered")]}, {}),
        ({"talk": chat("hi", "yo")}, {"column": "talk"}),
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]}, {}),
        ([{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}], {}),
        ({"prompt": chat("hi"), "completion": chat("hi", "yo")[1:]}, {}),
        ({"messages": chat([{"type": "text", "text": "hi"}], [{"type": "text", "text": "yo"}])}, {}),
    ],
)
def test_only_the_response_is_a_target(models, row, options):
    task = task_for(jsonl([row]), model=models / "chat", **options)
    inputs, targets = (rows[0] for rows in task.data.batch_at(0, 0.0).values())
    assert saved_tokenizer(task).decode(targets[targets >= 0]) == "yo<|end|>"
    assert saved_tokenizer(task).decode(inputs).endswith("<|start|>user\nhi<|end|>\n<|start|>assistant\nyo")


def test_a_template_that_rewrites_earlier_turns_gets_a_row_for_each(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "chat")
    tokenizer.chat_template = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('/')[-1])")
    tokenizer.save_pretrained("rewriting")
    report = lmbook.inspect([chat("a", "hm/one", "b", "hm/two")], model=models / "chat", tokenizer="rewriting")
    learned = [[piece["text"] for piece in row if piece["learned"]] for row in report.examples]
    assert learned == [["hm/one<|end|>"], ["hm/two<|end|>"]]


def test_half_a_character_in_a_chat_is_replaced(models):
    task = task_for(jsonl([{"messages": chat("hi", "yo\ud83d")}]), model=models / "chat")
    assert (
        saved_tokenizer(task).decode(task.data.batch_at(0, 0.0)["targets"][0, -12:].clip(0)).endswith("yo\ufffd<|end|>")
    )


def test_held_out_prompts_are_never_trained_on(models):
    pairs = [{"prompt": f"say {number % 40}:", "response": f" {number}"} for number in range(80)]
    task = task_for(jsonl(pairs), model=models / "gpt2", valid_fraction=0.05)
    batches = [task.data.batch_at(step, 0.0) for step in range(task.data.steps_per_epoch)], task.data.held_out()
    train, valid = (
        [
            tuple(ids[: (targets >= 0).argmax() + 1])
            for batch in some
            for ids, targets in zip(*batch.values(), strict=True)
        ]
        for some in batches
    )
    assert (len(train), len(valid)) == (76, 4) and not {*train} & {*valid}


def test_long_examples_are_cut_counted_and_never_left_without_a_target(models, cli, capsys):
    pairs = [
        {"prompt": "a", "response": "b"},
        {"prompt": "a", "response": "~" * 200},
        {"prompt": "~" * 200, "response": "b"},
    ]
    error = refused(cli, jsonl(pairs), "--model", models / "gpt2", "--block-size", 100)
    assert "1 of 3" in error and "line 3" in error and "--block-size 201" in error and "--skip-long" in error

    task = task_for("rows.jsonl", model=models / "gpt2", block_size=100, skip_long=True, batch_size=2)
    notes, targets = capsys.readouterr().err, task.data.batch_at(0, 0.0)["targets"]
    assert "Left out 1 of 3" in notes and "Cut 1 of 3" in notes and targets.shape == (2, 100)
    ends = {(row >= 0).sum(): (row == saved_tokenizer(task).eos_token_id).sum() for row in targets}
    assert ends == {2: 1, 100: 0}  # the answer that was cut did not end there


@pytest.mark.parametrize(("design", "known"), [("gpt2", VOCAB), ("llama", VOCAB), ("chat", VOCAB + 2)])
def test_a_new_token_starts_at_the_mean_even_in_a_spare_row(models, book, design, known):
    task = task_for(book, model=models / design, add_tokens=["<USER>", "<BOT>"])
    model = task.source.build()
    assert saved_tokenizer(task).encode("<USER><BOT>") == [known, known + 1]
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        torch.testing.assert_close(table[known + 1], table[:known].mean(0))


@pytest.mark.parametrize("design", ["gpt2", "llama"])
def test_lora_trains_and_saves_a_new_token(models, design):
    pairs = [{"prompt": "<USER> hi", "response": "<BOT> yo"}]
    run = lmbook.finetune(pairs, model=models / design, lora=True, add_tokens=["<USER>", "<BOT>"], steps=5, **QUICK)
    (merged, tokenizer), base = stock(run), transformers.AutoModelForCausalLM.from_pretrained(models / design)
    for side, row in (("get_input_embeddings", VOCAB), ("get_output_embeddings", VOCAB + 1)):
        old, new = getattr(base, side)().weight, getattr(merged, side)().weight
        assert torch.equal(new[:VOCAB], old) and not torch.allclose(new[row], old.mean(0), atol=1e-4)

    base.resize_token_embeddings(len(tokenizer))
    adapted = peft.PeftModel.from_pretrained(base, run.path / "model" / "adapter")
    ids = tokenizer("<USER> hi<BOT> yo", return_tensors="pt").input_ids
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=0, atol=1e-4)


def test_lora_trains_beside_bf16_weights_and_saves_in_fp32(models, book):
    frozen, options = set(), {"lora": True, "steps": 4, "lr": 0.01, "precision": "bf16", "sample_every": 0}
    watch = [lambda at: frozen.update(weight.dtype for weight in at.model.parameters() if not weight.requires_grad)]
    run = lmbook.finetune(book, model=models / "chat", callbacks=watch, **options)
    assert frozen == {torch.bfloat16}
    assert {weight.dtype for weight in weights(run).values()} == {torch.float32} == {stock(run)[0].dtype}
    assert run.metrics[-1]["valid_loss"] < run.metrics[0]["valid_loss"]


# Bad input


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        ([{"messages": chat("a", "b")}, {"messages": "hello"}], [], "line 2: the messages are not a list"),
        ([{"messages": [{"role": "user"}]}], [], "message 1 needs a role and a content"),
        ([{"messages": chat("a")}], [], "nothing to learn"),
        ([{"messages": chat("a", " ")}], [], "the assistant's, is empty"),
        ([{"messages": [{"role": "tool", "content": "x"}, *chat("a", "b")]}], [], "no tools here"),
        ([{"prompt": "a", "response": ""}], [], "is empty"),
        ([{"prompt": "a", "response": "b"}], ["--target", "answer"], "no column 'answer'"),
        ([{"prompt": "a", "response": "b"}], ["--order", "random"], "--order is for running text"),
        ([{"prompt": "a", "response": "b"}], ["book.txt"], "cannot learn both"),
        ([{"prompt": "~" * 200, "response": "b"}], ["--skip-long"], "cut off entirely"),
        ([{"text": "a"}], ["--batch-tokens", 100], "is for pairs and chats"),
        ([{"text": "a"}], ["--block-size", CONTEXT + 1], f"--block-size {CONTEXT} or less"),
        ([{"text": "a"}], ["--add-tokens", " "], "blank token"),
    ],
)
def test_bad_data_and_options_are_refused(models, cli, book, rows, options, said):
    assert said in refused(cli, jsonl(rows), *options, "--model", models / "chat")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: transformers.T5Config().save_pretrained(folder), "Use `lmbook seq2seq`"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "does not write text"),
        (lambda folder: edit_config(folder, vocab_size=200), "300 tokens, but the model's embedding has 200 rows"),
        (lambda folder: edit_config(folder, n_layer=3), "do not fit its config.json"),
        (lambda folder: edit_config(folder, n_embd=64), "do not fit its config.json"),
        (lambda folder: edit_config(folder, n_head=5), "cannot be loaded"),
        (lambda folder: edit_config(folder, model_type="unheard_of"), "unheard_of"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}), "quantized"),
        (lambda folder: (folder / "config.json").write_bytes(b"{"), "config.json"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "weights of"),
        (lambda folder: (folder / "model.safetensors").unlink(), "lacks its weights"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "--tokenizer"),
        (lambda folder: (folder / "adapter_config.json").touch(), "adapter without its"),
    ],
)
def test_a_wrong_or_damaged_model_is_refused(models, cli, book, spoil, said):
    spoil(shutil.copytree(models / "gpt2", Path("spoilt")))
    assert said in refused(cli, book, "--model", "spoilt")


def test_quirks_that_transformers_only_trips_over_when_saving(models, book):
    folder = shutil.copytree(models / "gpt2", Path("quirky"))
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "eos_token_id": 0}', encoding="utf-8")
    own_head = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.full((VOCAB, 32), 0.25)}
    save_file(own_head, folder / "model.safetensors", {"format": "pt"})  # although the config says it is tied
    run = lmbook.finetune(book, model=folder, steps=1, **QUICK)
    assert stock(run)[0].lm_head.weight.mean().item() == pytest.approx(0.25, abs=0.01)


def test_remote_code_runs_only_with_the_flag(models, cli, book, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(models / "gpt2", Path("custom"))
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        "pathlib.Path('it_ran').touch()\n"
        "class OwnConfig(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class OwnModel(transformers.GPT2LMHeadModel):\n    config_class = OwnConfig\n",
        encoding="utf-8",
    )
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    assert "--trust-remote-code" in refused(cli, book, "--model", folder)
    assert not Path("it_ran").exists()
    result = cli("finetune", book, "--model", folder, "--steps", 1, "--trust-remote-code", "--out", "run")
    assert result.code == 0, result.err
    assert Path("it_ran").exists() and Path("run/model/own.py").exists()


@pytest.fixture
def hub_with_model(hub, models):
    files = {path.name: path.read_bytes() for path in (models / "gpt2").iterdir()}
    hub.models["ann/tiny"] = hub_server.Repo(False, files | {"pytorch_model.bin": b"", "onnx/model.onnx": b""})
    return hub


def test_a_hub_model_is_fetched_once_and_only_in_part(hub_with_model):
    folder = download("ann/tiny")
    assert not (folder / "pytorch_model.bin").exists() and not (folder / "onnx").exists()
    hub_with_model.requests.clear()
    assert load_pretrained("ann/tiny", "causal")[0].config.vocab_size == VOCAB
    assert hub_with_model.requests == []


def test_an_unknown_gated_or_unreachable_model_is_refused(hub_with_model, cli, book, monkeypatch):
    assert "Check the spelling" in refused(cli, book, "--model", "ann/tinny")
    assert "no model folder" in refused(cli, book, "--model", "./no/such/folder")

    gate = 403, {"error": "Access is restricted"}, {"X-Error-Code": "GatedRepo"}
    monkeypatch.setattr(hub_server.Handler, "resolve", lambda handler, path: gate)
    assert "Accept its terms" in refused(cli, book, "--model", "ann/tiny")

    hub_with_model.stop()
    assert "cannot be reached" in refused(cli, book, "--model", "ann/tiny")


@pytest.mark.download
def test_a_real_chat_template_is_masked_to_the_answers():
    task = task_for(
        jsonl([{"messages": chat("Hi", "Hello.", "Bye", "So long.")}]), model="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    inputs, targets = (rows[0] for rows in task.data.batch_at(0, 0.0).values())
    assert saved_tokenizer(task).decode(targets[targets >= 0]) == "Hello.<|im_end|>So long.<|im_end|>"
    assert saved_tokenizer(task).decode(inputs).startswith("<|im_start|>system\nYou are a helpful")
