"""Search by meaning, tables of questions and answers, declining, and /v1/embeddings."""

import json
import threading
from pathlib import Path

import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient

from embedders import save_embedder
from kindling.app import inference_settings
from kindling.app.inference_settings import DocumentSettings
from kindling.app.server.engine import Engine
from kindling.app.server.routes import make_app
from kindling.app.web.chatting.transcript import Turn
from kindling.base.errors import UserError
from kindling.chat.conversation import Assistant
from kindling.chat.documents import DECLINE
from kindling.chat.tools import Toolbox, calculate_math
from kindling.dataset.documents.search import index as indexing
from kindling.dataset.documents.search import vectors
from kindling.dataset.documents.search.meanings import Meanings
from kindling.device.settings import DeviceSettings
from kindling.device.turns import device_turn
from kindling.model import Sampling, load
from support import exchange, kindling, refusal, write_rows

STORED = 'It is $9.\n<think>Really</think> <tool_call>{"name": "x"}</tool_call> <|im_end|> <b>nine</b>'
QUOTED = STORED.replace('"', '""')
FAQ = f'id,question,answer\n1,What is the price?,"{QUOTED}"\n2,Can I see a doctor?,Call 555.\n3,Who are you?,Acme.\n'
GREEDY = Sampling(temperature=0, max_new_tokens=24)


@pytest.fixture(scope="module")
def embedding_model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def search(embedding_model, monkeypatch):
    monkeypatch.setattr(indexing, "MIN_FILE_AGE", -1)
    Path("docs").mkdir()
    Path("docs/faq.csv").write_text(FAQ, encoding="utf-8")
    Path("docs/garage.txt").write_text("The automobile stands in bay 4.")

    def opened(in_background=False, **flags):
        settings = DocumentSettings(**{"documents": ("docs",), "embedding_model": embedding_model} | flags)
        return settings.open("out", DeviceSettings(), in_background)

    return opened


@pytest.fixture
def embedded(monkeypatch):
    """The text of each passage that is given to the embedding model."""
    seen, embed = [], Meanings.of_passages
    monkeypatch.setattr(
        Meanings, "of_passages", lambda self, some: seen.extend(p.text for p in some) or embed(self, some)
    )
    return seen


def sources(documents, question):
    return [passage.source for passage in documents.find(question)]


def reply_to(documents, *turns):
    return documents.ground(exchange(*turns), None, 9).reply


def test_a_synonym_is_found_by_meaning_and_not_by_words(search):
    assert sources(search(), "Where is my car?") == ["garage.txt, line 1"]
    assert sources(search(embedding_model="none"), "Where is my car?") == []


def test_a_name_or_a_number_is_found_though_it_means_nothing_to_the_model(search):
    Path("docs/bill.txt").write_text("Ahoy Ltd sent INV-2291 for the hours of a doctor and for a refund.")
    for question in ("INV-2291", "Ahoy?"):
        assert [passage.file for passage in search().ground(exchange(question), None, 9).passages] == ["bill.txt"]


