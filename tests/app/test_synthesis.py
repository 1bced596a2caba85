"""`kindling synthesize` and the notes recipe. The teacher is a stand-in server on loopback, or a tiny model."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from kindling.app.commands.synthesis import questions
from kindling.app.commands.synthesis.questions import Pair, read_pairs
from kindling.app.commands.synthesis.rows import DECLINE, fault
from kindling.app.inference_settings import DocumentSettings
from kindling.app.recipes.reading import BUILT_IN_RECIPES, make_steps, read_recipe
from kindling.dataset.documents.search.passages import Passage
from kindling.device.settings import DeviceSettings
from kindling.eval.client import open_teacher
from kindling.trainer.algorithm import Stage
from support import exchange, kindling, read_rows, read_run, records, refusal, write_rows

NAMES = [first + last for first in ("Bo", "Ka", "Mi", "Zu") for last in ("lan", "rek", "sor", "tip", "vud")]


class StandInTeacher(ThreadingHTTPServer):
    """It writes one good pair, the same again, and one that is made up. `trouble` may give another response."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1#stand-in"
        self.asked, self.requests, self.closing = [], [], threading.Event()
        self.trouble = lambda name: None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name, number = re.search(r"farmer (\w+) keeps (\d+)", request["messages"][0]["content"]).groups()
        self.server.asked.append(name)
        self.server.requests.append(request)
        good = {"question": f"How many geese does {name} keep?", "answer": int(number)}
        content = json.dumps({"pairs": [good, good, {"question": f"Where is {name}?", "answer": "Paris"}]})
        trouble = self.server.trouble(name)
        if trouble == "slow":
            self.server.closing.wait()
            return
        message = {"content": "I like geese." if trouble == "nonsense" else f"```json\n{content}\n```"}
        with suppress(OSError):
            self.send_response(trouble if isinstance(trouble, int) else 200)
            self.end_headers()
            self.wfile.write(
                b"<html>" if trouble == "html" else json.dumps({"choices": [{"message": message}]}).encode()
            )

    def log_message(self, *_):
        pass


