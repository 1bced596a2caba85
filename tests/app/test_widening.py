"""`kindling synthesize` on tables and descriptions, and the recipes `faq` and `task`. The teacher is a stand-in."""

import json
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browsing import button, choose, field, open_tab, serving, upload
from embedders import save_embedder
from kindling.app.commands.synthesis.settings import SynthesizeSettings
from kindling.app.commands.synthesis.teacher import TEACHERS, Teacher
from kindling.app.recipes.reading import make_steps, read_recipe
from kindling.dataset.fingerprints import plain_form
from parrot import MARKUP
from support import kindling, read_rows, read_run, records, refusal, write_rows

FAQ = {"Where do I park my car?": "Behind the shop, in the yard with the two old oaks.", "What is the price?": "$5."}
SYNONYMS = {"car": "automobile", "price": "cost", "doctor": "physician"}
SORRY = "No idea."


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.send_response(200)
        self.end_headers()
        message = {"content": self.server.nonsense or self.reply(request, request["messages"][-1]["content"])}
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def reply(self, request, asked):
        mark = len(self.server.requests) if "OTHER" in asked else request["seed"]
        if "Message: " in asked:  # Five rewordings, and one that has drifted to another row.
            word = next(word for word in SYNONYMS if word in asked.partition("Message: ")[2])
            other = "price" if word == "car" else "car"
            lines = [f'{index}. "tell me about the {SYNONYMS[word]} no{mark}x{index}"' for index in range(1, 6)]
            return "\n".join(["Here you go:", *lines, f"drifted to the {other} no{mark}"])
        if "OTHER" in asked:
            return f"is the doctor in no{mark}\nanother automobile no{mark}"
        if "Job: " in asked:
            return "\n".join(f"{word} day no{mark}x{index}" for index in range(3) for word in ("good", "bad"))
        if "response_format" in request:
            return json.dumps({"label": "up" if "good" in asked else "sideways" if "odd" in asked else "down"})
        return "a shop" if "Who is being sent" in asked else asked.upper()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def teacher(monkeypatch, embedder):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("kindling.app.commands.synthesis.rewordings.UNCOVERED_LISTS", 4)
    write_faq(FAQ)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.nonsense = [], None
    server.named = {"teacher": f"http://127.0.0.1:{server.server_port}/v1#stand-in", "output": "rows.jsonl"}
    server.flags = server.named | {"data_path": "faq.csv", "embedding_model": embedder, "rewordings": 24}
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def write_faq(rows, header="question,answer"):
    Path("faq.csv").write_text("\n".join([header, *(f'{question},"{answer}"' for question, answer in rows.items())]))


def answers_about(*words, path="rows.jsonl"):
    rows = [row for row in read_rows(Path(path)) if "teacher" in row]
    return {row["answer"] for row in rows if any(word in row["question"] for word in words)}


def test_rewordings_get_the_users_answers_and_what_has_drifted_or_is_covered_is_dropped(teacher):
    said = kindling("synthesize", **teacher.flags, decline=SORRY).err
    rows = read_rows(Path("rows.jsonl"))
    assert {row["question"]: row["answer"] for row in rows if not row["generated"]} == FAQ
    assert [answers_about(word) for word in ("automobile", "cost", "doctor")] == [
        {each} for each in (*FAQ.values(), SORRY)
    ]
    assert not answers_about("rifted", "nother", "Here", '"', "1.") and "8 drifted to another meaning" in said
    assert any(row["answer"] == SORRY and plain_form(row["question"]) == "why is the sky blue" for row in rows)
    assert all(row["answer"] == FAQ.get(row["rewords"], SORRY) for row in rows if row["generated"])
    assert any(row.get("spliced") for row in rows)
    held_out = {plain_form(row["question"]) for row in rows if row["split"] == "validation"}
    assert held_out and held_out.isdisjoint(plain_form(row["question"]) for row in rows if row["split"] == "train")


def test_without_an_embedding_model_drift_is_kept_with_a_warning(teacher):
    said = kindling("synthesize", **teacher.flags | {"embedding_model": "none"}, decline="").err
    assert answers_about("rifted") and "is not noticed" in said
    assert {row["answer"] for row in read_rows(Path("rows.jsonl"))} == set(FAQ.values())


