"""Datasets on the Hub, through the real clients and a local server."""

import io
import json
import zipfile

import pandas as pd
import pytest

from lmbook.options import ReadOptions
from lmbook.read.corpus import open_corpus, spool
from lmbook.read.holdings import held_out, to_score
from lmbook.settings import LmbookError

CONFIGS = """---
configs:
- config_name: english
  data_files: en/*.jsonl
- config_name: french
  data_files: fr/*.jsonl
---
"""


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def read(name, **options):
    return list(open_corpus(name, ReadOptions(**options)).documents())


def test_splits_are_chosen_and_only_the_wanted_one_is_downloaded(hub, tmp_path):
    hub.add_dataset("ann/poems", {"train.jsonl": jsonl("a", "b", "c", "d"), "validation.jsonl": jsonl("e")})
    assert read("ann/poems") == ["a", "b", "c", "d"]
    assert not any(line.startswith("GET") and line.endswith("validation.jsonl") for line in hub.requests)
    assert read("ann/poems", percent=50) == ["a", "b"]
    assert read("ann/poems", split="valid") == read("hf://datasets/ann/poems:validation", split="train") == ["e"]
    assert spool("ann/poems", tmp_path) == ("ann/poems",)
    with pytest.raises(LmbookError, match=r"no split test.*train, validation.*--split"):
        read("ann/poems", split="test")


def test_a_dataset_with_several_configurations_lists_them(hub):
    hub.add_dataset("ann/both", {"README.md": CONFIGS, "en/a.jsonl": jsonl("cat"), "fr/a.jsonl": jsonl("chat")})
    assert read("ann/both", dataset_config="french") == ["chat"]
    for config in (None, "german"):
        with pytest.raises(LmbookError, match=r"--dataset-config.*english, french"):
            read("ann/both", dataset_config=config)


def test_a_private_dataset_needs_the_login(hub):
    hub.add_dataset("ann/diary", {"train.jsonl": jsonl("secret")}, private=True)
    for name in ("ann/diary", "ann/nothing"):
        with pytest.raises(LmbookError, match="hf auth login"):
            read(name)
    hub.log_in("read")
    assert read("ann/diary") == ["secret"]


def test_files_on_the_hub_read_as_they_do_on_disk(hub):
    hub.add_dataset("ann/codes", {"train.csv": "text\n007\nNA\n"})
    hub.add_dataset("ann/book", {"book.txt": "red\n\nblue\n"})
    assert read("ann/codes") == ["007", "NA"]
    assert read("ann/book") == ["red\n\nblue\n"]


def test_parquet_shards_keep_their_order_and_their_lists(hub):
    shards = {f"data/train-0000{n}-of-00002.parquet": pd.DataFrame({"input_ids": [[n, 70_000]]}) for n in (1, 0)}
    hub.add_dataset("ann/ids", {name: frame.to_parquet() for name, frame in shards.items()})
    assert [row.values["input_ids"] for row in open_corpus("ann/ids").rows()] == [[0, 70_000], [1, 70_000]]


def test_other_layouts_are_left_to_datasets(hub):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("rows.jsonl", jsonl("one", "two"))
    hub.add_dataset("ann/packed", {"train.zip": packed.getvalue()})
    assert read("ann/packed") == ["one", "two"]


def test_a_changed_dataset_is_fetched_again_and_the_copy_serves_offline(hub, capsys):
    hub.add_dataset("ann/news", {"train.jsonl": jsonl("old")})
    before = open_corpus("ann/news").fingerprint()
    hub.add_dataset("ann/news", {"train.jsonl": jsonl("new")})
    assert read("ann/news") == ["new"] and open_corpus("ann/news").fingerprint() != before
    hub.stop()
    assert read("ann/news") == ["new"]
    assert "downloaded earlier" in capsys.readouterr().err
    with pytest.raises(LmbookError, match="your connection"):
        read("ann/unseen")


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("data/books", "drafts/book.txt", "books"):
        with pytest.raises(LmbookError, match="does not exist"):
            read(name)
    assert hub.requests == []


def test_a_validation_split_is_validated_on_and_the_test_is_not_fetched_until_it_is_scored(hub):
    hub.add_dataset("ann/all", {f"{split}.jsonl": jsonl(split) for split in ("train", "validation", "test")})
    assert read("ann/all") + read(held_out(["ann/all"], (), ReadOptions())) == ["train", "validation"]
    assert not any(line.startswith("GET") and line.endswith("test.jsonl") for line in hub.requests)
    assert read(to_score(["ann/all"], ReadOptions())) == ["test"]