@pytest.fixture
def teacher(monkeypatch):
    monkeypatch.setattr("kindling.eval.client.FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("docs").mkdir()
    for number, name in enumerate(NAMES, start=11):
        Path(f"docs/{number}x.txt").write_text(f"The farmer {name} keeps {number} geese.")
    server = StandInTeacher()
    server.flags = {"data_path": "docs", "teacher": server.url, "output": "rows.jsonl"}
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_rows_have_the_prompt_of_documents_and_their_source_and_drops_are_counted(teacher):
    said = kindling("synthesize", **teacher.flags, unanswerable=0.5).err
    assert all(part in said for part in ("20 repeated", "20 not supported by the passage", "20 of 20 passages"))
    assert teacher.requests[0]["response_format"]["json_schema"]["schema"] == questions.pairs_schema(3)
    rows = read_rows(Path("rows.jsonl"))
    documents = DocumentSettings(documents=("docs",)).open("out", DeviceSettings())
    for row in rows:
        prompt, reply = (message["content"] for message in row["messages"])
        number = row["source"].removesuffix("x.txt, line 1")
        assert (row["generated"], row["teacher"]) == (True, teacher.url)
        assert (reply, f"keeps {number}" in prompt) == ((number, True) if row["answerable"] else (DECLINE, False))
        assert (documents.ground(exchange(row["asked"]), None, 9).messages == row["messages"][:1]) == row["answerable"]
    assert sum(row["answerable"] for row in rows) == 20 < len(rows) < 40
    assert [record["messages"] for record in records("rows.jsonl", "sft")] == [row["messages"] for row in rows]


def test_a_held_out_passage_is_in_no_row(teacher):
    kindling("synthesize", **teacher.flags, test_output="test.jsonl", unanswerable=1)
    held_out = [row["question"].split()[-2] for row in read_rows(Path("test.jsonl"))]
    assert 0 < len(held_out) < 8
    assert [name for name in NAMES if name not in Path("rows.jsonl").read_text()] == sorted(held_out)


@pytest.mark.parametrize(("trouble", "message"), [(429, "answered 429"), ("slow", "timed out"), ("html", "not return")])
def test_a_failing_teacher_is_retried_then_reported_and_the_run_continues_later(teacher, trouble, message):
    kindling("synthesize", **teacher.flags | {"output": "whole.jsonl"})
    last = teacher.asked[-1]
    teacher.asked.clear()
    teacher.trouble = lambda name: trouble if name == last else None
    said = refusal("synthesize", **teacher.flags, timeout=0.4 if trouble == "slow" else 60)
    assert (message in said, "Kept: " in said, teacher.asked.count(last)) == (True, True, 4)
    assert len(read_rows(Path("rows.jsonl"))) >= 16
    with Path("rows.jsonl").open("a") as file:
        file.write('{"messages": [{"ro')  # As a kill would leave it.
    teacher.asked.clear()
    teacher.trouble = lambda name: trouble if trouble == 429 and teacher.asked.count(name) < 3 else None
    assert "20 repeated" in kindling("synthesize", **teacher.flags).err
    assert len(set(teacher.asked)) <= 4
    assert Path("rows.jsonl").read_text() == Path("whole.jsonl").read_text()


def test_nonsense_is_retried_and_reported_and_a_wrong_key_is_not_retried(teacher):
    teacher.trouble = lambda name: "nonsense"
    assert "'I like geese.'" in refusal("synthesize", **teacher.flags)
    assert (len(teacher.asked), Path("rows.jsonl").exists()) == (24, False)
    teacher.trouble = lambda name: "nonsense" if name == NAMES[0] else None
    assert "nonsense for 1 passage" in kindling("synthesize", **teacher.flags).err
    before = Path("rows.jsonl").read_text()
    teacher.asked.clear()
    teacher.trouble = lambda name: 401
    assert "--api_key" in refusal("synthesize", **teacher.flags, overwrite=1)
    asked = list(teacher.asked)  # Requests that were already sent may still be arriving.
    assert (len(asked), Path("rows.jsonl").read_text()) == (len(set(asked)), before)


def test_other_files_and_other_settings_are_not_mixed_into_a_run(teacher):
    Path("mine.jsonl").write_text("mine")
    assert "already exists" in refusal("synthesize", **teacher.flags | {"output": "mine.jsonl"})
    assert "already exists" in refusal("synthesize", **teacher.flags, test_output="mine.jsonl")
    assert "time is up, with 12 passages" in kindling("synthesize", **teacher.flags, minutes=1e-9).err
    assert "another --questions: 3" in refusal("synthesize", **teacher.flags, questions=2)
    assert "--decline does not apply" in refusal("synthesize", **teacher.flags, decline="No.")
    assert "--api_key does not apply" in refusal("synthesize", data_path="docs", teacher="local", api_key="a")


def test_overwrite_never_replaces_the_users_own_rows(teacher):
    kindling("synthesize", **teacher.flags, limit=2)
    generated = read_rows(Path("rows.jsonl"))
    own = [{"messages": exchange("Mine?", "Yes.")}]
    for flag, name, rows in (
        ("output", "mine.jsonl", own),
        ("output", "copy.jsonl", generated),
        ("test_output", "copy.jsonl", generated),
        ("output", "rows.jsonl", generated + own),
    ):
        path = write_rows(Path(name), rows)
        assert f"{name} already exists, and has rows" in refusal(
            "synthesize", **teacher.flags | {flag: name}, overwrite=1
        )
        assert read_rows(path) == rows


@pytest.mark.parametrize("trouble", [401, "nonsense"])
def test_the_old_rows_stay_until_their_replacement_is_whole(teacher, trouble):
    flags, files = teacher.flags | {"test_output": "test.jsonl"}, [Path("rows.jsonl"), Path("test.jsonl")]
    kindling("synthesize", **flags, unanswerable=1)
    old, last = list(map(read_rows, files)), teacher.asked[-1]
    teacher.trouble = lambda name: trouble if name == last else None
    assert "without --overwrite" in refusal("synthesize", **flags, unanswerable=0, overwrite=1)
    assert list(map(read_rows, files)) == old
    teacher.trouble = lambda name: None
    kindling("synthesize", **flags, unanswerable=0)
    for path, rows in zip(files, old, strict=True):
        assert sorted(read_rows(path), key=str) == sorted((row for row in rows if row.get("answerable", True)), key=str)
    assert (read_rows(files[0]) != old[0], list(Path().glob("*.replacement"))) == (True, [])


@pytest.mark.parametrize("is_from_an_earlier_version", [False, True])
def test_rows_follow_their_passages(teacher, is_from_an_earlier_version):
    path, own = Path("rows.jsonl"), {"messages": exchange("Mine?", "Yes.")}
    kindling("synthesize", **teacher.flags, unanswerable=0.5)
    old = read_rows(path)
    for row in old if is_from_an_earlier_version else ():
        del row["passage_hashes"]
    write_rows(path, [own, *old])
    Path("docs/11x.txt").write_text("The farmer Bolan keeps 77 geese.")
    Path("docs/12x.txt").unlink()
    assert "Moved to rows.jsonl.stale" in kindling("synthesize", **teacher.flags, unanswerable=0.5).err
    first, *rows = read_rows(path)
    answers = sorted(int(row["messages"][1]["content"]) for row in rows if row["answerable"])
    assert (first, answers) == (own, [*range(13, 31), 77])
    assert is_from_an_earlier_version or not re.search("keeps 1[12] ", path.read_text())
    assert all(row in rows + read_rows(Path("rows.jsonl.stale")) for row in old)
    teacher.asked.clear()
    kindling("synthesize", **teacher.flags, unanswerable=0.5)
    assert (teacher.asked, read_rows(path)[1:]) == ([], rows)


def test_a_passage_is_asked_about_again_when_its_heading_changes_or_its_rival_goes(teacher):
    flags = teacher.flags | {"data_path": "few", "unanswerable": 0}
    Path("few").mkdir()
    Path("few/a.md").write_text("# Spring\n\nThe farmer Newt keeps 5 geese.")
    kindling("synthesize", **flags)
    Path("few/a.md").write_text("# Autumn\n\nThe farmer Newt keeps 5 geese.")
    Path("few/b.md").write_text("# Winter\n\nThe farmer Newt keeps 6 geese.")
    for remaining in ("Autumn|Winter", "Autumn"):
        kindling("synthesize", **flags)
        (row,) = read_rows(Path("rows.jsonl"))
        assert set(re.findall("Spring|Autumn|Winter", row["messages"][0]["content"])) == set(remaining.split("|"))
        Path("few/b.md").unlink(missing_ok=True)
    assert row["messages"][1]["content"] == "5"


def test_even_a_tiny_local_teacher_writes_under_the_schema(tuned, monkeypatch):
    monkeypatch.setattr(questions, "MAX_QUESTION_CHARS", 8)
    monkeypatch.setattr(questions, "MAX_ANSWER_CHARS", 4)
    monkeypatch.setattr(questions, "TOKENS_PER_PAIR", 400)  # It writes all the white space that it may.
    teacher = open_teacher(str(tuned), Path("out"), DeviceSettings(), api_key=None, timeout=1)
    ((_, _, reply),) = questions.ask_about(teacher, [Passage("a", "", "The fox")], 1, temperature=0.3, seed=0)
    assert [list(pair) for pair in json.loads(reply)["pairs"]] == [["question", "answer"]]


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("When was Tesla born?", "1856", None),
        ("特斯拉死于哪个城市？", "纽约", None),
        ("When was Tesla born?", "1857", "not supported"),
        ("In which year did Edison open his laboratory?", "1856", "not supported"),
        ("Was Tesla born in 1856?", "1856", "answer in the question"),
    ],
)
def test_a_pair_needs_the_support_of_one_sentence(question, answer, reason):
    passage = Passage("a", "Tesla", "He was born in 1856. Edison opened a laboratory that year. 特斯拉死于纽约市。")
    found = fault(Pair(question, answer), passage)
    assert reason in found if reason else found is None