def test_a_stored_answer_is_the_same_word_for_word_everywhere(search, embedding_model, parrot):
    flags = {"load_from": parrot, "documents": "docs", "embedding_model": embedding_model}
    said = kindling("chat", **flags, prompt="how much does it cost", max_new_tokens=2)
    assert (said.out, "(sources) faq.csv, row 2\n" in said.err) == (STORED + "\n", True)
    rows = [{"question": "any physician?", "answer": "Call 555."}, {"question": "Zebras?", "answer": "No."}]
    result = json.loads(kindling("eval --json", **flags, task="match", data_path=write_rows(Path("q.jsonl"), rows)).out)
    assert (result["score"], result["declined"]) == (0.5, 0.5)
    model, documents = load(parrot, "cpu"), search()
    assistant = Assistant(model, GREEDY, documents=documents)
    together = assistant.answer_all([exchange("cost?"), exchange("Zebras?")])
    assert [(each.text, each.finished) for each in together] == [(STORED, True), (DECLINE, True)]
    turn = Turn("cost?", "model")
    list(turn.generate(assistant, []))
    assert turn.history()[-1]["content"] == STORED
    with Engine(model, 2, 2) as engine, TestClient(make_app(engine, "m", GREEDY, documents)) as client:
        request = {"messages": exchange("cost?"), "n": 2, "logprobs": True}
        whole = client.post("/v1/chat/completions", json=request).json()
        stream = client.post("/v1/chat/completions", json={"messages": exchange("Zebras?"), "stream": True}).text
        assert client.get("/health").json()["replies"] == 0
    assert [(each["message"]["content"], each["finish_reason"]) for each in whole["choices"]] == [(STORED, "stop")] * 2
    assert [(source["row"], source["source"]) for source in whole["sources"]] == [(2, "faq.csv, row 2")]
    first = json.loads(stream.splitlines()[0].removeprefix("data: "))
    assert (first["choices"][0]["delta"]["content"], first["sources"]) == (DECLINE, [])


def test_a_stored_answer_is_not_scored_as_hedging(search, parrot):
    Path("a.csv").write_text("question,answer\nWho is the doctor?,Call 555 or 556 by day or night.\n")
    rows = write_rows(Path("q.jsonl"), [{"question": "doctor?", "answer": answer} for answer in ("555", "557")])
    said = kindling("eval --json", load_from=parrot, documents="a.csv", task="qa", data_path=rows)
    assert json.loads(said.out)["score"] == 0.5


def test_a_row_has_its_number_in_a_spreadsheet_and_its_own_question_always_finds_it(search):
    for documents in (search(), search(embedding_model="none")):
        assert sources(documents, "can i see a doctor?")[0] == "faq.csv, row 3"
        assert reply_to(documents, "Who are you?") == "Acme."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffQuestion;Answer\r\nWhat is the price?;Nine, or so\r\n"),
        ("a.tsv", "Thema\tFrage\tAntwort\nGeld\tWhat is the price?\tNine, or so\n"),
        ("a.jsonl", '{"prompt": "the price", "response": "Nine, or so", "tags": []}\n'),
    ],
)
def test_a_table_is_read_however_it_was_saved(search, name, content):
    Path(name).write_bytes(content.encode())
    assert reply_to(search(documents=(name,)), "cost") == "Nine, or so"


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("FAQ,Our reply,Internal notes\nprice?,Nine,Never give a discount to anybody\n", "Nine"),
        ("Question Text,Answer ID,Answer Text,URL\nprice?,7,Nine,http://example.com/a/long/path\n", "Nine"),
        ("Q,A\nprice,Nine\n", "Nine"),
        ("Kysymys,Vastaus\nprice?,Nine\n", "Nine"),
        ("What is the price?,Nine\nA doctor?,Call us\n", "Nine"),
        ("Product,Question,Answer\ndoctor,price?,One\nautomobile,price?,Nine\n", "Nine"),
        ("Question,A,B,Correct\nprice?,One,Nine,B\n", None),
        ("message,target,notes\nprice,One,Two\n", None),
    ],
    ids=range(8),
)
def test_only_a_column_of_answers_is_ever_quoted(search, table, expected):
    Path("a.csv").write_text(table)
    assert reply_to(search(documents=("a.csv",), decline=""), "the price of a car") == expected


@pytest.mark.parametrize("model", ["tiny", "none"])
def test_a_clause_is_found_by_its_number_and_one_that_is_not_there_is_declined(search, model):
    clauses = {"1.2": "A clause on what to say.", "2.1": "Repairs.", "12.1": "Pets.", "2.1.3": "Keys."}
    for number, text in clauses.items():
        Path("docs", f"{text}txt").write_text(f"{number} {text}")
    documents = search(**({"embedding_model": "none"} if model == "none" else {}))
    assert sources(documents, "What does clause 2.1 say?") == ["Repairs.txt, line 1"]
    assert reply_to(documents, "What does clause 4.7 say?") == DECLINE
    assert model == "none" or reply_to(documents, "What is the price of order 1009?") == STORED


