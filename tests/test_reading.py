"""Files as they are really saved give the same documents as clean ones, and bad ones get a clear message."""

import bz2
import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tracemalloc
import zipfile
from email.message import EmailMessage
from pathlib import Path

import docx
import numpy as np
import openpyxl
import pandas as pd
import pypdf
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

from lmbook.api.functions import recipe_for
from lmbook.options import ExampleOptions, ReadOptions
from lmbook.read.corpus import is_in_memory, open_corpus, spool
from lmbook.read.encodings import CHUNK_SIZE, Findings
from lmbook.read.holdings import held_out, to_score
from lmbook.read.inspection import Distinct, inspect_data
from lmbook.read.lines import as_document, as_lines, unwrap
from lmbook.read.listing import one_listing
from lmbook.read.rows import json_values
from lmbook.read.tables import csv_rows
from lmbook.recipe import Seq2SeqRecipe, TrainRecipe
from lmbook.settings import LmbookError


def save(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def read(data, **options):
    return list(open_corpus(data, ReadOptions(**options)).documents())


def picture(form):
    saved = io.BytesIO()
    Image.frombytes("L", (40, 40), random.Random(0).randbytes(1600)).convert("RGB").save(saved, form)
    return saved.getvalue()


def cut_up(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
WESTERN = "Zoë’s café is “naïve” — and costs 5 €.\nÇa va très bien.\n"
FRENCH = "L’été dernier, Zoë a payé son café 5 € à la gare. Ça va très bien, dit-elle — c’est déjà l’heure.\n"
JAPANESE = "今日は天気がいいので、公園へ散歩に行きます。\n表を見てください。\n"
POLISH = "Dzisiaj świeci słońce, więc pójdę na długi spacer z żoną. Są tam śliczne łąki.\n"
CHINESE = "今天天气很好，我们一起去公园散步吧。\n他在学校读书。\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        (FRENCH, "cp1252"),
        ("El niño comió; die Größe überrascht.\n", "latin-1"),
        ("café", "latin-1"),
        ("It’s fine, and we’re sure that they won’t mind the “noise” at all.\n", "cp1252"),
        *((JAPANESE, encoding) for encoding in ("shift_jis", "euc_jp", "utf-16")),
        ("こんにちは", "shift_jis"),
        (CHINESE, "gbk"),
        ("你好", "gbk"),
        *(("Сегодня хорошая погода, и мы идём гулять.\n", encoding) for encoding in ("cp1251", "cp866", "koi8-r")),
        *((POLISH, encoding) for encoding in ("cp1250", "iso-8859-2")),
        ("Σήμερα ο καιρός είναι καλός και θα πάμε μια βόλτα στη θάλασσα.\n", "iso-8859-7"),
        ("오늘은 날씨가 좋아서 공원에 산책을 갑니다.\n", "euc-kr"),
        (JAPANESE, "iso-2022-jp"),
        ("# coding: cp1251\nBMW café, a +AGE- b\n", "utf-8"),
    ],
)
def test_any_encoding_and_line_ending_gives_the_same_text(text, encoding, newline):
    assert read(save("a.txt", text.replace("\n", newline).encode(encoding))) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"), [(WESTERN, "utf-8"), (FRENCH, "cp1252"), (JAPANESE, "shift_jis"), (CHINESE, "gbk")]
)
@pytest.mark.parametrize("lead", [0, 1, CHUNK_SIZE - 1, 2 * CHUNK_SIZE + 1])
def test_chunk_edges_may_fall_inside_characters_and_line_endings(text, encoding, lead):
    text = "a" * lead + text * 12_000
    assert read(save("a.txt", text.replace("\n", "\r\n").encode(encoding))) == [text]


def test_a_guess_is_said_once_and_can_be_overruled(capsys):
    for name in "ab":
        save(f"in/{name}.txt", "café".encode("cp1252"))
    save("in/c.txt", "né".encode("utf-16"))
    corpus = open_corpus("in")
    assert list(corpus.documents()) == list(corpus.documents()) == ["café", "café", "né"]
    said = capsys.readouterr().err
    assert said.count("guessed cp1252") == 1 and "--encoding" in said
    assert read("in", encoding="cp1251") == ["cafй", "cafй", "né"]  # a byte-order mark still knows best


def test_a_file_cut_inside_its_last_character_says_so(capsys):
    assert read(save("a.txt", "é and é".encode()[:-1])) == ["é and "]
    assert "middle of a utf-8 character" in capsys.readouterr().err


