"""lmbook classify, from the files that people have to the folder that other tools open."""

import csv
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from saved import weights
from tiny_models import encoder_folder, gpt_folder, stock_folder

import lmbook
from lmbook.hardware.devices import Hardware
from lmbook.read.gathering import gather_for
from lmbook.read.labels import text_and_label
from lmbook.recipe import ClassifyRecipe
from lmbook.tasks.classify import make_task
from lmbook.tasks.label_rows import MODELS

TOPICS = {"fruit": "apple pear plum", "tool": "saw drill file", "=sum": "one two three", "bird": "owl crow hen"}
FILLERS = ["a", "the", "my", "this", "that", "some", "old", "new"]
WORDS = [*FILLERS, *" ".join(TOPICS.values()).split()]


def labelled(count, topics=("fruit", "tool", "=sum"), seed=0):
    chance, rows = random.Random(seed), []
    for label in (topics * count)[:count]:
        words = [*chance.choices(FILLERS, k=chance.randint(1, 4)), *chance.choices(TOPICS[label].split(), k=4)]
        rows.append({"text": " ".join(words), "label": label})
    return rows


def write(name, rows):
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def read(data, **options):
    _, *parts = gather_for(ClassifyRecipe(data=data, **options))
    return [list(map(text_and_label, part)) for part in parts]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return encoder_folder(tmp_path_factory.mktemp("encoder"), WORDS)


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    """A run on a table whose columns have no usual names."""
    folder = tmp_path_factory.mktemp("sorted")
    rows = [[n, row["text"], row["label"], n % 2] for n, row in enumerate(labelled(120))]
    write(folder / "notes.csv", [["id", "said", "kind", "seen"], *rows])
    return lmbook.classify(folder / "notes.csv", model=encoder, label="kind", epochs=4, out=folder / "run")


def assert_opens_in_a_pipeline(run):
    texts = [*(row["text"] for row in labelled(6, seed=1)), "apple " * 100]
    pipeline = transformers.pipeline("text-classification", str(run.path / "model"), device="cpu")
    theirs, ours = pipeline(texts, truncation=True, batch_size=3), run.predict(texts)
    assert [each["label"] for each in theirs] == ours
    assert [each["score"] for each in theirs] == pytest.approx([each.probability for each in ours], abs=1e-4)


def test_the_folder_opens_in_a_pipeline_and_its_card_runs(run, monkeypatch, capsys):
    assert run.evaluate(labelled(60, seed=1))["accuracy"] > 0.85
    assert_opens_in_a_pipeline(run)
    card = (run.path / "model" / "README.md").read_text(encoding="utf-8")
    assert '"text-classification"' in card.split("---")[1] and "`fruit`" in card and "apple" not in card
    monkeypatch.chdir(run.path / "model")
    exec(card.split("```python\n")[1].split("```")[0])
    assert "'label'" in capsys.readouterr().out


def test_the_report_is_that_of_the_saved_model_and_its_probabilities_are_calibrated(run):
    report = json.loads((run.path / "label-report" / "report.json").read_bytes())
    held = [{"text": row["input"], "label": row["expected"]} for row in report["rows"]]
    assert Counter(row["label"] for row in held) == dict.fromkeys(["fruit", "tool", "=sum"], 8)
    scores = run.evaluate(held)
    assert scores == pytest.approx(run.status.results, abs=1e-5)
    assert scores["commonest_accuracy"] == pytest.approx(1 / 3) and scores["tfidf_accuracy"] == 1
    assert "Confusion matrix" in run._repr_html_()

    logits = np.log(run._writer().classifier.probabilities([row["text"] for row in held])[0])
    labels = torch.tensor([run._writer().classifier.names.index(row["label"]) for row in held])
    losses = [
        torch.nn.functional.cross_entropy(torch.tensor(logits) / temperature, labels, label_smoothing=1.5 / 26)
        for temperature in (0.95, 1, 1.05)
    ]
    assert min(losses) is losses[1]