@pytest.mark.parametrize("reply", ["", "{", '{"pairs": 1}', '{"pairs": [{"question": "a", "answer": null}]}', "[{}]"])
def test_nonsense_gives_no_pairs(reply):
    assert read_pairs(reply) == []


def test_the_notes_recipe_runs_once_keeps_the_users_edits_and_notices_changed_documents(teacher, tuned):
    recipe = read_recipe("notes").path.read_text().replace("epochs = 2", "max_steps = 2").partition("[export]")[0]
    Path("notes.toml").write_text(recipe.replace("limit = 200", "max_new_tokens = 3"))
    flags = {"config": "notes.toml", "data_path": "docs", "teacher": teacher.url, "from_weight": tuned}
    teacher.trouble = lambda name: 503 if len(teacher.asked) > 10 else None
    assert "Kept: " in refusal("quickstart", **flags)
    teacher.trouble = lambda name: None
    outcome = kindling("quickstart", **flags)
    assert [outcome.out.count(text) for text in ("holds_answer", "answer_in_passages", str(tuned))] == [2, 1, 2]
    assert read_run(Path("out/notes/answers"))["status"] == "finished"
    teacher.asked.clear()
    Path("out/notes/held_out.jsonl").write_text("")
    said = kindling("quickstart", **flags).err
    assert (said.count("Done before"), said.count("Nothing is measured")) == (2, 2)
    pairs = Path("out/notes/pairs.jsonl")
    edited = "".join(pairs.read_text().splitlines(keepends=True)[1:])
    pairs.write_text(edited)
    assert "step answers would replace" in refusal("quickstart", **flags)
    Path("docs/new.txt").write_text("The farmer Newt keeps 99 geese.")
    assert "step synthesize would replace" in refusal("quickstart", **flags)
    assert (teacher.asked, pairs.read_text()) == ([], edited)
    kindling("quickstart", **flags, overwrite=1)
    assert ("Newt" in teacher.asked, Path("out/notes/pairs.jsonl.old").read_text()) == (True, edited)


@pytest.mark.parametrize("name", ["classify", "gsm8k", "notes"])
def test_from_weight_names_the_start_of_the_first_training_step_only(name):
    recipe = read_recipe(name)
    steps = make_steps(recipe, recipe.shared, {"from_weight": "mine"})
    first, *later = (step.settings.flat()["from_weight"] for step in steps if isinstance(step.action, Stage))
    assert (first, "mine" in later) == ("mine", False)
    assert "applies to a recipe" in refusal("quickstart", from_weight="mine")


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_every_recipe_takes_data_path_and_minutes(name):
    recipe = read_recipe(name)
    steps = [step.settings.flat() for step in make_steps(recipe, recipe.shared, {"data_path": ("a",), "minutes": 7})]
    assert steps[0]["data_path"] == ("a",)
    assert sum(step.get("minutes") or 0 for step in steps) == pytest.approx(7)