def test_rows_follow_their_source_and_keep_corrections(teacher):
    kindling("synthesize", **teacher.flags, decline=SORRY)
    rows = read_rows(Path("rows.jsonl"))
    corrected = next(row for row in rows if "automobile" in row["question"])
    corrected["answer"] = "Ask at the desk."
    added = {"question": "Mine?", "answer": "Yours."}
    write_rows(Path("rows.jsonl"), [*rows, added])
    teacher.requests.clear()
    kindling("synthesize", **teacher.flags, decline=SORRY)
    assert not teacher.requests and read_rows(Path("rows.jsonl")) == [*rows, added]

    write_faq(FAQ | {"What is the price?": "$6.", "Is there a doctor?": "On Mondays."})
    kindling("synthesize", **teacher.flags, decline="Pass.")
    rows = read_rows(Path("rows.jsonl"))
    assert corrected in rows and added in rows and not {"$5.", SORRY} & {row["answer"] for row in rows}
    assert (answers_about("cost"), answers_about("doctor", "physician")) == ({"$6."}, {"On Mondays."})
    assert answers_about("doctor", path="rows.jsonl.stale") == {SORRY}
    assert all("doctor" in each["messages"][-1]["content"] for each in teacher.requests)

    write_faq({"Is there a doctor?": "On Mondays."})
    kindling("synthesize", **teacher.flags, decline="Pass.")
    assert not answers_about("cost", "automobile") and corrected in read_rows(Path("rows.jsonl.stale"))


def test_one_question_with_two_answers_is_named_before_the_teacher_is_asked(teacher):
    write_faq(FAQ | {"what is the PRICE": "$9."})
    said = refusal("synthesize", **teacher.flags)
    assert "faq.csv, line 3" in said and "faq.csv, line 4" in said
    assert not teacher.requests and not Path("rows.jsonl").exists()


@pytest.mark.parametrize("flags", [{}, {"system": "Rate it.", "labels": "up,down"}])
def test_a_teacher_that_writes_nothing_usable_is_reported_with_its_reply(teacher, flags):
    teacher.nonsense = "I like geese."
    said = refusal("synthesize", **teacher.named | flags if flags else teacher.flags)
    assert "wrote nothing usable" in said and "I like geese." in said and not answers_about("geese")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"questions": 2}, "--questions does not apply"),
        ({"examples": 5}, "--examples does not apply"),
        ({"data_path": "rows.jsonl"}, "is the data that is read"),
        ({"data_path": "chats.jsonl"}, "more than a question and its answer"),
        ({"data_path": "texts.jsonl"}, "give --labels or --system"),
    ],
)
def test_what_cannot_be_widened_is_refused(teacher, flags, message):
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    write_rows(Path("chats.jsonl"), [{"messages": turns}])
    write_rows(Path("texts.jsonl"), [{"text": "A good day."}])
    assert message in refusal("synthesize", **teacher.flags | flags) and not teacher.requests


def test_a_table_of_labels_stays_one_and_declines_nothing(teacher):
    write_faq({"my car broke": "garage", "a car is stuck here now": "garage", "what a price": "billing"}, "text,label")
    kindling("synthesize", **teacher.flags)
    labels = Counter(record["messages"][-1]["content"] for record in records("rows.jsonl", "sft"))
    assert labels.keys() == {"garage", "billing"} and min(labels.values()) > 10
    assert "about garage" in str(teacher.requests)


def test_the_users_labeled_texts_are_spliced_before_any_teacher_is_asked(teacher):
    texts = {"so now my car has broken down": "garage", "please tell us what price this is": "billing"}
    write_faq(texts, "text,label")
    teacher.nonsense = "I like geese."
    refusal("synthesize", **teacher.flags)
    spliced = {row["text"].lower(): row["label"] for row in read_rows(Path("rows.jsonl")) if row.get("spliced")}
    assert set(spliced.values()) == {"garage", "billing"}
    assert all({"garage": "car", "billing": "price"}[label] in text for text, label in spliced.items())


def test_a_description_gives_inputs_and_the_teachers_answers_after_the_users_examples(teacher):
    write_rows(Path("shown.jsonl"), [{"prompt": "hi there", "response": "HI THERE"}])
    kindling("synthesize", **teacher.named, system="Shout it.", data_path="shown.jsonl", examples=18)
    rows = read_rows(Path("rows.jsonl"))
    assert [row["generated"] for row in rows] == [False] + [True] * (len(rows) - 1) and len(rows) > 6
    assert all((row["system"], row["answer"]) == ("Shout it.", row["question"].upper()) for row in rows)
    assert [turn["content"] for turn in teacher.requests[-1]["messages"][:3]] == ["Shout it.", "hi there", "HI THERE"]


@pytest.mark.parametrize("name", ["texts.txt", "texts.csv"])
def test_unlabeled_texts_get_one_of_the_labels_and_follow_their_file(teacher, name):
    header = "text\n" * name.endswith("csv")
    Path(name).write_text(f"{header}a good day\na bad day\nan odd day\n")
    said = kindling("synthesize", **teacher.named, data_path=name, labels="up, down").err
    labeled = {row["text"]: row["label"] for row in read_rows(Path("rows.jsonl"))}
    assert labeled == {"a good day": "up", "a bad day": "down"} and "1 with no usable answer" in said
    Path(name).write_text(f"{header}a good day\na good week\n")
    teacher.requests.clear()
    kindling("synthesize", **teacher.named, data_path=name, labels="up, down")
    assert [row["text"] for row in read_rows(Path("rows.jsonl"))] == ["a good day", "a good week"]
    assert len(teacher.requests) == 1