def test_frozen_layers_stay_and_the_others_move(run, encoder):
    before, after = load_file(encoder / "model.safetensors"), weights(run)
    same = {name for name in before if before[name].equal(after[f"bert.{name}"])}
    assert same == {name for name in before if name.startswith(("embeddings", "encoder.layer.0"))}


def test_frozen_weights_need_no_memory_for_gradients_or_the_optimizer(run):
    recipe, cpu = run.recipe.replace(micro_batch=1), Hardware(torch.device("cpu"), free_bytes=2**32)
    whole, part = (make_task(recipe.replace(frozen_layers=layers), cpu) for layers in (0, 2))
    frozen = sum(weight.numel() for weight in part.source.build().parameters() if not weight.requires_grad)
    assert whole.memory_bytes - part.memory_bytes >= 12 * frozen > 0


def test_damaged_weights_give_no_labels(run, cli):
    damaged = {name: weight * torch.nan for name, weight in weights(run).items()}
    save_file(damaged, shutil.copytree(run.path / "model", Path("damaged")) / "model.safetensors")
    write("test.csv", [["text", "label"], ["apple", "fruit"]])
    for command in ("predict", "evaluate"):
        result = cli(command, "damaged", "test.csv", "--column", "text")
        assert result.code == 2 and "weights are damaged" in result.err


@pytest.mark.parametrize("design", ["roberta", "distilbert", "llama", "our own"])
def test_other_designs(design):
    if design in ("llama", "our own"):
        folder = (stock_folder if design == "llama" else gpt_folder)(Path("base"))
    else:
        folder = encoder_folder(Path("base"), WORDS, design, **{"hidden_dim": 32} if design == "distilbert" else {})
    topics, lora = ("fruit", "tool"), design in ("roberta", "llama")
    run = lmbook.classify(labelled(80, topics), model=folder, steps=2, lr=2e-5, lora=lora, valid_fraction=0)
    assert (
        np.mean([run.predict(row["text"]) == row["label"] for row in labelled(10, topics)]) >= 0.9
    )  # by the head's fit
    assert_opens_in_a_pipeline(run)
    if lora:
        import peft

        base = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        merged, ids = run._writer().model, torch.tensor([[2, 14, 15, 3]])
        adapted = peft.PeftModel.from_pretrained(base, run.path / "model" / "adapter").eval()
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


def test_resuming_is_exact_and_replacing_a_run_replaces_its_report(encoder):
    options = {"data": labelled(40), "model": encoder, "steps": 6, "dropout": 0.1}
    whole = lmbook.classify(**options, out="whole")
    paused = lmbook.classify(**options, callbacks=[lambda step: step.step == 3 and step.stop()])
    assert paused.status.state == "stopped" and paused.predict("apple")
    torch.testing.assert_close(weights(paused.resume()), weights(whole), atol=0, rtol=0)
    assert {"accuracy", "valid_accuracy"} <= whole.metrics[-1].keys()
    lmbook.classify(**options | {"steps": 1}, valid_fraction=0, out="whole", overwrite=True)
    assert not Path("whole/label-report").exists()


def test_a_classifier_learns_a_new_label_and_keeps_the_old_ones(run):
    further = lmbook.classify(labelled(30, ("bird",), seed=3), model=run.path)
    assert further._writer().classifier.names == ["=sum", "fruit", "tool", "bird"]
    test = labelled(80, tuple(TOPICS), seed=2)
    assert min(each["recall"] for each in further.evaluate(test).labels.values()) >= 0.7
    assert further.compare(test).verdict == "better"


def test_without_its_earlier_rows_a_classifier_still_has_its_labels(run):
    valid = [{"text": "owl", "label": "unheard of"}, *labelled(8, ("bird", "fruit"), seed=4)]
    further = lmbook.classify(labelled(40, ("bird", "fruit")), valid=valid, model=run.path, steps=1, replay=False)
    figures = further.evaluate(labelled(80, tuple(TOPICS), seed=2)).labels
    assert min(figures[name]["recall"] for name in ("bird", "fruit", "tool")) >= 0.4