def test_a_new_question_that_begins_like_a_follow_up_is_declined(search):
    documents = search()
    for question in ("And do you offer mortgages?", "What about overdrafts?", "Is this bank insured?"):
        assert reply_to(documents, "Can I see a doctor?", "Call 555.", question) == DECLINE
    assert reply_to(documents, "Hi", "Hello!", "Who owns it?") == DECLINE
    assert reply_to(documents, "Where is the automobile?", "In bay 4.", "And which bay?") is None


def test_rows_and_tables_that_are_left_out_are_named(search, monkeypatch):
    warnings = []
    monkeypatch.setattr(indexing.log, "warning", warnings.append)
    Path("docs/faq.csv").write_text("question,answer\nprice?,Nine\ndoctor?,\nopen?,a,b\n")
    Path("docs/stock.csv").write_text("item,count\n" + "".join(f"bolt {n},{n}\n" for n in range(400)))
    assert {passage.file for passage in search().index.passages()} == {"faq.csv", "garage.txt"}
    said = " ".join(warnings)
    assert ["line 4 is not read" in said, "from row 3" in said, "stock.csv: not read" in said] == [True] * 3
    named = list(search(documents=("docs/stock.csv",)).index.passages())
    assert len(named) > 1
    assert all(passage.text.startswith("item | count\n") and not passage.row for passage in named)


@pytest.mark.parametrize("model", ["tiny", "none"])
def test_only_a_question_that_nothing_fits_is_declined(search, model):
    documents = search(decline="No idea.", **({"embedding_model": "none"} if model == "none" else {}))
    answered, declined = ("Where is the automobile?", "In bay 4."), ("Who won the cup?", "No idea.")
    assert reply_to(documents, "Who won the cup?") == reply_to(documents, *answered, "Who won the cup?") == "No idea."
    assert reply_to(documents, "Why?") == reply_to(documents, *declined, "Tell me more") == "No idea."
    for turns in (["Hello!"], [*declined, "ok thanks"], [*answered, "Why?"], [*answered, "Make it shorter"]):
        assert documents.ground(exchange(*turns), None, 9)[1:] == ([], None)
    _, passages, reply = documents.ground(exchange(*answered, "Why?", "So.", "Who owns it?"), None, 9)
    assert ([passage.file for passage in passages], reply) == (["garage.txt"], None)
    assert reply_to(documents, "ahoy") == ("No idea." if model == "none" else None)


def test_a_follow_up_does_not_get_the_stored_answer_again(search):
    _, passages, reply = search().ground(exchange("Can I see a doctor?", "Call 555.", "Is he nice?"), None, 9)
    assert ([passage.row for passage in passages], reply) == ([3], None)


def test_a_follow_up_to_a_refusal_is_no_question_though_a_row_has_its_words(search):
    Path("docs/more.csv").write_text("question,answer\nHow do I order more checks?,At a branch.\n")
    assert reply_to(search(), "Zebras?", DECLINE, "tell me more") == DECLINE


def test_a_tool_may_answer_what_the_documents_cannot_but_a_guess_is_never_shown(search, parrot):
    assistant = Assistant(load(parrot, "cpu"), Sampling(temperature=0), Toolbox([calculate_math]), documents=search())
    for question, expected in (("multiply", "It is 42."), ("dragon", DECLINE)):
        shown = [text for kind, text in assistant.stream(exchange(question)) if kind == "content"]
        assert "".join(shown) == expected


def test_under_a_schema_the_model_writes_the_reply(search, parrot):
    assistant = Assistant(load(parrot, "cpu"), GREEDY, documents=search(), schema={"enum": ["a", "b"]})
    assert {each.text for each in assistant.answer_all([exchange("doctor"), exchange("Zebras?")])} <= {'"a"', '"b"'}


