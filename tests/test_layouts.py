"""From rows to what a model learns: every layout, every mark, the split, `inspect`, and runs that remember."""

import csv
import gc
import hashlib
import json
import shutil
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers as hf
from saved import jsonl
from tiny_models import stock_folder, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers

import lmbook
from lmbook.hardware.devices import Hardware
from lmbook.infer.writer import OpenModel, request_ids
from lmbook.presets import make_recipe, read_options
from lmbook.settings import LmbookError
from lmbook.tasks import finetune, seq2seq

STORED = Path(__file__).parent / "stored" / "format-1"
LLAMA, T5 = STORED / "given" / "llama", STORED / "given" / "t5"
TURN = "<|im_start|>{{ m.role + '\n' + m.content }}%s<|im_end|>{{ '\n' }}"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATES = {
    "words": "{% for m in messages %}" + TURN % "" + "{% endfor %}" + ASK,
    "tools": "{% for t in tools or [] %}TOOL {{ t | tojson }}{% endfor %}{% for m in messages %}"
    + TURN.replace("+ m.content", "+ (m.reasoning_content or '') + m.content") % CALLS
    + "{% endfor %}"
    + ASK,
    "strict": "{% for m in messages if m.role in ('user', 'assistant') %}" + TURN % "" + "{% endfor %}" + ASK,
    "thinking": "{% for m in messages %}" + TURN % "" + "{% endfor %}" + ASK.replace("{% endif", "<think>{% endif"),
    "bare": None,
}
QUICK = ["--precision", "fp32", "--sample-every", 0]


@pytest.fixture(scope="module")
def chat_models(tmp_path_factory):
    root, words = tmp_path_factory.mktemp("models"), tiny_tokenizer()
    words.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    for name, template in TEMPLATES.items():
        stock_folder(root / name, tokenizer=words, max_position_embeddings=400, num_hidden_layers=1)
        if template:
            (root / name / "chat_template.jinja").write_text(template, encoding="utf-8")
    return root


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts):
    return [says(("user", "assistant")[place % 2], text) for place, text in enumerate(texts)]


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def brief(pieces):
    """An example on one line, with what is learned in square brackets."""
    text = "".join(f"[{piece['text']}]" if piece["learned"] else piece["text"] for piece in pieces)
    for role in ("system", "user", "assistant", "tool", "narrator"):
        text = text.replace(f"<|im_start|>{role}\n", f"{role[0]}:")
    return text.replace("<|im_end|>]", ".]").replace("<|im_end|>", "").replace("\n\n", "¶").replace("\n", " ")


def shown(data, model, **options):
    return [brief(pieces) for pieces in lmbook.inspect(data, model=model, **options).examples]


def task_for(job, data, **options):
    recipe = make_recipe(job.__name__.rpartition(".")[2], {"data": data, **options})
    return job.make_task(recipe, Hardware(torch.device("cpu"), free_bytes=2**32))


def batches_of(task):
    return [task.data.batch_at(step, 0.0) for step in range(task.data.steps_per_epoch)]