def test_a_loss_of_your_own_sees_a_target_for_each_text(encoder):
    def only_fruit(logits, targets):
        return torch.nn.functional.cross_entropy(logits, torch.ones_like(targets), weight=torch.ones(3))

    run = lmbook.classify(
        labelled(24), model=encoder, steps=8, lr=0.02, probe_rows=0, valid_fraction=0, loss=only_fruit
    )
    assert run.predict(["saw drill", "one two"]) == ["fruit", "fruit"]


def test_predict_adds_the_label_and_its_probability(run, cli):
    texts = ["my apple pear plum", "", "one two three two"]
    table = pd.DataFrame({"remark": ["a long remark that is not the text"] * 3, "said": texts})
    table.to_csv("new.csv", index=False)
    table.to_excel("new.xlsx", index=False)
    table.to_parquet("new.parquet")
    table.to_json("new.jsonl", orient="records", lines=True)
    expected = run.predict(table)
    assert expected["prediction"].tolist() == ["fruit", "", "=sum"] and expected["probability"].isna().sum() == 1
    readers = {"csv": pd.read_csv, "xlsx": pd.read_excel, "parquet": pd.read_parquet}
    readers["jsonl"] = lambda name: pd.read_json(name, lines=True)
    for given, made in [*zip(readers, readers, strict=True), ("csv", "xlsx"), ("xlsx", "csv")]:
        found = readers[made](run.predict(f"new.{given}", out=f"{given}.{made}"))
        assert found["prediction"][2] == "'" * (made == "csv") + "=sum"
        np.testing.assert_allclose(found["probability"], expected["probability"], atol=1e-4)
    assert [cell.data_type for cell in openpyxl.load_workbook("xlsx.xlsx").active[4][2:]] == ["s", "n"]

    printed = json.loads(cli("predict", run.path, "--prompt", texts[0], "--json").out)
    assert printed["prediction"] == "fruit" and printed["probability"] == pytest.approx(expected["probability"][0])
    assert cli("predict", run.path, "--prompt", texts[0], "--quantize", "int8").out.startswith("fruit\t0.")


def test_evaluate_counts_unknown_labels_as_mistakes(run, cli):
    write(
        "test.csv",
        [["words", "a", "b"], *([row["text"], row["label"].upper(), "x"] for row in labelled(20, ("tool", "bird")))],
    )
    result = cli("evaluate", run.path, "test.csv", "--label", "a", "--json")
    assert 0.4 <= json.loads(result.out)["accuracy"] <= 0.5 and "BIRD" in result.err
    assert "gives none of them" in cli("evaluate", run.path, "test.csv", "--label", "b").err


@pytest.mark.parametrize(
    "command",
    [
        "generate",
        "chat",
        "serve --port 0",
        "export --gguf m.gguf",
        "evaluate --copying",
        "predict --prompt a --beams 2",
    ],
)
def test_a_classifier_does_not_write(run, cli, command):
    result = cli(*command.split(), run.path)
    assert result.code == 2 and "classifier" in result.err and not result.out
    assert "lmbook classify" in cli("finetune", "demo:names", "--model", run.path).err


def test_the_studio_previews_labels_and_tries_a_classifier(run):
    from lmbook.widgets.data_picker import glance, request_for

    figures, _ = glance(request_for("classify", {"data": run.recipe.data, "label": "kind"}))
    assert (figures["Texts"], figures["Labels"]) == ("120", "3")
    play, train = lmbook.studio(run.path, "play"), lmbook.studio(run.path, "train")
    play.prompt.value = "my saw drill file"
    play.generate_button.click()
    play.wait()
    assert play.answer.value.index("tool") < play.answer.value.index("fruit") and "TF-IDF" in train.report.value
    play.close(), train.close()