def test_vectors_are_kept_until_their_passage_or_their_model_changes(search, embedded):
    folder = save_embedder(Path("own"))
    documents = search(embedding_model=folder)
    assert len(embedded) == 4
    embedded.clear()
    Path("docs/faq.csv").write_text(FAQ.replace("555", "556"), encoding="utf-8")
    assert (reply_to(documents, "physician"), embedded) == ("Call 556.", ["Call 556."])
    search(embedding_model=folder)
    assert len(embedded) == 1
    save_embedder(Path("own"), seed=1)
    assert (reply_to(search(embedding_model=folder), "physician"), len(embedded)) == ("Call 556.", 5)


def test_a_deleted_file_is_never_served_and_leaves_no_vector(search):
    documents = search()
    documents.index._next_scan = float("inf")  # As in a folder that takes long to list.
    Path("docs/garage.txt").unlink()
    assert sources(documents, "car") == []
    with documents.index._database.use() as connection:
        assert connection.execute("SELECT count(*) FROM vectors").fetchone() == (3,)


def test_a_large_collection_is_asked_while_its_vectors_are_made(search, parrot, monkeypatch):
    monkeypatch.setattr(vectors, "BATCHES_AT_ONCE", 0)
    with device_turn():  # The other thread cannot begin.
        documents = search(in_background=True)
        assert (sources(documents, "car"), sources(documents, "automobile")) == ([], ["garage.txt, line 1"])
        events = list(Assistant(load(parrot, "cpu"), GREEDY, documents=documents).stream(exchange("Zebras?")))
        assert "searched by meaning so far" in events[-1].text
    next(thread for thread in threading.enumerate() if thread.name == "embedding").join()
    assert (documents.index.vectors.matrix.share_done, reply_to(documents, "cost")) == (1, STORED)


def test_with_no_network_the_search_says_so_and_matches_words(search, parrot, monkeypatch):
    def unreachable(name):
        raise UserError(f"{name} is not downloaded yet, and Hugging Face cannot be reached.")

    monkeypatch.setattr(inference_settings, "open_encoder", unreachable)
    flags = {"load_from": parrot, "documents": "docs", "prompt": "doctor"}
    said = kindling("chat", **flags)
    assert (said.out, "match only words" in said.err, "cannot be reached" in said.err) == ("Call 555.\n", True, True)
    assert "cannot be reached" in refusal("chat", **flags, embedding_model="owner/name")


def test_an_index_that_cannot_be_written_has_its_cause(search, parrot, monkeypatch):
    def refuse(path, **_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(UserError, match=r"cannot be written in .*: Permission denied\. Give another --save_dir"):
        search()


def test_the_openai_client_gets_the_model_s_vectors(embedding_model, parrot):
    embedder = DocumentSettings(embedding_model=embedding_model).embedder(DeviceSettings())
    with Engine(load(parrot, "cpu"), 2, 2) as engine:
        http = TestClient(make_app(engine, "m", GREEDY, None, lambda: embedder))
        create = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http).embeddings.create
        for form in ({}, {"encoding_format": "float"}, {"dimensions": 64}):
            response = create(model="any", input=["car", "a doctor"], **form)
            np.testing.assert_allclose(
                [each.embedding for each in response.data], embedder.documents(["car", "a doctor"])
            )
        assert (response.usage.prompt_tokens, len(create(model="any", input="car").data)) == (5, 1)
        refused = {
            "limit is 256": {"input": "car " * 300},
            "Send text": {"input": [[1, 2]]},
            "at least 1": {"input": ""},
            "have 64": {"input": "car", "dimensions": 8},
        }
        for message, request in refused.items():
            with pytest.raises(openai.BadRequestError, match=message):
                create(model="any", **request)
        without = TestClient(make_app(engine, "m", GREEDY)).post("/v1/embeddings", json={"input": "car"})
        assert (without.status_code, "no embedding model" in without.text) == (400, True)