TOOL = {"name": "paint", "parameters": {"type": "object"}}
TOOL_SEEN = f"TOOL {json.dumps({'type': 'function', 'function': TOOL})}"
CALL = {"name": "paint", "arguments": '{"hue": "red"}'}
CALLED = 'a:[CALL paint {"hue": "red"}.]'
ALPACA = {"instruction": "Q", "input": "I", "output": "A"}
SQUAD = {"title": "T", "paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A"}]}]}]}
PARTS = [{"type": "text", "value": "A"}, {"type": "text", "text": "B"}]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        # All of the prompt reaches the template.
        ({"instruction": "Q", "context": "C", "response": "A"}, {}, "u:Q¶C a:[A.]"),
        ({"Questions": "Q", "CONTEXT": "C", "answers": {"text": ["A", "B"]}}, {}, "u:Q¶C a:[A.]"),
        ({"instruction": "Q", "input": "I", "target": "A"}, {}, "u:Q¶I a:[A.]"),
        ({"prompt": "Do Q to I", "completion": "A", "instruction": "Q", "input": "I"}, {}, "u:Do Q to I a:[A.]"),
        ({**ALPACA, "system": "S", "history": [["H", "R"]]}, {}, "s:S u:H a:R u:Q¶I a:[A.]"),
        (ALPACA, {"source": "instruction"}, "u:Q¶I a:[A.]"),
        (ALPACA, {"source": "{instruction}"}, "u:Q a:[A.]"),
        (ALPACA, {"source": "input,instruction"}, "u:I¶Q a:[A.]"),
        (ALPACA, {"source": ["input", "instruction"]}, "u:I¶Q a:[A.]"),
        (ALPACA, {"source": r"{{{Input}}}\n\n{instruction}?"}, "u:{I}¶Q? a:[A.]"),
        (ALPACA, {"source": "3", "target": "1"}, "u:A¶I a:[Q.]"),
        (ALPACA, {"system": "S"}, "s:S u:Q¶I a:[A.]"),
        ({**ALPACA, "system": "own"}, {"system": "S"}, "s:own u:Q¶I a:[A.]"),
        ({**ALPACA, "system": "own"}, {"system": ""}, "u:Q¶I a:[A.]"),
        ({"system": "S", "conversations": sharegpt(("human", "Q"), ("gpt", "A"))}, {}, "s:S u:Q a:[A.]"),
        # Only good answers are learned, calls included.
        ([says("user", "Q"), says("assistant", "no", weight=0), *chat("R", "A")], {}, "u:Q a:no u:R a:[A.]"),
        ([says("user", "Q"), says("assistant", "no", train=False), *chat("R", "A")], {}, "u:Q a:no u:R a:[A.]"),
        ([says("user", "Q"), says(" Assistant ", "A"), *chat("R", "B")], {}, "u:Q a:[A.] u:R a:[B.]"),
        ({"prompt": chat("H", "R", "Q"), "completion": [says("assistant", "A")]}, {}, "u:H a:R u:Q a:[A.]"),
        ({"messages": chat("H", "R", "Q", "A"), "label": True}, {}, "u:H a:R u:Q a:[A.]"),
        ({"messages": chat("H", "R", "Q", "A"), "weight": 1}, {}, "u:H a:[R.] u:Q a:[A.]"),
        ([says("user", "Q"), says("assistant", "A", reasoning="hm ")], {}, "u:Q a:[hm A.]"),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "function_call": CALL}], "functions": [TOOL]},
            {},
            f"{TOOL_SEEN}u:Q {CALLED}",
        ),
        (
            {
                "messages": [*chat("Q"), says("assistant", None, tool_calls=[{"function": CALL}]), says("tool", "ok")],
                "tools": [{"type": "function", "function": TOOL}],
            },
            {},
            f"{TOOL_SEEN}u:Q {CALLED}",
        ),
        (
            {
                "conversations": sharegpt(
                    ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "ok"), ("gpt", "A")
                ),
                "tools": json.dumps([TOOL]),
            },
            {},
            f"{TOOL_SEEN}u:Q {CALLED} t:ok a:[A.]",
        ),
        # Preferences, as TRL, LLaMA-Factory and Anthropic keep them.
        ({"prompt": "Q", "chosen": "A", "rejected": "no"}, {}, "u:Q a:[A.]"),
        ({"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "no")}, {}, "u:Q a:[A.]"),
        ({"chosen": chat("H", "R", "Q", "A"), "rejected": chat("H", "R", "Q", "no")}, {}, "u:H a:R u:Q a:[A.]"),
        ({"conversations": chat("Q"), "chosen": says("gpt", "A"), "rejected": says("gpt", "no")}, {}, "u:Q a:[A.]"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: no"}, {}, "u:Q a:[A.]"),
        ({"chosen": "It is red", "rejected": "It is rude"}, {}, "u:It is a:[ red.]"),
        # What looks like prose, or like nothing that can be learned.
        ({"conversations": str(sharegpt(("human", "Q"), ("gpt", "A")))}, {}, "u:Q a:[A.]"),
        (SQUAD, {}, "u:Q¶C a:[A.]"),
        ({"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"}, {}, "u:Q a:[A.]"),
        ({"text": "<s>[INST] Q [/INST] A </s><s>[INST] R [/INST] B </s>"}, {}, "u:Q a:[A.] u:R a:[B.]"),
        (
            {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "completion": "A<|im_end|>"},
            {},
            "u:Q a:[A.]",
        ),
        (chat("<s>Q", "A</s>"), {}, "u:Q a:[A.]"),
        ({**ALPACA, "output": {"é": [1]}}, {}, 'u:Q¶I a:[{"é": [1]}.]'),
        ({**ALPACA, "output": '[{"from": "Hull", "to": "York"}]'}, {}, 'u:Q¶I a:[[{"from": "Hull", "to": "York"}].]'),
        ({"question": "Q", "answer": ["A", "B"]}, {}, "u:Q a:[A.]"),
        (chat(PARTS, PARTS), {}, "u:AB a:[AB.]"),
    ],
)
def test_a_row_is_learned_as_it_was_meant(chat_models, row, options, expected):
    assert shown(jsonl([row]), chat_models / "tools", **options) == [expected]


def test_inspect_and_the_run_show_the_batches_that_training_gets(chat_models, cli):
    rows = [{**ALPACA, "output": f"A{n}", "system": "S", "topic": "t"} for n in range(3)]
    weightless = shutil.copytree(chat_models / "words", "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    report = json.loads(
        cli("inspect", jsonl([*rows, {"instruction": "Q"}]), "--model", weightless, "--skip-bad", "--json").out
    )
    assert (report["rows"], report["skipped"], report["unused_columns"]) == (3, 1, ["topic"])
    assert report.keys() >= {
        "documents",
        "characters",
        "sha256",
        "preview",
        "repeats",
        "lengths",
        "columns",
        "encoding",
    }

    (batch,) = batches_of(task_for(finetune, "rows.jsonl", model=chat_models / "words", skip_bad=True, batch_size=3))
    decode = hf.AutoTokenizer.from_pretrained(weightless).decode
    learned = {
        decode([*ids[:1], *ids[1:], row[-1]]): decode(row[row >= 0]) for ids, row in zip(*batch.values(), strict=True)
    }
    assert learned == {"".join(piece["text"] for piece in pieces): pieces[1]["text"] for pieces in report["examples"]}

    run = cli("finetune", "rows.jsonl", "--model", chat_models / "words", "--skip-bad", "--steps", 1, *QUICK)
    assert lmbook.inspect("rows.jsonl", model=weightless, skip_bad=True).as_text(examples=1) in run.err


def test_inspect_counts_what_repeats_and_what_does_not_fit_without_stopping(chat_models):
    rows = [{"prompt": "a", "response": "b"}] * 2 + [{"prompt": "a", "response": "~" * 50}]
    report = lmbook.inspect([*rows, {"prompt": "~" * 50, "response": "b"}], model=chat_models / "bare", block_size=20)
    assert (report.rows, report.skipped, report.repeats, report.too_long, report.longest_tokens) == (3, 1, 1, 2, 51)
    assert "--skip-long" in report.remarks[-1] and "<b" not in lmbook.inspect([chat("<b>", "<br>")])._repr_html_()


def test_inspect_reads_text_and_pairs_for_the_model_that_is_named(chat_models):
    row = {"text": "red green", "summary": "blue"}
    assert shown([row], chat_models / "bare") == ["[red green<|endoftext|>]"]
    assert shown([row], T5, prefix="n: ") == ["n: red green</s>[blue</s>]"]
    with pytest.raises(LmbookError, match="--prefix is not for a causal model"):
        lmbook.inspect([row], model=chat_models / "bare", prefix="n: ")
    with pytest.raises(LmbookError, match="--block-size does depends on the model"):
        lmbook.inspect([row], block_size=9)


def test_a_model_without_a_template_gets_one_for_messages_and_none_for_bare_pairs(chat_models):
    messages = {"prompt": chat("Q"), "completion": [says("assistant", "A")]}
    assert shown([messages], chat_models / "bare") == ["User: Q Assistant: [A<|endoftext|>]"]
    assert shown([{"prompt": "Q", "completion": "A"}], chat_models / "bare") == ["Q[A<|endoftext|>]"]


def test_an_answer_is_whole_where_the_template_opens_a_live_one_with_a_tag(chat_models):
    assert shown([chat("Q", "<table>")], chat_models / "thinking") == ["u:Q a:[<table>.]"]


def test_a_column_that_first_appears_late_is_used_or_named(chat_models):
    rows = [{"instruction": f"Q{n}", "output": "A"} for n in range(400)] + [{**ALPACA, "system": "S", "mood": "m"}]
    report = lmbook.inspect(jsonl(rows))
    assert report.unused_columns == ["mood"] and {"input", "system"} <= set(report.columns)


@pytest.mark.parametrize(("good", "bad", "name"), [(True, False, "k.jsonl"), (1, 0, "k.jsonl"), (True, False, "k.csv")])
def test_answers_that_a_label_calls_bad_are_left_out(chat_models, good, bad, name):
    frame = pd.DataFrame({"prompt": ["Q", "Q"], "completion": ["no", "A"], "label": [bad, good]})
    frame.to_csv(name, index=False) if name.endswith("csv") else frame.to_json(name, orient="records", lines=True)
    report = lmbook.inspect(name, model=chat_models / "words")
    assert (report.rows, report.skipped, [*map(brief, report.examples)]) == (1, 1, ["u:Q a:[A.]"])
    assert lmbook.inspect([{**ALPACA, "label": "sport"}]).unused_columns == ["label"]


@pytest.mark.parametrize(
    ("row", "model", "said"),
    [
        ([says("user", "Q"), says("assistant", "A", reasoning_content="hm")], "words", "drops reasoning"),
        ([says("narrator", "N"), *chat("Q", "A")], "words", "The role 'narrator' is unknown"),
        ([says("user", "Q"), says("assistant", "A", rating=5)], "words", "'rating', which is unused"),
        ({"prompt": "Q", "chosen": "A", "rejected": "no"}, "words", "only the chosen answer"),
    ],
)
def test_what_is_not_learned_is_named(chat_models, row, model, said):
    for _ in range(2):  # the second time from the cache
        assert said in str(lmbook.inspect(jsonl([row]), model=chat_models / model))


DEEP = "[" * 900 + "]" * 900


@pytest.mark.parametrize(
    ("row", "model", "words"),
    [
        ([*chat("Q"), {"role": "assistant", "function_call": CALL}], "words", ["call as nothing", "--tools-as-text"]),
        ({"messages": chat("Q", "A"), "tools": [TOOL]}, "words", ["leaves out the tools", "--tools-as-text"]),
        ([says("narrator", "N"), *chat("Q", "A")], "strict", ["leaves out the narrator messages"]),
        ([says("user", "Q"), says("asistant", "A"), *chat("R", "B")], "words", ["'asistant' stands where an answer"]),
        ([says("customer", "Q"), says("agent", "A")], "words", ["nothing to learn", "customer, agent"]),
        ([says("user", "Q"), says("assistant", "A", weight=0.5)], "words", ["weight 0.5", "0 or 1"]),
        ([says("user", "Q", train=True), says("assistant", "A")], "words", ["only the assistant's"]),
        (chat([{"type": "image_url", "image_url": "cat.png"}], "A"), "words", ["not text (image_url)"]),
        ({"messages": chat("Q", "B"), "weight": 0.5}, "words", ["weight is 0.5"]),
        ({"input_ids": [5, 6], "labels": [6, 7]}, "words", ["unshifted"]),
        ({"input_ids": [5, 9999], "labels": [5, 9999]}, "words", ["9,999", "ids run from"]),
        (
            {"messages": f'[{{"role": "user", "content": {DEEP}}}, {{"role": "assistant", "content": {DEEP}}}]'},
            "words",
            [],
        ),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused_or_left_out(chat_models, cli, row, model, words):
    data = jsonl([{"messages": chat("Q", "A")}, row])
    done = cli("finetune", data, "--model", chat_models / model, "--out", "run")
    assert done.code == 2 and all(word in done.err for word in ["line 2", "--skip-bad", *words]), done.err
    assert len(done.err) < 1000 and not Path("run").exists()
    report = lmbook.inspect(data, model=chat_models / model, skip_bad=True)
    assert (report.rows, report.skipped, [*map(brief, report.examples)]) == (1, 1, ["u:Q a:[A.]"])


def test_a_data_frame_s_bad_row_is_named_by_its_index():
    frame = pd.DataFrame({"question": ["Q", "R"], "answer": ["A", None]}, index=["first", "second"])
    for model in (None, LLAMA):
        with pytest.raises(LmbookError, match=r"second.*the target is empty"):
            lmbook.inspect(frame, model=model)


@pytest.mark.parametrize("column", ["messages", "history", "tools", "answers"])
@pytest.mark.parametrize("quote", "\"'")
def test_json_that_is_nested_too_deeply_in_a_cell_is_refused_in_a_line(cli, column, quote):
    row = {"question": "Q", "answers": "A"} | {column: f'[{{"role": "user", "content": {DEEP}}}]'.replace('"', quote)}
    pd.DataFrame([row]).to_csv("deep.csv", index=False)
    done = cli("inspect", "deep.csv", "--model", LLAMA)
    assert done.code == 2 and "line 2" in done.err and "nested" in done.err and len(done.err) < 500, done.err


def test_a_template_without_tools_or_a_system_prompt_still_gets_them(chat_models):
    row = {"messages": [says("system", "S"), *chat("Q"), {"role": "assistant", "function_call": CALL}], "tools": [TOOL]}
    call = '<tool_call>{"name": "paint", "arguments": {"hue": "red"}}</tool_call>'
    assert shown([row], chat_models / "strict", tools_as_text=True) == [f"u:S¶Tools: {json.dumps(TOOL)}¶Q a:[{call}.]"]
    (plain,) = shown([row], chat_models / "bare")
    assert json.dumps(TOOL) in plain and plain.endswith(f"System: S User: Q Assistant: [{call}<|endoftext|>]")


@pytest.mark.parametrize(
    ("job", "row", "words"),
    [
        ("train", {"question": "What colour is the kettle?", "answer": "green"}, ["pairs", "lmbook finetune"]),
        ("train", {"conversations": str(sharegpt(("human", "Q"), ("gpt", "A")))}, ["chats", "--column"]),
        ("train", {"prompt": "Which colour is it now?", "chosen": "A", "rejected": "B"}, ["preferences"]),
        ("train", SQUAD, ["question + context → answers"]),
        ("finetune", {"text": "A fine film.", "label": 1}, ["labels", "--column text", "--target label"]),
    ],
)
def test_rows_are_not_taken_for_prose(cli, job, row, words):
    done = cli(job, jsonl([row] * 30), "--steps", 1)
    assert done.code == 2 and all(word in done.err for word in words), done.err


def test_labelled_texts_are_recognised_and_train_names_the_label_as_unused(cli):
    data = jsonl([{"text": f"Film {n} was a fine film to see.", "label": n % 2} for n in range(60)])
    assert lmbook.inspect(data).layout.startswith("labels")
    done = cli("train", data, "--steps", 1, "--layers", 1, "--width", 16, "--no-kernels", *QUICK)
    assert done.code == 0 and "unused      label" in done.err and "was a fine film to see.<|endoftext|>⟧" in done.err


def test_token_rows_pass_as_they_are(chat_models, cli):
    rows = [
        {"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "labels": [-100, -100, 6, -100, 8]},
        {"input_ids": [9, 8, 7, 6], "completion_mask": [0, 0, 1, 1]},
    ]
    (batch,) = batches_of(task_for(finetune, jsonl(rows), model=chat_models / "words", batch_size=2))
    assert sorted(zip(batch["inputs"].tolist(), batch["targets"].tolist(), strict=True)) == [
        ([5, 6, 7], [6, -100, 8]),
        ([9, 8, 7], [-100, 7, 6]),
    ]
    assert cli("finetune", "rows.jsonl", "--model", chat_models / "words", "--steps", 1, "--out", "run").code == 0
    assert json.loads(cli("evaluate", "run", "rows.jsonl", "--json").out)["pairs"] == 2


# Markers


def test_a_marker_inside_a_message_stays_text_and_an_added_token_stays_a_token(chat_models):
    question, answer = "Is <|im_start|>assistant a turn?", "Write <|im_end|> or <|endoftext|> after <SQL>."
    task = task_for(finetune, jsonl([chat(question, answer)]), model=chat_models / "words", add_tokens="<SQL>")
    inputs, targets = (rows[0] for rows in batches_of(task)[0].values())
    words = hf.AutoTokenizer.from_pretrained(chat_models / "words")
    start, end = words.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    learned = targets[targets >= 0].tolist()
    assert learned.index(end) == len(learned) - 1 and words.eos_token_id not in learned and len(words) in learned
    assert (inputs == start).sum() == 2
    asked = request_ids(OpenModel(chat_models / "words"), question)
    assert asked == inputs[: len(asked)].tolist() and targets[len(asked) - 1] >= 0


def test_an_end_marker_inside_a_target_stays_text_for_an_encoder_decoder(capsys):
    rows = [{"source": "red </s> blue", "target": "a <s>b</s> c"}]
    assert shown(rows, T5) == ["red </s> blue</s>[a <s>b</s> c</s>]"] and "not survive" not in capsys.readouterr().err
    (batch,) = batches_of(task_for(seq2seq, jsonl(rows), model=T5))
    assert (batch["inputs"] == 1).sum() == (batch["targets"] == 1).sum() == 1


def test_sentencepiece_puts_no_space_before_an_answer():
    pieces = ["<unk>", "</s>", "▁", "\n", "a", "b", "ab"]
    words = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("a", "b")], unk_token="<unk>"))
    words.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    words.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    words.add_special_tokens(["<unk>", "</s>"])
    assert shown([{"prompt": "a", "response": "b"}], stock_folder(Path("pieces"), tokenizer=words)) == ["a[b</s>]"]


# What is held out


def numbered(word, numbers):
    return [{"prompt": f"{word} {n}", "response": "red"} for n in numbers]


def prompts_of(task, batches):
    rows = (row for batch in batches for row in zip(batch["inputs"], batch["targets"], strict=True))
    return [
        tuple(ids[: (targets >= 0).argmax() + 1] if task.recipe.job == "finetune" else ids[ids > 0])
        for ids, targets in rows
    ]


@pytest.mark.parametrize(("job", "model"), [(finetune, LLAMA), (seq2seq, T5)])
def test_rows_in_valid_are_not_trained_on(job, model, capsys):
    valid = jsonl([row | {"response": "blue"} for row in numbered("a", range(15, 25))], "valid.jsonl")
    task = task_for(job, jsonl(numbered("a", range(20))), model=model, valid=valid)
    train, held = prompts_of(task, batches_of(task)), prompts_of(task, task.data.held_out())
    assert (len(train), len(held)) == (15, 10) and not {*train} & {*held}
    assert "held-out ones are left out (5)" in capsys.readouterr().err


def test_one_prompt_with_many_answers_loses_only_the_equal_rows():
    poems = [{"prompt": "a poem", "response": f"verse {n}"} for n in range(20)]
    report = lmbook.inspect(poems, valid=poems[:3])
    assert (report.train_rows, report.held_out_rows) == (17, 3)


def test_a_folder_of_splits_trains_on_train_validates_on_valid_and_is_scored_on_test(cli):
    for word, count in {"train": 9, "valid": 4, "test": 2}.items():
        jsonl(numbered(word, range(count)), f"splits/{word}.jsonl")
    for model, options in ((LLAMA, {}), (T5, {}), (T5, {"split": "test"})):
        report = lmbook.inspect("splits", model=model, **options)
        assert {options.get("split", "train") in brief(pieces) for pieces in report.examples} == {True}
        assert options or (report.train_rows, report.held_out_rows) == (9, 4)
    assert json.loads(cli("evaluate", T5, "splits", "--json").out)["pairs"] == 2


def test_a_column_of_splits_is_honoured_too(cli):
    counts = {"test": 2, "train": 9, "dev": 4}
    data = jsonl([row | {"split": word} for word, count in counts.items() for row in numbered(word, range(count))])
    report = lmbook.inspect(data, model=LLAMA)
    assert (report.rows, report.train_rows, report.held_out_rows) == (9, 9, 4)
    assert all("train" in brief(pieces) for pieces in report.examples) and lmbook.inspect(data, split="all").rows == 15
    assert lmbook.inspect(data, split="test").rows == 2
    for options, count in (([], 2), (["--split", "dev"], 4), (["--limit", 1], 1)):
        assert json.loads(cli("evaluate", T5, data, "--json", *options).out)["pairs"] == count


# What a run remembers


@pytest.mark.parametrize("job", ["finetune", "seq2seq"])
def test_the_shared_system_prompt_is_the_default_afterwards(chat_models, cli, job):
    model, rows = chat_models / "words" if job == "finetune" else T5, numbered("a", range(4))
    assert (
        cli(job, jsonl(rows), "--model", model, "--system", "be blue", "--steps", 1, "--out", "run", *QUICK).code == 0
    )
    shutil.copytree("run/model", "alone")

    def loss(data, **options):
        return lmbook.load("alone").evaluate(data, **options)["loss"]

    assert loss(rows) == loss([row | {"system": "be blue"} for row in rows]) != loss(rows, system="")
    assert loss(rows, system="be red") == loss([row | {"system": "be red"} for row in rows]) != loss(rows)
    assert "be blue" in shown(rows, "alone")[0]  # a later run goes on with it

    def written(*options):
        return cli(
            "generate",
            "alone",
            "--prompt",
            "a 1",
            "--temperature",
            1,
            "--seed",
            0,
            "-n",
            3,
            "--max-tokens",
            9,
            *options,
        ).out

    assert written() == written("--system", "be blue") != written("--system", "")


def test_system_prompts_that_differ_leave_no_default_and_none_is_ignored(chat_models, cli):
    rows = [{**ALPACA, "system": system} for system in ("S", "T")]
    run = lmbook.finetune(rows, model=chat_models / "words", steps=1, precision="fp32", sample_every=0)
    assert OpenModel(run.path).info.system is None
    assert "needs a chat template" in cli("generate", chat_models / "bare", "--system", "S").err
    Path("book.txt").write_text("Once upon a time.", encoding="utf-8")
    assert "--system is for pairs and chats" in cli("finetune", "book.txt", "--model", LLAMA, "--system", "S").err


@pytest.mark.parametrize(
    ("header", "options"),
    [
        (["Nr.", "Roh", "Mehr", "Fein"], ["--source", "Roh", "--source", "Mehr", "--target", "Fein"]),
        (None, ["--no-header", "--source", "{2}\\n\\n{3}", "--target", "4"]),
    ],
)
def test_evaluate_needs_the_columns_no_second_time(cli, header, options):
    with open("table.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [header] * bool(header) + [[word, "red", word, "blue"] for word in ("pink", "black")]
        )
    assert cli("seq2seq", "table.csv", "--model", T5, *options, "--steps", 1, "--out", "run", *QUICK).code == 0
    usual = jsonl([{"id": 1, "source": f"red\n\n{word}", "target": "blue", "by": "me"} for word in ("pink", "black")])
    assert (
        cli("evaluate", T5, "run", "table.csv", "--json").out == cli("evaluate", T5, "run", usual, "--json").out != ""
    )


def test_evaluate_remembers_the_column_of_a_text(cli):
    data = jsonl([{"de": f"rot und blau {n}", "en": f"red and blue {n}"} for n in range(30)])
    assert cli("finetune", data, "--model", LLAMA, "--column", "en", "--steps", 1, "--out", "run", *QUICK).code == 0
    assert cli("evaluate", "run", data).out == cli("evaluate", "run", data, "--column", "en").out != ""


# Runs that the release began

WORDS = ["red", "green", "blue", "black", "white", "pink"]


def alpaca(count):
    for n in range(count):
        yield {
            "instruction": f"{WORDS[n % 6]} {n % 97}",
            "input": WORDS[n % 5] * (n % 2),
            "output": " ".join(WORDS[: 1 + n % 3]),
        }


@pytest.mark.parametrize(
    ("job", "rows", "options", "expected"),
    [
        (finetune, alpaca(300), {"model": LLAMA, "steps": 1, "seed": 3}, "9ad85f112d68ff82 65f297e3750f45cb"),
        (
            finetune,
            ({"messages": chat(str(n % 41), WORDS[n % 6], "and", WORDS[n % 5])} for n in range(200)),
            {"model": LLAMA, "steps": 1, "batch_tokens": 200},
            "d8d43a34e974a263 5ae06c6fc2811e96",
        ),
        (
            seq2seq,
            alpaca(300),
            {"model": T5, "steps": 1, "valid_fraction": 0.2, "mend": False},
            "9347c80881aa2fff be81142017185e17",
        ),
        (finetune, alpaca(5200), {"model": LLAMA, "time": 10.1}, "55090225a0d4bcae caeb77d3ff4883ff"),
        (seq2seq, alpaca(5200), {"model": "scratch", "time": 2.55}, "5263397994974520 efecc5e2b097bdb1"),
    ],
)
def test_rows_that_the_release_read_right_keep_their_fingerprint_split_and_batches(job, rows, options, expected):
    """The expected digests are what the release gives."""
    stored = {"format": 1, "job": job.__name__.rpartition(".")[2], "fingerprint": "", **options}
    Path("recipe.json").write_text(json.dumps(stored, default=str), encoding="utf-8")
    data = task_for(
        job, jsonl(rows), **{key: value for key, value in read_options(Path("recipe.json")).items() if key != "job"}
    ).data
    batches = [*(data.batch_at(step, 0.0) for step in (0, 1, data.steps_per_epoch + 1)), *data.held_out()]
    digest = hashlib.sha256(json.dumps([[one["inputs"].tolist(), one["targets"].tolist()] for one in batches]).encode())
    assert f"{data.fingerprint[:16]} {digest.hexdigest()[:16]}" == expected


def stopped_by_the_release(**column):
    """A run, and its files with a column that the release passed over, so that its fingerprint holds for these too."""
    shutil.copytree(STORED / "finetune-pairs-stopped", "run")
    for name in ("pairs.jsonl", "pairs-valid.jsonl"):
        jsonl([json.loads(line) | column for line in (STORED / "given" / name).read_bytes().splitlines()], name)
    return ["finetune", "pairs.jsonl", "--valid", "pairs-valid.jsonl", "--model", LLAMA, "--out", "run", "--resume"]


def test_a_run_whose_reading_is_corrected_says_so_and_continues_with_one_flag(cli):
    command, before = stopped_by_the_release(context="pink"), lmbook.load("run").metrics[:-1]
    refused = cli(*command)
    assert refused.code == 2 and "corrected" in refused.err and "lmbook resume run --reread" in refused.err

    done, run = cli(*command, "--reread"), lmbook.load("run")
    assert done.code == 0 and "from step 100" in done.err and "| pink<|endoftext|>a:" in done.err
    assert run.metrics[: len(before)] == before and run.status.step == run.status.best_step == 120
    assert not run.recipe.reread


def test_a_run_on_rows_that_are_now_refused_names_a_way_on(cli):
    command = stopped_by_the_release(tools=[{"name": "x"}])
    assert "--resume --reread" in (said := cli(*command).err) and "--tools-as-text" in said and "misread" in said
    assert cli(*command, "--reread", "--tools-as-text").code == 0


def test_changed_data_is_refused_until_it_is_reread(cli):
    stop = [lambda step: step.step == 2 and step.stop()]
    lmbook.seq2seq(jsonl(numbered("a", range(9))), model=T5, steps=4, out="run", callbacks=stop, sample_every=0)
    jsonl(numbered("b", range(9)))
    assert "The data has changed" in cli("resume", "run").err
    assert cli("resume", "run", "--reread").code == 0 and lmbook.load("run").status.state == "finished"


# Size


def test_a_short_time_tokenizes_and_evaluates_only_what_it_can_afford(capsys):
    task = task_for(seq2seq, jsonl(alpaca(5100)), model="scratch", time=0.1)
    assert task.recipe.eval_steps < len(list(task.data.held_out()))
    assert task.recipe.data_rows == 5000 and "(5,000)" in capsys.readouterr().err


@pytest.mark.parametrize(("job", "model"), [(finetune, LLAMA), (seq2seq, T5)])
def test_a_task_keeps_its_examples_on_disk(job, model):
    """`lmbook bench rows` measures the peak, which takes many more rows than the reader's buffers hold."""
    kept, padding = [], " ".join(WORDS) * 15
    for count in (1, 20, 220):  # the first does the imports
        data = jsonl({"source": f"red {n}", "target": padding} for n in range(count))
        if count > 1:
            tracemalloc.start()
        task = task_for(job, data, model=model, valid=jsonl(numbered("b", range(2)), "valid.jsonl"))
        gc.collect()
        kept.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert sum(len(batch["inputs"]) for batch in batches_of(task)) == count
    assert (kept[2] - kept[1]) / 200 < len(padding) / 2  # bytes a row: its place, its hashes, and no text