def test_labels_as_people_type_them(encoder, cli):
    rows = [
        ["apple", "Fruit"],
        ["pear", "fruit "],
        ["plum", "fruit"],
        ["saw", "tool"],
        ["file", "tool"],
        ["owl", "bird"],
    ]
    write("t.csv", [["text", "label"], *rows, ["", "tool"], ["hen", " "], ["saw", "fruit"]])
    result = json.loads(cli("inspect", "t.csv", "--model", encoder, "--json").out)
    assert (result["rows"], result["skipped"], result["labels"]) == (7, 2, {"fruit": 4, "tool": 2, "bird": 1})
    assert {example[1]["text"] for example in result["examples"] if example[1]["learned"]} == {"fruit", "tool", "bird"}
    for words in ("case or spaces", "one text", "no text", "no label", "more than one label"):
        assert words in " ".join(result["remarks"])
    assert lmbook.inspect("t.csv", label="label").labels == result["labels"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([["text", "label"], ["apple", "a"], ["pear", "A "]], "Every text has the label"),
        ([["text", "label"], ["apple", "a"], ["saw", "b"], ["both", "a, b"]], "line 4: it has several labels"),
        ([["text", "label"], *([f"text {n}", f"answer {n}"] for n in range(30))], "30 different labels"),
        ([["text", "label"], ["apple", ""]], "both a text and a label"),
        ([["text"], ["apple"]], "only one column"),
        ([["text", "team", "mood"], *([f"text {n}", "ab"[n % 2], "xy"[n % 2]] for n in range(6))], "team or mood"),
    ],
)
def test_bad_tables_are_refused_before_any_download(cli, rows, words):
    result = cli("classify", write("t.csv", rows), "--out", "run")
    assert result.code == 2 and words in result.err and "Downloading" not in result.err and not Path("run").exists()


def test_every_way_to_store_labels_reads_the_same():
    import datasets

    pairs = sorted({tuple(row.values()) for row in labelled(12, ("fruit", "tool"))})
    for number, (text, label) in enumerate(pairs):
        Path("folders", label).mkdir(parents=True, exist_ok=True)
        Path("folders", label, f"{number}.txt").write_text(f"{text}\n", encoding="utf-16")
    Path("folders/README.txt").write_text("About these texts.")
    Path("bare.txt").write_text("".join(f"{label}\t{text}\n" for text, label in pairs))
    Path("lists.jsonl").write_text("".join(json.dumps({"body": text, "tags": [label]}) + "\n" for text, label in pairs))
    table = datasets.Dataset.from_list([{"sentence": text, "label": label} for text, label in pairs])
    table.class_encode_column("label").to_parquet("numbered.parquet")
    for data in ("folders", ("folders/fruit", "folders/tool"), "bare.txt", "lists.jsonl", "numbered.parquet"):
        assert sorted(read(data, valid_fraction=0)[0]) == pairs, data
    assert lmbook.inspect(table.class_encode_column("label"), label="label").labels.keys() == {"fruit", "tool"}


def test_the_split_is_stratified_and_no_text_is_on_both_sides():
    rows = [*((f"text {n // 2}", "common") for n in range(100)), *((f"x {n}", "rare") for n in range(5)), ("y", "once")]
    write("sorted.csv", [["text", "label"], *rows])
    for seed in range(3):
        train, held = read("sorted.csv", seed=seed)
        assert Counter(label for _, label in held) == {"common": 20, "rare": 1} and not {*train} & {*held}


def test_texts_that_the_usual_model_cannot_spell_get_one_that_can():
    encoder_folder(Path(MODELS[0]), [*WORDS, "cafe"])  # a folder beats the Hub id of the same name
    encoder_folder(Path(MODELS[1]), [*WORDS, "café", "яблоко", "APPLE"], lower=False)
    stock_folder(Path(MODELS[2]))
    from lmbook.tasks.label_rows import choose_model

    for word, expected in {"plum": 0, "café": 1, "яблоко": 1, "APPLE": 1, "ཀུ་ཤུ": 2}.items():
        write("t.csv", [["text", "label"], ["apple", "a"], [word, "b"], ["saw", "b"]])
        assert choose_model(gather_for(ClassifyRecipe(data="t.csv")).train) == MODELS[expected], word