@pytest.mark.parametrize(("gigabytes", "minutes", "chosen"), [(99, 500, 0), (99, 13, 1), (99, 1, 2), (4, 500, 2)])
def test_the_default_teacher_is_the_best_that_fits_the_memory_and_the_time(monkeypatch, gigabytes, minutes, chosen):
    monkeypatch.setattr("kindling.app.commands.synthesis.teacher.free_memory", lambda _: 1e9 * gigabytes)
    assert Teacher(SynthesizeSettings(minutes=minutes), tokens_needed=10_000).name == TEACHERS[chosen].name


@pytest.mark.slow
def test_the_faq_recipe_scores_a_model_beside_search_and_follows_an_edit(teacher, parrot, embedder, monkeypatch):
    monkeypatch.setattr("kindling.app.commands.synthesis.rewordings.general_prompts", lambda: ["Hello?", "Ahoy!"])
    monkeypatch.setattr("kindling.app.commands.synthesis.rewordings.LIST_LENGTH", 24)  # For a quarter of the lists.
    write_rows(Path("mine.jsonl"), [{"question": "and the cost", "answer": "$5"}])
    flags = {"config": "faq", "teacher": teacher.named["teacher"], "from_weight": parrot, "embedding_model": embedder}
    said = kindling("quickstart", **flags, test_path="mine.jsonl")
    run = read_run(Path("out/faq/answers"))
    assert run["greedy"] and run["verdict"]["measure"] == "exact_match" and Path("out/faq/answers-f16.gguf").exists()
    assert "of the 2 answers that it was taught" in said.err and said.err.count("the search, which needs no") == 2
    searched = [float(line.split()[2]) for line in said.out.splitlines() if line.startswith("faq.csv")]
    assert len(searched) == 2 and min(searched) > 0.8

    write_faq(FAQ | {"What is the price?": "$6."})
    teacher.requests.clear()
    assert "Step 4 of 4" in kindling("quickstart", **flags, overwrite=True).err and not teacher.requests
    assert answers_about("cost", path="out/faq/rows.jsonl") == {"$6."}


def test_a_recipe_with_columns_leaves_out_the_search_that_cannot_read_them(caplog):
    steps = make_steps(read_recipe("faq"), {"data_path": ("faq.csv",)}, {"columns": "prompt=a,response=b"})
    assert steps[-1].settings.load_from == ("answers",) and "scores the model alone" in caplog.text
    steps[-1].settings.check_flags()


@pytest.mark.slow
def test_the_task_recipe_needs_only_a_description(teacher, parrot):
    flags = {"config": "task", "teacher": teacher.named["teacher"], "from_weight": parrot}
    assert "describe a job with --system" in refusal("quickstart", **flags)
    said = kindling("quickstart", **flags, system="Rate the day.", labels="up,down", minutes=0.05)
    run = read_run(Path("out/task/model"))
    assert (run["system"], sorted(run["labels"])) == ("Rate the day.", ["down", "up"])
    assert "out/task/rows.jsonl" in said.out and Path("out/task/model-f16.gguf").exists()


def test_on_the_page_generated_rows_are_corrected_before_they_are_trained_on(visit, teacher, embedder, parrot, jobs):
    shutil.copytree(parrot, jobs / "parrot")
    with serving(teacher=teacher.named["teacher"], embedding_model=str(embedder)) as address:
        page = visit(address)
        open_tab(page, "Train")
        choose(page, "Start from", "parrot")
        upload(page, "faq.csv")
        choose(page, "Goal", "Teach an FAQ")  # The data is still being read.
        expect(page.locator("#preview")).to_contain_text("2 rows, which begin")
        expect(field(page, "Goal")).to_have_value("Teach an FAQ")
        field(page, "Minutes").fill("0.05")
        button(page, "Write the rows").click()
        page.get_by_label("Show only rows with").fill("the automobile")
        first = page.locator(".generated").first
        expect(first).to_contain_text("tell me about the automobile")
        removed = first.locator("textarea").first.input_value()
        assert not (jobs / "faq/answers").exists()
        first.get_by_role("button").click()
        expect(first.locator("textarea").first).not_to_have_value(removed)
        first.locator("textarea").first.fill(MARKUP)
        button(page, "Train on these rows").click()
        expect(page.locator("#run-status")).to_contain_text("finished")
        expect(page.locator("#run .verdict")).to_contain_text("the change, with 95% confidence")
        expect(page.locator("#run .examples")).to_contain_text("expected")
        button(page, "Add rows to it").click()
        expect(field(page, "Start from")).to_have_value("faq/answers")
    questions = [row["question"] for row in read_rows(jobs / "faq/rows.jsonl")]
    assert MARKUP in questions and removed not in questions