def test_japanese_survives_a_console_that_is_not_utf8():
    save("挨拶.txt", "こんにちは")
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}
    for flags in ([], ["--json"]):
        command = [sys.executable, "-m", "lmbook", "inspect", ".", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert json.loads(done.stdout)["preview"] == ["こんにちは"]


def test_a_poem_keeps_every_line():
    assert read(save("poem.txt", "red\n  blue \n\n")) == ["red\n  blue \n\n"]
    assert read("poem.txt", lines=True) == ["red", "  blue "]
    assert read(save("poem.csv", "red\nblue\n")) == ["red", "blue"]


def test_a_blank_row_is_counted():
    report = inspect_data(save("a.csv", "text\r\na\r\n\r\nb"))
    assert (report.documents, report.blanks, report.preview) == (2, 1, ["a", "b"])


TEXTS = ["Well, well; 007", "NA", 'She said "no"\nand left.', "null", "007", "Un café très léger, s’il vous plaît"]


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = [(number, text) for number, text in enumerate(TEXTS)]
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return out.getvalue()


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def saved_as(form, rows):
    """`rows` in one of the older formats on a spreadsheet's Save as list."""
    if form == "dif":
        cells = [["-1,0\nBOT\n", *('1,0\n"{}"\n'.format(str(cell).replace('"', '""')) for cell in row)] for row in rows]
        return 'TABLE\n0,1\n"EXCEL"\nDATA\n0,0\n""\n' + "".join(map("".join, cells)) + "-1,0\nEOD\n"
    if form == "slk":
        escapes = str.maketrans({";": ";;", "\n": "\x1b :"})
        lines = [f'C;Y{y};X1;K{a}\nC;X2;K"{b.translate(escapes)}"\n' for y, (a, b) in enumerate(rows, start=1)]
        return "ID;PWXL;N;E\nP;PGeneral\n" + "".join(lines) + "E\n"
    cells = "".join(f"<Row><Cell><Data>{a}</Data></Cell><Cell><Data>{b}</Data></Cell></Row>" for a, b in rows)
    space = '"urn:schemas-microsoft-com:office:spreadsheet"'
    sheet = f'<Worksheet ss:Name="One"><Table>{cells}</Table></Worksheet>'
    return f'<?xml version="1.0"?>\n<Workbook xmlns={space} xmlns:ss={space}>{sheet}</Workbook>'


GRID = [("id", "text"), *enumerate(TEXTS)]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
FRAME = pd.DataFrame(RECORDS)
FORMS = {
    "clean.csv": table(),
    "SHOUTING.CSV": table(("ID", " TEXT ")),
    "semicolons.csv": table(delimiter=";", lineterminator="\r\n").encode("cp1252"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t").encode("utf-16"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t", lineterminator="\r\n").encode("cp1252"),
    "unicode-text.txt": table(("Nr", "Bewertung"), delimiter="\t").encode("utf-16"),
    "macintosh.csv": table(lineterminator="\r").encode("mac-roman"),
    "sheet.xlsx": workbook(Notes=[["Do not edit"]], Data=[["My export"], [], *GRID], Empty=[]),
    "sheet.zip": zipped({"sheet.xlsx": workbook(Data=GRID)}),
    **{f"sheet.{form}": saved_as(form, GRID) for form in ("dif", "slk", "xml")},
    "marked.txt": "".join(f"<|startoftext|>{text}<|endoftext|>\n" for text in TEXTS),
    "marked.jsonl": "".join(json.dumps({"text": f"<s>{text} </s>"}) + "\n" for text in TEXTS),
    "parts.json": json.dumps([{"text": [text[:1], {"type": "bold", "text": text[1:]}]} for text in TEXTS]),
    "nan.json": json.dumps([{"text": text, "score": float("nan"), "id": 10**30} for text in TEXTS]),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "My export\n\n" + table(),
    "padded-title.csv": "My export;\n;\n" + table(delimiter=";"),
    "title-with-comma.csv": "Reviews, March 2024\n" + table(),
    "metadata.csv": "Exported,2024-03-01\nBy,Ann\n\n" + table(),
    "foreign.csv": "Bericht\n" + table(("Nr", "Bewertung"), delimiter=";"),
    "headerless.csv": table(None),
    "gaps.csv": table() + ",\n\n9,\n10\n11,  \n",
    "repeated-header.csv": table() + "id,text\n",
    "fenced.csv": "```csv\n" + table() + "```\n",
    "pandas.csv": FRAME.to_csv(),
    "one-column.csv": FRAME[["text"]].to_csv(index=False),
    "one-column-title.csv": "My export, 2024\n\n" + FRAME[["text"]].to_csv(index=False),
    "clean.jsonl": JSONL,
    "windows.jsonl": (JSONL + "\n").replace("\n", "\r\n").encode("utf-16"),
    "cases.ndjson": JSONL.replace('"text"', '"Text"', 2),
    "gaps.jsonl": JSONL + '{"id": 7}\n{"text": null}\n{"text": ""}\n',
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "list.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1.0", "tags": ["a"], "data": RECORDS}),
    "deep.json": json.dumps({"meta": {"page": 1}, "result": {"items": RECORDS}}),
    "keyed.json": json.dumps({f"post{record['id']}": record for record in RECORDS}),
    "columns.json": json.dumps(FRAME.to_dict("list")),
    "pandas.json": FRAME.to_json(),
    "pandas-split.json": FRAME.to_json(orient="split"),
    "rows.parquet": FRAME.to_parquet(),
    "rows.parquet.gz": gzip.compress(FRAME.to_parquet()),
    "rows.csv.gz": gzip.compress(table().encode()),
    "rows.jsonl.bz2": bz2.compress(JSONL.encode()),
    "rows.zip": zipped({"README.md": "About", "rows.csv": table(), "__MACOSX/._rows.csv": b"\0\5\26\7"}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_records(name):
    corpus = open_corpus(save(name, FORMS[name]))
    assert list(corpus.documents()) == TEXTS and corpus.records


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", "text\nWell, yes\nNo, never\n", None, ["Well, yes", "No, never"]),
        ("a.csv", "Spruch\nJa, das ist gut.\nNein, nie.\n", None, ["Ja, das ist gut.", "Nein, nie."]),
        ("a.csv", "Well, it was late.\nNo, it was not.\n", None, ["Well, it was late.", "No, it was not."]),
        ("a.csv", 'id, text\n1, "Yes, please"\n2, No\n', None, ["Yes, please", "No"]),
        ("a.csv", "Who,Count\nname,age\nAnn,3\nBen,4\n", None, ["Ann", "Ben"]),
        ("a.csv", "date,note\n31 Jan 2024,Rain\n1 Feb 2024,Snow\n", None, ["Rain", "Snow"]),
        ("a.csv", "author,review\nAnn,A slow and lovely book\n", None, ["A slow and lovely book"]),
        ("a.csv", "colour\nred\nblue\n", "Colour", ["red", "blue"]),
        ("a.csv", "Title,Body\nOne,Two\n", "body", ["Two"]),
        ("a.csv", "1,One.,Un.\n2,Two.,Deux.\n", "3", ["Un.", "Deux."]),
        ("a.csv", "id,text\n1," + "long " * 100_000, None, ["long " * 100_000]),
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n2\t"open\n3\tend\n', None, ['"Hi," I said', '"open', "end"]),
        ("excel.txt", "id\ttext\n1\tOne\n".encode("utf-16"), "text", ["One"]),
        ("excel.txt", "Eins;Un\nZwei;Deux\n", "2", ["Un", "Deux"]),
        ("a.htm", "<table><tr><th>id<th>text<tr><td>1<td>One\n  <b>two</b><br>three", "text", ["One two\nthree"]),
        ("a.tsv", "kettle\tbouilloire\nshed\tremise\nrope\tcorde\n", "1", ["kettle", "shed", "rope"]),
        ("a.tsv", "shed\tremise\nname\tnom\ntext\ttexte\nrope\tcorde\n", "1", ["shed", "name", "text", "rope"]),
        ("a.tsv", "question\tWhy?\nanswer\tBecause.\nquestion\tSo?\n", "2", ["Why?", "Because.", "So?"]),
        ("a.csv", "1,One.\n2,Two.\n3,Three.\n", "2", ["One.", "Two.", "Three."]),
        ("a.csv", "English,French\nshed,remise\nrope,corde\n", "2", ["remise", "corde"]),
        ("a.csv", "Art.-Nr.;Ware\n001;Eimer\n002;Seil\n", None, ["Eimer", "Seil"]),
        ("a.csv", "Shop;Berlin\nWhat did you buy?;Why?\nEimer;Regen\n", "why?", ["Regen"]),
        ("a.jsonl", '{"post": {"Body": "One"}, "user": {"name": "Ann"}}', "post.body", ["One"]),
        ("a.jsonl", '{"text": "half \\ud83d"}\n{"text": 7}', None, ["half �", "7"]),
        ("a.json", '{"text": "One story", "tags": ["a", "b"]}', None, ["One story"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_columns_and_headers(name, content, column, expected):
    assert read(save(name, content), column=column) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "", {}, "a.txt is empty"),
        ("a.txt", "\ufeff \n\n", {}, "a.txt is empty"),
        ("a.csv", "id,text\n", {}, "a.csv is empty"),
        ("a.csv", "id,text\n1,\n", {}, "column text has no text"),
        ("a.json", "[]", {}, "a.json is empty"),
        ("a.txt", random.Random(0).randbytes(2000), {}, "binary file"),
        ("a.txt", bytes(100), {}, "binary file"),
        ("a.txt", np.arange(60, dtype="<u2").tobytes(), {}, "binary file"),
        ("a.txt", b"%PDF-1.4\n1 0 obj", {}, r"not a whole \.pdf"),
        ("a.txt", b"\0\xff" * 100, {}, "binary file"),
        ("a.svg", "<svg/>", {}, "an image"),
        ("a.png", PNG, {}, "image/png"),
        ("a.txt", picture("gif"), {}, "image/gif"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", {}, r"\.docx"),
        ("a.rtf", b"{\\rtf1 Hello}", {}, "RTF"),
        ("a.xlsx", zipped({"xl/workbook.xml": ""}), {}, r"cannot be read.*\.csv"),
        ("a.tar.gz", gzip.compress(b"a.txt".ljust(257, b"\0") + b"ustar\0"), {}, "Unpack it"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        ("a.docx", "just text", {}, "not what its name says"),
        ("a.epub", zipped({"META-INF/container.xml": "<container/>"}), {}, "not a whole .epub"),
        ("a.parquet", FRAME.to_parquet()[:-20], {}, "damaged"),
        ("a.txt.gz", gzip.compress(WESTERN.encode())[:-12], {}, "damaged"),
        ("a.zip", zipped({"a.txt": WESTERN})[:-30], {}, "damaged"),
        ("a.zip", zipped({"a.png": PNG}), {}, "no text files.*a.png"),
        ("a.txt", "é\nè\n".encode("utf-8-sig") + b"\xff\n", {}, "line 3.*offset 9.*--encoding"),
        ("a.txt", "né\n".encode() + "né à côté".encode("cp1252"), {"encoding": "utf-8"}, "line 2.*mixes two"),
        ("a.txt", "é\n".encode() * 300_000 + b"\xe9 \n", {}, "line 300001.*offset 900000"),
        ("a.txt", "你好".encode("gbk"), {"encoding": "utf-8"}, "offset 0.*--encoding"),
        ("a.txt", "text", {"encoding": "utf-9"}, "--encoding utf-9"),
        ("a.txt", "text", {"encoding": "base64"}, "not a text encoding"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}\n', {}, "a.jsonl, line 3 is not valid JSON.*oops"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000, {}, "line 2.*nested"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"\n{"text": "c"}]', {}, "a.json, line 4"),
        ("a.json", '[{"text": "a"},\n', {}, "line 2.*where the text ends"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', {}, "several lists: train, test"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', {}, "holds a list.*finetune"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', {}, "a.csv, line 3.*not closed"),
        ("a.csv", "id,text\n1,a\n2,b, c\n3,d\n", {}, "line 3 has 3 cells"),
        ("a.csv", "title,body\nA day at sea,We left at dawn\n", {}, "title, body.*--column"),
        ("a.csv", "question,answer\nIs it going to rain?,Yes\n", {}, "question, answer.*seq2seq"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 900 + "]" * 900 + "}", {}, "line 1 is nested more than 100 deep"),
        ("a.json", '{"a": ' * 900 + "1" + "}" * 900, {}, "nested more than 100 deep"),
        ("a.json", '[{"text": "a", "x": [1, ' + "[" * 900 + "]" * 900 + "]}]", {}, "nested more than 100 deep"),
        ("a.json", json.dumps([{"title": "Tea", "parts": [{"body": "Tea is hot. " * 9}]}]), {}, "lists.*parts"),
        ("a.xlsx", workbook(One=GRID, Two=GRID), {}, "several sheets: One, Two.*--sheet"),
        ("a.xlsx", workbook(One=GRID), {"sheet": "Two"}, "no sheet Two.*One"),
        ("a.prn", "id      text\n       1One\n", {}, r"padded with spaces.*\.csv"),
        ("a.pdf", picture("pdf"), {}, "a.pdf is a scanned PDF"),
        ("a.csv", "1,2\n3,4\n", {}, "no column of text.*--lines"),
        ("a.csv", "id,age\n1,2\n", {}, "no column of text.*id, age"),
        ("a.csv", "id,text\n1,a\n", {"column": "txet"}, "no column txet.*id, text"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else repr(value)[:24],  # archives hold the time
)
def test_bad_input_names_its_cause(name, content, options, message):
    with pytest.raises(LmbookError, match=message):
        read(save(name, content), **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("boko.txt", "does not exist.*Did you mean book.txt"),
        (["book.txt", "missing"], "missing does not exist"),
        ("*.md", "No file matches"),
        ("gs://bucket/shards", "gcloud storage cp"),
        ("demo:nmaes", "Did you mean demo:names"),
        ("", "empty name"),
        ([], "is empty"),
        (42, "type int"),
        (b"book.txt", "type bytes"),
        (["one", 2], "row 2 is of type int"),
        ({"text": "one"}, "map each column"),
    ],
)
def test_bad_names_and_objects(data, message):
    save("book.txt", "words")
    with pytest.raises(LmbookError, match=message):
        read(data)


def test_text_may_begin_like_a_signature():
    for text in ("ID3 tags name a song.", "RIFF on that!", "BMW made it.", "Rar! said the lion.", "PAR1 is a gene."):
        assert read(save("a.txt", text)) == [text]


@pytest.mark.parametrize("name", ["bomb.txt.gz", "bomb.zip", "nested.zip", "bomb.docx"])
def test_an_archive_past_the_limit_is_refused_on_opening(name):
    megabyte = gzip.compress(b"a" * (1 << 20))
    make = {
        "bomb.txt.gz": lambda: megabyte * 5000,
        "bomb.zip": lambda: zipped({"a.txt": b"a" * (65 << 20)}),
        "nested.zip": lambda: zipped({f"{number}.gz": megabyte * 10 for number in range(100)}),
        "bomb.docx": lambda: zipped({"word/document.xml": b" " * (65 << 20)}),
    }
    with pytest.raises(LmbookError, match=r"100 times.*64 MiB"):
        open_corpus(save(name, make[name]()))


def test_a_row_past_the_limit_is_refused(monkeypatch):
    for module in ("tables", "rows"):
        monkeypatch.setattr(f"lmbook.read.{module}.ROW_LIMIT", 300_000)
    for name in ("a.jsonl", "a.json"):
        with pytest.raises(LmbookError, match="longer than 300,000"):
            read(save(name, json.dumps({"text": "a" * 2_000_000})))


def test_a_folder_is_read_in_order_and_left_untouched(capsys):
    members = {"ch10.txt": "ten", "ch2.md": "two", "sub/ch1.txt": "inner", "empty.txt": "", "cover.png": PNG}
    members |= {"notes.doc": bytes(100), "meta.json": '{"author": "Ann"}', ".git/HEAD": "ref", "~$lock.docx": "x"}
    members |= {"run/status.json": "{}", "run/train.log": "log", "z.zip": zipped({"b.txt": "b", "a.txt": "a"})}
    for name, content in members.items():
        save(f"book [1]/{name}", content)
    os.symlink("..", "book [1]/sub/loop")
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert read("book [1]") == ["two", "ten", "inner", "a", "b"]
    assert "Skipped 3 files" in capsys.readouterr().err
    assert read(["book*/**/ch1.txt", "book [1]/ch2.md"])[-1] == "two"
    assert before == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_rather_than_waited_for():
    os.mkfifo("pipe")
    with pytest.raises(LmbookError, match="is a pipe"):
        read("pipe")


def test_a_manuscript_is_read_with_its_changes_accepted():
    document = docx.Document()
    paragraph = document.add_paragraph("It was ")
    for change, tag, word in (("del", "delText", "cold"), ("ins", "t", "dark")):
        paragraph._p.append(parse_xml(f"<w:{change} {nsdecls('w')}><w:r><w:{tag}>{word}</w:{tag}></w:r></w:{change}>"))
    document.add_paragraph("")
    document.add_paragraph("Roses\nviolets")
    document.sections[0].header.paragraphs[0].text = "Page header"
    document.save("novel.docx")
    assert read("novel.docx") == ["It was dark\n\nRoses\nviolets\n"]
    assert read(save("all.zip", zipped({"novel.docx": Path("novel.docx").read_bytes()}))) == read("novel.docx")
    assert read("novel.docx", lines=True) == ["It was dark", "Roses", "violets"]


def test_an_epub_is_read_in_spine_order_without_its_navigation():
    page = '<?xml version="1.0" encoding="utf-8"?>\n<!DOCTYPE html>\n<html xmlns="http://www.w3.org/1999/xhtml">'
    page += "<head><title/><style>p {{}}</style></head><body>{}</body></html>"
    items = (
        '<item id="n" href="nav.xhtml" properties="nav"/><item id="a" href="a.xhtml"/><item id="b" href="b%201.xhtml"/>'
    )
    spine = "".join(f'<itemref idref="{key}"/>' for key in "nba")
    members = {
        "META-INF/container.xml": '<container xmlns="urn:c"><rootfile full-path="OPS/book.opf"/></container>',
        "OPS/book.opf": f'<package xmlns="urn:p"><manifest>{items}</manifest><spine>{spine}</spine></package>',
        "OPS/nav.xhtml": page.format("Contents"),
        "OPS/a.xhtml": page.format("<p>The end.</p>"),
        "OPS/b 1.xhtml": page.format('<h1><a id="x"/>One</h1>\n<div><p>Zoë <em>ran</em>\n  home&#8212;fast.</p></div>'),
    }
    assert read(save("a.epub", zipped(members))) == ["One\n\nZoë ran home—fast.\n\nThe end.\n"]
    with pytest.raises(LmbookError, match="DRM"):
        read(save("b.epub", zipped(members | {"META-INF/encryption.xml": '<CipherReference URI="OPS/a.xhtml"/>'})))


def test_python_objects_give_the_same_records_before_and_after_spooling(tmp_path):
    from datasets import Dataset, DatasetDict

    dataset = Dataset.from_list(RECORDS)
    with_gap = pd.DataFrame([*RECORDS, {"id": 9}]).assign(when=pd.Timestamp("2024-01-01"))
    splits = DatasetDict(test=dataset.select([0]), train=dataset)
    forms = [TEXTS, RECORDS, with_gap, with_gap["text"], np.array(TEXTS), {"text": TEXTS}, dataset, splits]
    for data in [*forms, dataset.with_format("numpy"), dataset.to_iterable_dataset()]:
        assert is_in_memory(data) and read(data) == TEXTS
        assert read(spool(data, tmp_path / "run"), encoding="utf-16") == TEXTS
    assert read(spool(iter(TEXTS), tmp_path / "run")) == TEXTS
    assert read(spool(WESTERN, tmp_path / "run"), encoding="gbk") == read(WESTERN) == [WESTERN]
    splits.save_to_disk("saved")
    assert read("saved") == TEXTS and read("saved", split="test") == read("saved/test") == TEXTS[:1]


def test_spooled_names_work_from_another_folder(tmp_path, monkeypatch):
    save("here [1]/a.txt", "words")
    monkeypatch.chdir("here [1]")
    names = spool(["a.txt", "*.txt"], tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert read(names) == ["words", "words"]


def test_rows_keep_nested_values_and_aligned_lines():
    frame = pd.DataFrame({"input_ids": [np.array([1, 70_000])]})
    assert next(open_corpus(frame).rows()).values == {"input_ids": [1, 70_000]}
    assert [row.values["text"] for row in open_corpus(save("a.txt", "one\n\nthree\n")).rows()] == ["one", "", "three"]
    assert [row.where for row in open_corpus(save("a.csv", table()), ReadOptions(percent=66)).rows()][2:] == [
        "a.csv, line 4",
        "a.csv, line 6",
    ]


def test_percent_takes_a_leading_slice_of_each_source():
    assert read(save("a.txt", "0123456789" * 100_000), percent=30) == ["0123456789" * 30_000]
    assert read([save("b.txt", "a\n\nb\nc\nd\n"), save("c.csv", table())], lines=True, percent=50) == [
        "a",
        "b",
        *TEXTS[:3],
    ]
    assert read(TEXTS, percent=0.001) == TEXTS[:1]


def test_unwrap_reaches_files_and_cells():
    assert read(save("a.txt", "one\r\ntwo \r\n\r\nthree\r\n"), unwrap=True) == ["one two \n\nthree\n"]
    assert read("a.txt", unwrap=True, lines=True) == ["one two ", "three"]
    assert read(["one\ntwo"], unwrap=True) == ["one two"]


def test_the_fingerprint_follows_content_and_options_but_not_dates():
    def fingerprint(data, **options):
        return open_corpus(data, ReadOptions(**options)).fingerprint()

    first, stat = fingerprint(save("a.txt", "one\ntwo")), os.stat("a.txt")
    assert fingerprint(save("b.txt", "one\ntwo")) == first
    others = [fingerprint("a.txt", **change) for change in ({"lines": True}, {"unwrap": True}, {"percent": 50})]
    save("a.txt", "one\ntoo")
    os.utime("a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    others += [fingerprint("a.txt"), fingerprint(["ab", "c"]), fingerprint(["a", "bc"])]
    assert len({first, *others}) == 7


def test_the_size_of_a_small_table_counts_its_text_alone():
    rows = "".join(json.dumps({"text": "nine char", "junk": "x" * 1000}) + "\n" for _ in range(100))
    assert open_corpus(save("a.jsonl", rows)).size == 1000


LARGE = {
    "line.txt": lambda count: "word " * 200_000 * count,
    "unspaced.txt": lambda count: "語" * 330_000 * count,
    "line.txt.gz": lambda count: gzip.compress(b"word " * 200_000 * count, 1),
    "novels.jsonl": lambda count: (json.dumps({"text": "word " * 50_000}) + "\n") * 4 * count,
    "list.json": lambda count: json.dumps([{"text": "word " * 2000}] * 100 * count),
    "rows.csv": lambda count: "id,text\n" + f"1,{'word ' * 2000}\n" * 100 * count,
}


@pytest.mark.parametrize("name", LARGE)
def test_memory_stays_flat(name):
    def peak(megabytes):
        save(name, LARGE[name](megabytes))
        tracemalloc.start()
        corpus = open_corpus(name, ReadOptions(lines=True, unwrap=name.endswith("txt")))
        assert corpus.fingerprint() and max(len(piece.text) for piece in corpus.pieces()) <= 1 << 20
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(16) < 1.25 * peak(4)


def test_plain_text_opens_without_heavy_imports():
    heavy = {
        "torch",
        "transformers",
        "datasets",
        "pandas",
        "pyarrow",
        "openpyxl",
        "pypdf",
        "huggingface_hub",
        "lxml",
        "docx",
    }
    script = f"""import sys
from lmbook.read.corpus import open_corpus
assert list(open_corpus('a.txt').documents())
print(sorted({heavy!r} & set(sys.modules)))"""
    save("a.txt", WESTERN)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@given(st.text("ab \n-#語"), st.integers(1, 9))
def test_where_chunks_are_cut_makes_no_difference(text, size):
    chunks = cut_up(text, size)
    assert "".join(piece.text for piece in as_document(chunks, size)) == text
    lines = "".join(piece.text + "\n" * piece.last for piece in as_lines(chunks, size))
    assert lines.removesuffix("\n") == text.removesuffix("\n")
    unwrapped = "".join(unwrap(chunks))
    assert unwrapped == "".join(unwrap([text])) and "".join(unwrapped.split()) == "".join(text.split())


@given(st.lists(st.text() | st.floats(allow_nan=False) | st.dictionaries(st.text(), st.text())), st.integers(1, 40))
def test_json_read_in_chunks_equals_json_read_whole(values, size):
    assert [value for value, _, _ in json_values(cut_up(json.dumps(values, indent=1), size), "a.json")] == values


@given(st.lists(st.text('ab ,;|\t"\n0é', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_any_cells_come_back_from_a_csv(texts, separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([("id", "text"), *enumerate(texts)])
    assert [row.values["text"] for row in csv_rows([out.getvalue()], "a.csv", ",", ReadOptions(), Findings())] == texts


def test_inspect_gives_equal_hashes_for_equal_documents(cli):
    names = ["clean.csv", "semicolons.csv", "windows.jsonl"]
    reports = [json.loads(cli("inspect", save(name, FORMS[name]), "--json").out) for name in names]
    assert {report["sha256"] for report in reports} == {inspect_data(TEXTS).sha256}
    assert [report["encoding"] for report in reports] == ["utf-8", "cp1252", "utf-16-le"]
    assert (reports[0]["documents"], reports[0]["characters"]) == (6, sum(map(len, TEXTS)))
    assert inspect_data(["ab", "c"]).sha256 != inspect_data(["a", "bc"]).sha256


@pytest.mark.parametrize(("copies", "low", "high"), [(0, 0, 0), (10_000, 8_000, 12_000)])
def test_sampled_repeats_neither_invent_nor_miss_a_flood(copies, low, high):
    distinct, rng = Distinct(limit=2000), random.Random(0)
    for value in [rng.getrandbits(64) for _ in range(20_000)] + [1] * copies:  # 1 is odd, so it is never sampled
        distinct.add(value)
    assert low <= distinct.repeats(20_000 + copies) <= high


def test_inspect_shows_text_as_text(cli):
    save("a.csv", "<i>,text\n1,<script>x</script> [bold]\x1b[2J\n")
    result, page = cli("inspect", "a.csv"), inspect_data("a.csv")._repr_html_()
    assert "[bold]\\x1b[2J" in result.out and "\x1b" not in result.out
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page


def test_the_command_line_refuses_bad_text_before_training(cli):
    for name, content in {"empty.txt": "", "photo.txt": PNG, "missing.txt": None}.items():
        result = cli("train", name if content is None else save(name, content), "--steps", 1, "--out", "run")
        assert result.code == 2 and name in result.err and not Path("run").exists()


def test_no_header_keeps_the_first_row_and_a_doubtful_header_is_said(capsys):
    assert read(save("a.tsv", "text\ttexte\nrope\tcorde\n"), no_header=True, column="2") == ["texte", "corde"]
    assert read(save("a.txt", "text\ttexte\nrope\tcorde\n"), no_header=True, column="1") == ["text", "rope"]
    assert read(save("a.csv", "Nr,Ware\n1,Eimer\n2,Seil\n")) == ["Eimer", "Seil"]
    assert "--no-header" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.xlsx"])
@pytest.mark.parametrize("source", ["Roh", "{Roh}: {Nr.}", ("Roh", "Nr.")])
def test_a_row_with_the_names_in_source_and_target_is_the_header(name, source):
    rows = [("Nr.", "Roh", "Rein"), ("a", "eimer", "Eimer"), ("b", "seil", "Seil")]
    save(name, workbook(Other=GRID, Data=rows) if name == "a.xlsx" else "\n".join(map(";".join, rows)))
    options = ExampleOptions(source=source, target="rein")
    assert [row.values["Rein"] for row in open_corpus(name, options).rows()] == ["Eimer", "Seil"]


def test_text_with_tabs_is_a_table_only_with_a_header_or_for_pairs():
    play = "HAMLET\tTo be, or not.\nOPHELIA\tGood my lord.\nHAMLET\tI humbly thank you.\n"
    assert read(save("play.txt", play)) == [play]
    first = next(open_corpus("play.txt", Seq2SeqRecipe(model="t5")).rows())
    assert first.values == {"1": "HAMLET", "2": "To be, or not."}


def test_cells_of_a_workbook_read_as_they_are_shown():
    book = openpyxl.Workbook()
    book.active.append(["text"])
    cells = [(7, "000"), (3.5, "0.00"), (0.12, "0%"), (0.1 + 0.2, "General"), (pd.Timestamp("2024-03-01"), "d-mmm")]
    for row, (value, form) in enumerate([*cells, ("a_x000D_\nb", "General")], start=2):
        book.active.cell(row, 1, value).number_format = form
    book.create_sheet("Other").append(["text", "id"])
    book["Other"].append(["Hidden", 1])
    book["Other"].sheet_state = "hidden"
    book.save("a.xlsx")
    assert read("a.xlsx") == read("a.xlsx", sheet="1") == ["007", "3.50", "12%", "0.3", "2024-03-01", "a\nb"]
    assert read("a.xlsx", sheet="other") == ["Hidden"]


def test_a_pdf_gives_its_words_and_a_folder_skips_scans_and_locked_ones(capsys):
    figure, pages = Figure(), pypdf.PdfWriter()
    figure.text(0.1, 0.5, "The kettle is green.")
    Path("in").mkdir()
    figure.savefig("in/a.pdf")
    pages.append("in/a.pdf")
    pages.append(save("in/scan.pdf", picture("pdf")))
    pages.write("in/b.pdf")
    pages.encrypt("secret", algorithm="RC4-128")
    pages.write("in/locked.pdf")
    assert read("in") == ["The kettle is green.\n"] * 2
    said = capsys.readouterr().err
    assert "1 of 2 pages" in said and "locked PDF" in said and "2 such files" in said


def test_mail_gives_its_text_and_not_its_mime():
    first, second = EmailMessage(), EmailMessage()
    for message, subject in ((first, "Rückgabe"), (second, "Re: Tee")):
        message["From"], message["Subject"] = "ann@example.com", subject
    first.set_content("Für zehn Tage.\nFrom me.", charset="latin-1", cte="base64")
    first.add_attachment(PNG, maintype="image", subtype="png")
    second.set_content("<p>Grüner <b>Tee</b></p>", subtype="html", cte="quoted-printable")
    texts = ["Rückgabe\n\nFür zehn Tage.\nFrom me.\n", "Re: Tee\n\nGrüner Tee\n"]
    assert read(save("a.eml", bytes(first).replace(b"\n", b"\r\n"))) == read(save("1234", bytes(first))) == texts[:1]
    assert read(save("a.mbox", b"".join(b"From ann Mon\n%s\n" % bytes(each) for each in (first, second)))) == texts


def test_files_without_prose_are_skipped_and_counted_among_others(capsys):
    members = {
        "diary.md": "Monday",
        "main.ts": "let a",
        "costs.csv": "month,amount\n1,20\n",
        "plan.xlsx": workbook(A=GRID, B=GRID),
    }
    members |= {"tsconfig.json": '{\n  // strict\n  "a": 1\n}', "package.json": '{"files": ["src", "lib"]}'}
    for name, content in members.items():
        save(f"in/{name}", content)
    corpus = open_corpus("in")
    assert corpus.size and list(corpus.documents()) == ["Monday", "let a"] and len(corpus.sources[0].skipped) == 4
    assert corpus.shares == {".md": 6 / 11, ".ts": 5 / 11}
    assert capsys.readouterr().err.count("costs.csv") == 1
    save("in/posts.json", '[{"text": "a"}, {"text": ')
    with pytest.raises(LmbookError, match=r"posts\.json, line 1"):
        read("in")


def test_a_table_of_figures_is_read_by_its_lines():
    draws = ["4,13,36", "26,16,35"]
    assert read(save("a.csv", "\n".join(draws)), lines=True) == draws
    assert read(save("b.csv", "\n".join(["a,b,c", *draws])), lines=True) == draws


def test_only_a_marker_on_every_record_is_taken_off():
    assert read(save("a.txt", "one<|endoftext|>\ntwo <|endoftext|>\n"), lines=True) == ["one", "two"]
    assert read(save("c.txt", "<|startoftext|>red\nblue<|endoftext|>\n")) == ["red\nblue"]
    assert read(["<s>no</s>", "yes"]) == ["<s>no</s>", "yes"]
    stories = "One.\n<|endoftext|>\nTwo.\n<|endoftext|>\n"  # these are the only ends that it has
    assert read(save("b.txt", stories)) == [stories]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": oops\n{"text": {"x": 1}}\n{"text": "b"}\n'),
        ("a.jsonl", '{"text": "a"}\n' + "".join("[" * n + "]" * n + "\n" for n in (900, 90_000)) + '{"text": "b"}'),
        ("a.csv", 'id,text\n1,a\n2,x, y\n3,"open\n4,b\n'),
    ],
    ids=["broken", "deep", "csv"],
)
def test_skip_bad_leaves_out_and_counts_broken_rows(name, content, capsys):
    with pytest.raises(LmbookError, match=r"line \d.*--skip-bad"):
        read(save(name, content))
    assert read(name, skip_bad=True) == ["a", "b"]
    assert "Left out 2 bad rows" in capsys.readouterr().err


def test_a_bad_row_of_a_data_frame_is_named_by_its_index(tmp_path):
    frame = pd.DataFrame({"text": ["a", ["b"], "c"]}, index=[40, 17, 3])
    for data in (frame, spool(frame, tmp_path)):
        with pytest.raises(LmbookError, match="DataFrame, index 17: the column text holds a list"):
            read(data)
        assert read(data, skip_bad=True) == ["a", "c"] and list(next(open_corpus(data).rows()).values) == ["text"]


def test_keys_backups_packages_and_ignored_files_are_skipped_unless_named(capsys):
    unwanted = [
        "id_rsa",
        "server.pem",
        "prod.env",
        "a.txt~",
        "#a.txt#",
        "a.txt.bak",
        "venv/lib/x.py",
        "py312/pyvenv.cfg",
    ]
    unwanted += ["web/node_modules/x/index.js", "build/out.txt", "sub/debug.log", "sub/private.txt"]
    members = dict.fromkeys(unwanted, "hush") | {"deploy.txt": "-----BEGIN OPENSSH PRIVATE KEY-----\nhush"}
    members |= {".gitignore": "/build/\n*.log\n\\\n", "sub/.gitignore": "private.txt\n!keep.log\n"}
    members |= {"a.txt": "one", "private.txt": "two", "sub/build/b.txt": "three", "sub/keep.log": "four"}
    for name, content in members.items():
        save(f"in/{name}", content)
    save(".gitignore", "in/\n*.txt\n")  # data is often kept out of the project around it
    assert read("in") == read(Path("in").absolute()) == ["one", "two", "three", "four"]
    assert "Skipped 13 files" in capsys.readouterr().err
    assert all("hush" in read(f"in/{name}")[0] for name in [*unwanted, "deploy.txt", "venv", "*.bak"] if "." in name)
    assert read("in/*.*") == ["one", "two"]
    assert read(save("a.zip", zipped({"a.txt": "one", "id_rsa": "hush", "node_modules/x.js": "hush"}))) == ["one"]
    save("data/.gitignore", "*\n!.gitignore\n")
    assert read(Path(save("data/a.txt", "one")).parent) == ["one"]


SPLIT_FOLDERS = [
    ("train.jsonl", "valid.jsonl", "test.jsonl", "README.md", "all.jsonl"),
    ("Training Set.txt", "Dev.txt", "TestData.txt"),
    ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
    ("reviews.train", "reviews.dev", "reviews.test"),
    ("data/train-00000-of-00001-0a1b2c3d4e5f6071.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-0.jsonl"),
    ("train/pos/1.txt", "val/pos/1.txt", "test/pos/1.txt", "vocabulary.txt"),
    ("training_data/train_v2.jsonl", "training_data/eval_v2.jsonl", "training_data/test_hard.jsonl", "notes.txt"),
    ("corpus.txt", "valid.txt", "test.txt"),
]


@pytest.mark.parametrize("names", SPLIT_FOLDERS, ids=lambda names: names[0])
def test_a_folder_with_splits_trains_on_train_validates_on_valid_and_scores_test(names, tmp_path, capsys):
    members = {name: json.dumps({"text": name}) if name.endswith("jsonl") else name for name in names}
    for name, content in members.items():
        save(f"in/{name}", content)
    train, valid, test = ([name] for name in names[:3])
    for data in (("in",), spool("in/**/*", tmp_path), (save("a.zip", zipped(members)),)):
        assert read(data) == train
        assert read(held_out(data, (), ReadOptions())) == read(held_out((), data, ReadOptions())) == valid
        assert read(to_score(data, ReadOptions())) == read(data, split="test") == test
    assert "not from validation or test" in capsys.readouterr().err
    assert read(spool("in:test", tmp_path)) == read(f"in/{names[2]}") == test
    assert read(to_score(["in"], ReadOptions(split="dev")), split="dev") == valid
    assert {*train, *valid, *test} <= set(read("in", split="all"))
    for options in (ReadOptions(split="valid"), ReadOptions(split="all"), TrainRecipe(valid_fraction=0.1)):
        assert held_out(["in"], (), options) == ()


@pytest.mark.parametrize(
    "names",
    [
        ("train-journey.txt", "blood test.txt", "testimony.txt"),
        ("train.py", "test.py", "eval.py", "test/test_model.py"),
        ("train.txt", "more.txt"),
        ("test-1.txt", "test-2.txt"),
    ],
    ids=lambda names: names[0],
)
def test_the_words_alone_make_no_splits(names):
    for name in names:
        save(f"in/{name}", name)
    assert sorted(read("in")) == sorted(names) and held_out(["in"], (), ReadOptions()) == ()


def test_a_folder_named_in_an_older_tools_config_keeps_its_splits():
    for split in ("train", "valid", "test"):
        save(f"pairs/{split}.jsonl", json.dumps({"source": split, "target": split}))
    config = {"dataset_repo_name": "pairs", "pretrained_seq2seq_repo_name": "t5", "max_token_length": 64}
    recipe = recipe_for("seq2seq", {"config": save("statement.json", json.dumps(config))})
    sides = (recipe.data, held_out(recipe.data, recipe.valid, recipe))
    sources = [[row.values["source"] for row in open_corpus(side, recipe).rows()] for side in sides]
    assert sources == [["train"], ["valid"]]


def test_split_is_honoured_or_refused():
    for name in ("a/train.txt", "a/test_easy.txt", "a/test_hard.txt", "b/1.txt", "b/2.txt", "c/dev.txt", "c/test.txt"):
        save(name, name)
    for name in ("main.py", "train/loop.py", "test/loop.py"):
        save(f"program/{name}", name)
    assert read("program") == ["main.py", "train/loop.py"]
    assert read("a", split="test_hard") == ["a/test_hard.txt"]
    assert read(held_out(["a"], ["b"], ReadOptions(split="test")), split="test") == ["b/1.txt", "b/2.txt"]
    for name, split, message in [
        ("a", "dev", "train, test"),
        ("b", "test", "no split test"),
        ("c", None, "no split train"),
    ]:
        with pytest.raises(LmbookError, match=message):
            read(name, split=split)


def test_a_dataset_dict_keeps_its_splits_in_memory_and_on_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict({split: Dataset.from_dict({"text": [split]}) for split in ("test", "train", "dev")})
    splits.save_to_disk("saved")
    for data in (spool(splits, tmp_path), ("saved",)):
        sides = (data, held_out(data, (), ReadOptions()), to_score(data, ReadOptions()))
        assert list(map(read, sides)) == [["train"], ["dev"], ["test"]]


def test_a_listing_lasts_for_one_command():
    save("in/a.txt", "one")
    with one_listing():
        assert read("in") == ["one"]
        save("in/b.txt", "two")
        assert read("in") == ["one"]
    assert read("in") == ["one", "two"]
