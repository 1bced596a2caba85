import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from document_files import save_article
from kindling.base.errors import UserError
from kindling.dataset.documents.search import index as indexing
from kindling.dataset.documents.search.index import DocumentIndex
from kindling.dataset.documents.search.passages import MAX_PASSAGE_BYTES, read_passages
from support import stories

FILLER = [" ".join(story.split()) for story in stories(40)]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(indexing, "MIN_FILE_AGE", -1)
    Path("docs").mkdir()


def index_of(**files):
    for name, text in files.items():
        Path("docs", name.replace("_", ".")).write_text(text, encoding="utf-8")
    return DocumentIndex(["docs"], Path("cache"))


def sources(index, question):
    index._next_scan = 0
    return [passage.source for passage in index.search(question, 5)]


def test_a_source_is_a_page_a_line_or_a_heading():
    save_article(Path("docs/a.pdf"), "Tales", [*FILLER, "The zebra " + FILLER[0]])
    save_article(Path("docs/b.docx"), "Birds", ["The ibis wades."])
    index = index_of(c_md=f"# Fish\n\n{FILLER[1] * 2}\n\n## Eels\n\n```\n# no heading\n```\nThe moray hides.")
    last_page = max(passage.last_page or 0 for passage in index.passages())
    assert last_page > 1
    assert sources(index, "zebras") == [f"a.pdf, page {last_page}"]
    assert sources(index, "ibis") == ['b.docx, under "Birds"']
    assert sources(index, "moray") == sources(index, "eel") == ["c.md, line 7"]
    assert sources(index, "What is the?") == []


@pytest.mark.parametrize("text", [" ".join(FILLER), "\n".join(FILLER), "山中有石。" * 900, "x" * 5000], ids=range(4))
def test_a_long_paragraph_is_split_within_the_limit_and_loses_nothing(text):
    Path("a.txt").write_text(text, encoding="utf-8")
    pieces = [passage.text for passage in read_passages(Path("a.txt"), "a.txt", print)]
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(MAX_PASSAGE_BYTES / 4 < len(piece.encode()) <= MAX_PASSAGE_BYTES for piece in pieces)
    assert all(piece[-1] in '.!?"。x' for piece in pieces)


@pytest.mark.parametrize(
    ("question", "file"),
    [
        ("悟空住在哪里？", "a"),
        ("猪", "b"),
        ("CAFE", "c"),
        ("where is the user name parsed", "d"),
        ("parseUserName", "d"),
        ("किताब", "e"),
        ('"cafe" AND NOT (text: * ^ \0 \ud800', "c"),
    ],
    ids=range(7),
)
def test_words_are_found_in_any_script_and_a_question_is_never_syntax(question, file):
    index = index_of(
        a_txt="孙悟空住在花果山。",
        b_txt="猪八戒来自高老庄。",
        c_txt="Un café.",
        d_js="parseUserName()",
        e_txt="यह किताब है",
        f_txt="कुतुब",
    )
    assert [source[0] for source in sources(index, question)] == [file]


def test_only_changed_files_are_read_again_and_an_open_index_follows_them(monkeypatch):
    index = index_of(a_txt="apples", b_txt="bananas", c_txt="cherries")
    read = []
    monkeypatch.setattr(indexing, "read_passages", lambda *given: read.append(given[1]) or read_passages(*given))
    assert (sources(index_of(), "apple"), read) == (["a.txt, line 1"], [])
    Path("docs/a.txt").write_text("\napricots")
    Path("docs/b.txt").rename("docs/d.txt")
    assert [sources(index, fruit) for fruit in ("apple", "apricot", "banana")] == [
        [],
        ["a.txt, line 2"],
        ["d.txt, line 1"],
    ]
    assert read == ["a.txt", "d.txt"]
    Path("docs").rename("away")
    assert sources(index, "cherry") == []
    Path("away").rename("docs")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sources, [index] * 8, ["cherry"] * 8)) == [["c.txt, line 1"]] * 8


def test_a_common_word_is_left_out_only_beside_a_rarer_one(monkeypatch):
    index = index_of(a_txt="red fox", b_txt="red hen", c_txt="red ant")
    assert len(sources(index, "red hen")) == 3
    monkeypatch.setattr("kindling.dataset.documents.search.bm25.MAX_MATCHES", 2)
    assert (sources(index, "red hen"), len(sources(index, "red"))) == (["b.txt, line 1"], 3)


def test_a_bad_file_is_named_each_time_and_the_others_are_searched(monkeypatch):
    warnings = []
    monkeypatch.setattr(indexing.log, "warning", warnings.append)
    for files in ({"a_pdf": "not one", "b_txt": "fine", "c_json": json.dumps("fine")}, {}):
        warnings.clear()
        assert sources(index_of(**files), "fine") == ["b.txt, line 1"]
        assert ["a.pdf is damaged" in warnings[0], "c.json" in warnings[1]] == [True, True]


def test_no_documents_and_a_damaged_index_each_have_a_message():
    with pytest.raises(UserError, match="no text to search in docs"):
        index_of()
    with pytest.raises(UserError, match="no file or folder 'owner/name'"):
        DocumentIndex(["owner/name"], Path("cache"))
    next(Path("cache").glob("*.sqlite")).write_bytes(b"rubbish" * 99)
    with pytest.raises(UserError, match="delete that file"):
        index_of(a_txt="a")
