"""Files as people save them give the same records as clean ones, or a message with the cause."""

import csv
import gzip
import io
import json
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kindling.dataset.layouts.fields import MAX_RECORD_CHARS
from support import exchange, kindling, records, refusal, spawn, write_rows

ROWS = [("What’s a “café”?", 'A place; you say "hi", then\nsit.\n\nOr not.'), ("2+2, please", "4"), ("a\tb", "ü – €")]
CLEAN = [{"messages": exchange(*row)} for row in ROWS]
OBJECTS = [{"question": question, "answer": answer} for question, answer in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(rows=(("Question", "Answer"), *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


TEXTS = {
    "lines.jsonl": LINES,
    "lines.json": LINES.replace('"4"', "4").replace("question", "QUESTION"),
    "lines.txt": "\n" + LINES.replace("}\n", "}\n  \n\n").rstrip(),
    "lines.csv": LINES.replace("}\n", "},\n"),
    "array.jsonl": json.dumps(OBJECTS, ensure_ascii=False),
    "indented.json": json.dumps(OBJECTS, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=1),
    "plain.csv": table(),
    "QUOTED.CSV": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode text.txt": table(delimiter="\t"),
    "title.csv": "My questions, and answers\nExported today,,\n\n" + table() + ",,\n\n",
    "padded.csv": table([("", " question ", "ANSWER", ""), *((number, *row, "") for number, row in enumerate(ROWS))]),
    "joined.csv": table([("question", "answer"), ROWS[0], ("question", "answer"), *ROWS[1:]]),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", TEXTS)
def test_every_container_saved_in_every_way_gives_the_same_records(name, tmp_path):
    for saving, encode in SAVINGS.items():
        assert records(save(tmp_path / (name + ".gz" * (saving == "gzip")), encode(TEXTS[name])), "sft") == CLEAN, (
            saving
        )


CELLS = st.text(st.sampled_from('ab ,;\t"\n\u2028\x85|é'), min_size=1).map(lambda text: f"x{text}")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_cells_survive_a_table_and_json_lines(tmp_path, rows, delimiter):
    expected = [{"messages": exchange(*row)} for row in rows]
    assert (
        records(save(tmp_path / "a.csv", table([("prompt", "reply"), *rows], delimiter=delimiter)), "sft") == expected
    )
    assert records(write_rows(tmp_path / "a.jsonl", expected), "sft") == expected


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    rows = [('"Hi" means what?', "hello"), ("Size?", '5"'), ('"Unclosed', "yes"), ("last", "row")]
    path = save(tmp_path / "a.tsv", "".join(f"{left}\t{right}\n" for left, right in [("q", "a"), *rows]))
    assert records(path, "sft") == [{"messages": exchange(*row)} for row in rows]


def test_parquet_gives_what_json_does(tmp_path):
    calls = [{"function": {"name": name, "arguments": {name: 1}}} for name in "fg"]
    nested = [
        {"messages": [*exchange("Go."), {"role": "assistant", "content": None, "tool_calls": [call]}]} for call in calls
    ]
    for rows in (OBJECTS, nested):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
        assert records(tmp_path / "a.parquet", "sft") == records(write_rows(tmp_path / "a.jsonl", rows), "sft")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("孙悟空大闹天宫", "gb18030"),
        ("Dobrý večer", "cp1250"),
        ("Où est la gare ? À côté de l’hôtel.", "cp1252"),
        ("Привет, как дела?", "cp1251"),
    ],
)
def test_an_encoding_that_is_not_unicode_is_detected_and_named(text, encoding, tmp_path):
    paths = [save(tmp_path / f"{name}.txt", f"one\n{text}".encode(name)) for name in ("utf-8", encoding)]
    assert records(paths, "pretrain") == [{"text": f"one\n{text}"}] * 2
    said = kindling("inspect --json", data_path=paths).err
    assert (f"{encoding}.txt: read as {encoding}" in said, "utf-8.txt" in said) == (True, False)
    assert records(paths, "pretrain", encoding=encoding) == [{"text": f"one\n{text}"}] * 2


def test_text_with_many_control_characters_is_still_text(tmp_path):
    text = "\x1b[1mé\x1b[0m\x01" * 9
    assert records(save(tmp_path / "a.txt", text), "pretrain") == [{"text": text}]


def test_ascii_is_not_remarked_on(tmp_path):
    assert "read as" not in kindling("inspect --json", data_path=save(tmp_path / "a.txt", "Plain.")).err


def test_the_encoding_flag_overrides_the_detection(tmp_path):
    path = save(tmp_path / "a.txt", "Dobrý večer".encode("cp1250"))
    assert records(path, "pretrain", encoding="cp1252") == [{"text": "Dobrý veèer"}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(encoding, tmp_path):
    text = "A plain line of English.\n" * 20_000 + "We met at the café."
    assert records(save(tmp_path / "a.txt", text.encode(encoding)), "pretrain") == [{"text": text}]


def test_a_stray_byte_does_not_garble_a_utf8_file(tmp_path):
    path = save(tmp_path / "a.txt", "café\n".encode() * 9 + b"caf\xe9 noir\n")
    assert "a.txt, line 10: this is not UTF-8" in refusal("inspect --json", data_path=path)


def test_a_long_document_comes_back_whole_whatever_the_block_size(tmp_path, monkeypatch):
    documents = ["word " * 3000 + "end", "字" * 7000, "short"]
    monkeypatch.setattr("kindling.dataset.files.containers.BLOCK_SIZE", 1001)
    path = save(tmp_path / "a.md", "\n<|endoftext|>\n".join(documents))
    assert records(path, "pretrain") == [{"text": text} for text in documents]


def test_a_folder_passes_over_hidden_files_and_lists_unread_ones(tmp_path):
    for name in ("a.md", "deep/b [1].TXT", ".DS_Store", "._a.md", ".obsidian/app.json", "paper.pdf", "letter.docx"):
        save(tmp_path / "notes" / name, name)
    outcome = kindling("inspect --json", data_path="notes")
    assert outcome.out.splitlines() == ['{"text": "a.md"}', '{"text": "deep/b [1].TXT"}']
    assert ("paper.pdf" in outcome.err, "letter.docx" in outcome.err, "DS_Store" in outcome.err) == (True, True, False)
    assert len(records("notes/**", "pretrain")) == 2
    assert records("notes/*.md", "pretrain") == [{"text": "a.md"}]
    assert len(records("notes/deep/b [1].TXT", "pretrain")) == 1


def test_a_readme_beside_the_data_is_listed_and_not_read(tmp_path):
    save(tmp_path / "set/README.md", "About this data.")
    save(tmp_path / "set/train.jsonl", LINES)
    for flags in ({"stage": "sft"}, {}):
        outcome = kindling("inspect --json", data_path="set", **flags)
        assert (len(outcome.out.splitlines()), "README.md" in outcome.err) == (3, True)


GOOD = '{"question": "q", "answer": "a"}\n'
MALFORMED = {
    "cut.jsonl": (GOOD + '{"question": "q", "ans\n' + GOOD, "line 2: the record is not valid JSON"),
    "first.jsonl": ("oops\n" + GOOD * 2, "line 1: the record is not valid JSON"),
    "missing.jsonl": (GOOD + '\n{"question": "q"}\n' + GOOD, "line 3: answer is missing"),
    "type.jsonl": (GOOD * 2 + '{"question": "q", "answer": [1]}', "line 3: answer[0] should be an object"),
    "role.json": (f'[\n{GOOD},{GOOD},{{"messages": [{{"role": "wizard"}}]}}]', "line 4: messages[0].role is 'wizard'"),
    "surrogate.jsonl": (GOOD * 2 + '{"question": "\\ud800", "answer": "a"}', "line 3: question holds half of a"),
    "deep.jsonl": (GOOD * 2 + '{"a": ' + "[" * 99 + "]" * 99 + "}", "limit of 64 levels"),
    "deeper.jsonl": (GOOD * 2 + "[" * 100_000, "limit of 64 levels"),
    "large.jsonl": (GOOD + GOOD.replace('"a"', f'"{"a" * MAX_RECORD_CHARS}"') + GOOD, "limit of 16,000,000"),
    "long.jsonl": (GOOD * 2 + json.dumps({"messages": exchange(*"ab" * 501)}), "limit of 1,000 turns"),
    "comma.csv": ('q,a\n"two\nlines",a\none, two,three\nq,a2\n', "line 4: the row has 3 cells for 2 columns"),
    "short.csv": ("q,a\n1,2\n3\n5,6\n", "line 3: a is missing"),
    "quote.csv": ('q,a\n1,"open\n3,4\n5,6\n', "line 2: a quoted cell does not end"),
    "large.csv": (f"q,a\n1,2\n3,{'4' * MAX_RECORD_CHARS}44\n5,6\n", "line 3: the record is longer"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_record_stops_the_run_or_is_skipped_and_counted(name, tmp_path):
    content, message = MALFORMED[name]
    flags = {"data_path": save(tmp_path / name, content), "stage": "sft"}
    said = refusal("inspect --json", **flags)
    assert all(part in said for part in (name, message, "--skip_bad_rows"))
    outcome = kindling("inspect --json", **flags, skip_bad_rows=1)
    assert (len(outcome.out.splitlines()), "1 skipped as malformed" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "it is empty"),
        ("a.csv", "question,answer\n", "it is empty"),
        ("a.txt", "Once upon a time.", "holds plain text"),
        ("a.json", f"[{GOOD},{GOOD}", "line 3: the JSON ends before its closing ]"),
        ("a.csv", "Ask;Tell\n1;2\n3;4\n", "its fields are Ask, Tell"),
        ("a.csv", "q,a,a\n1,2,3\n", "a is the name of two columns"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 999)[:-20], "cut-off gzip"),
        ("a.parquet", b"PAR1 and no more", "cut-off Parquet"),
        ("a.txt", b"%PDF-1.7", "is damaged, or is no PDF"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
        ("a.bin", bytes(range(256)), "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_refused_even_when_skipping(name, content, message, tmp_path):
    assert message in refusal("inspect --json", data_path=save(tmp_path / name, content), stage="sft", skip_bad_rows=1)


def test_a_valid_record_that_teaches_nothing_is_skipped_and_counted(tmp_path):
    rows = [{"prompt": "q", "chosen": a, "rejected": b} for a, b in (("a", "b"), ("a", "a "), ("", "b"), ("a", None))]
    outcome = kindling("inspect --json", data_path=write_rows(tmp_path / "a.jsonl", rows))
    assert all(
        part in outcome.err
        for part in ("1 of 4 records", "1 skipped for having two identical", "2 skipped for having an empty")
    )


def test_hub_paths_fetch_only_the_files_named(hub):
    def inspect(path):
        process = spawn("inspect --json", {"stdout": subprocess.PIPE}, data_path=f"hf://datasets/someone/name{path}")
        out, err = process.communicate()
        return [json.loads(line) for line in out.splitlines()] if process.returncode == 0 else err

    hub.files = {"data/train-0.jsonl": LINES.encode(), "data/train-1.csv": table().encode(), "data/test.jsonl": b"{"}
    assert inspect("/data/train-*") == CLEAN * 2
    assert "data/test.jsonl" not in hub.fetched
    assert "has no absent.csv" in inspect("/absent.csv")
    hub.refuse(None)
    assert inspect("/data/train-1.csv") == CLEAN
    assert "should name a dataset" in refusal("inspect", data_path="hf://datasets/someone")
