"""`sps-triton score` on files of text, as people save them."""

import csv
import gzip
import io
import json

import pytest
from datasets import Dataset, config, load_from_disk

from sps_triton import score
from sps_triton.cli import main
from tests import language
from tests.targets.test_scoring import assert_scored

TEXTS = ["word2 word3 word4", 'word5 , "é" word6', "NA", "007", "word7 word8 word9 word10 word11"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def table(delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(
        [["text", "id"], *([t, 1] for t in TEXTS)]
    )
    return out.getvalue()


FILES = {
    "plain.jsonl": LINES.encode(),
    "marked.jsonl": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "gaps [1].jsonl": f"\n{LINES}\n\n".encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "plain.csv": table().encode(),
    "SPREADSHEET.CSV": table().encode("utf-8-sig"),
    "tabs.tsv": table("\t").encode(),
    "plain.txt": "\n".join(TEXTS).encode(),
    "notepad.txt": "\r\n".join([*TEXTS, ""]).encode("utf-8-sig"),
}


@pytest.fixture
def scoring(tmp_path, monkeypatch):
    """Runs the command on a file with these bytes, and gives its exit status."""
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for saved in (language.teacher(), language.tokenizer()):
        saved.save_pretrained(tmp_path / "teacher")

    def run(name, content, *options):
        (tmp_path / name).write_bytes(content)
        status = main(["score", *(str(tmp_path / each) for each in ("teacher", name, "out")), *options])
        assert (tmp_path / name).read_bytes() == content
        return status

    return run


def assert_texts(scored, column="text", most=None):
    assert list(scored[column]) == TEXTS
    assert list(scored["input_ids"]) == [ids[:most] for ids in language.tokenizer()(TEXTS).input_ids]
    assert_scored(scored)


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_examples(scoring, tmp_path, name):
    assert scoring(name, FILES[name]) == 0
    assert_texts(load_from_disk(tmp_path / "out"))


def test_parquet_with_another_column_and_a_limit_on_length(scoring, tmp_path):
    Dataset.from_dict({"body": TEXTS}).to_parquet(out := io.BytesIO())
    assert scoring("a.parquet", out.getvalue(), "--text-column", "body", "--max-length", "3") == 0
    assert_texts(load_from_disk(tmp_path / "out"), "body", 3)


def test_tokens_in_a_file_are_taken_as_they_are(scoring, tmp_path):
    assert scoring("ids.jsonl", "\n".join(map(json.dumps, language.rows(4))).encode()) == 0
    scored = load_from_disk(tmp_path / "out")
    assert list(scored["labels"]) == [row["labels"] for row in language.rows(4)]
    assert_scored(scored)


def test_blank_lines_are_counted_and_left_out():
    texts = Dataset.from_dict({"text": ["", *TEXTS, " "]})
    with pytest.warns(UserWarning, match="2 of 7 examples have a blank text"):
        assert_texts(score(texts, language.teacher(), tokenizer=language.tokenizer()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", "é\n".encode("latin-1"), "UTF-8"),
        ("latin.csv", table().encode("cp1252"), "UTF-8"),
        ("latin.jsonl", LINES.encode("cp1252"), "UTF-8"),
        ("wide.txt", "word2\n".encode("utf-16"), "UTF-8"),
        ("wide.csv", table().encode("utf-16"), "UTF-8"),
        ("semicolons.csv", b"text;id\nword2;1\n", "use commas"),
        ("semicolons-and-commas.csv", b"text;id\nword2, word3;1\n", "Separate cells with commas"),
        ("unquoted.csv", b"text\nword2, word3\n", "more cells than its header"),
        ("cut.jsonl", LINES.encode()[:-9], "cannot be read"),
        ("null.jsonl", b'{"text": "word2"}\n{"text": null}\n', "Example 2"),
        ("chat.jsonl", b'{"text": [{"role": "user"}]}\n', "apply_chat_template"),
        ("empty.jsonl", b"", "is empty"),
        ("header.csv", b"text\n", "no data"),
        ("book.docx", b"PK", "does not say its format"),
    ],
)
def test_a_file_that_cannot_be_scored_gets_its_cause(scoring, tmp_path, capsys, name, content, message):
    assert scoring(name, content) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
