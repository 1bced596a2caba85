"""A classifier gets each text alone, is greedy, and always answers with one of its labels."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from chat_templates import NAMES, with_template
from fastapi.testclient import TestClient

from kindling.app.api import chat
from kindling.app.inference_settings import AssistantSettings, PrefixCacheSettings, SourceSettings
from kindling.app.web.catalog import Catalog
from kindling.app.web.chatting.controls import ModelCache
from kindling.chat.reply import ReplyParser
from kindling.device.settings import DeviceSettings
from kindling.formats.lineage import Lineage
from kindling.model import load
from kindling.model.inference.labels import label_constraint
from kindling.model.inference.sampling import Sampling
from kindling.model.inference.scheduler import Scheduler, generate
from kindling.text.dialect import dialect_of
from kindling.text.renderer import Renderer
from support import exchange, kindling, random_model, read_run, refusal

LABELS = ["card", "card lost", "é龍"]
TURNS = exchange("ping", "pong", "again")


def with_run(source, folder, **fields):
    shutil.copytree(source, folder)
    (folder / "run.json").write_text(json.dumps(read_run(source) | fields))
    return folder


@pytest.fixture
def added(monkeypatch):
    """Each completion that a scheduler is asked for."""
    seen, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda *given, **named: seen.append(add(*given, **named)) or seen[-1])
    return seen


def serve(monkeypatch, folder, *bodies):
    def post(app, *_):
        for body in bodies:
            TestClient(app, "http://127.0.0.1").post("/v1/chat/completions", json=body).raise_for_status()

    monkeypatch.setattr("kindling.app.server.run_app", post)
    kindling("serve", port=0, load_from=folder)


def test_a_model_that_knows_nothing_still_answers_with_labels():
    model = replace(random_model(), lineage=Lineage(labels=LABELS))
    prompts = [Renderer(model.tokenizer).prompt(exchange("Hello"))] * 40
    sampling = Sampling(temperature=5, top_p=1, max_new_tokens=16, seed=0)
    assert {each.text for each in generate(model, prompts, sampling, labels=True)} == set(LABELS)
    assert not {each.text for each in generate(model, prompts, sampling)} & set(LABELS)


def test_a_free_reply_that_is_a_label_stays_as_it_is(parrot):
    model = load(parrot)
    model.lineage = replace(model.lineage, labels=["pon", "pong", "pong twice", "never", "never before"])
    prompts = [Renderer(model.tokenizer).prompt(exchange(text)) for text in ("ping", "again")]
    free, kept = (generate(model, prompts, Sampling(temperature=0), labels) for labels in (False, True))
    assert [each.text for each in kept] == ["pong", "never before"]
    assert [each.ids for each in kept] == [each.ids for each in free]


def test_any_tokens_that_spell_a_label_are_allowed():
    model = replace(random_model(), lineage=Lineage(labels=["the", "and"]))
    letters = [model.tokenizer.token_bytes.index(letter.encode()) for letter in "the"]
    assert letters != model.tokenizer.encode("the")
    constraint = label_constraint(model)
    for token in [*letters, model.tokenizer.stop_ids[0]]:
        assert constraint.allowed_tokens()[token]
        assert constraint.allowed_tokens()[model.tokenizer.stop_ids[0]] == (token not in letters)
        constraint.advance(token)


@pytest.mark.parametrize("name", NAMES)
def test_every_template_allows_the_reply_that_it_trains(name):
    tokenizer = with_template(name)
    if not dialect_of(tokenizer).supports_replies:  # Training replaces such a template.
        return
    constraint = label_constraint(SimpleNamespace(tokenizer=tokenizer, lineage=Lineage(labels=LABELS)))
    ((ids, mask),) = Renderer(tokenizer).examples(exchange("Hello", "card lost"))
    prompt, reply = ids[: mask.index(True)], ids[mask.index(True) :]
    for token in reply:
        assert constraint.allowed_tokens()[token]
        constraint.advance(token)
    text = b"".join(tokenizer.output_bytes[token] for token in reply).decode()
    assert ReplyParser.after(tokenizer, prompt).parse(text).content.strip() == "card lost"


def test_chat_python_the_page_and_the_server_classify_the_last_text_greedily(parrot, tmp_path, added, monkeypatch):
    folder = with_run(parrot, tmp_path / "classifier", labels=LABELS, lineage={"starter": False, "chats": True})
    lines = iter(["ping", "again", "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    kindling("chat", load_from=folder)
    chat(load(folder), TURNS)
    serve(monkeypatch, folder, {"messages": TURNS})
    catalog = Catalog(SourceSettings(load_from=str(folder)), DeviceSettings())
    page = ModelCache(catalog, AssistantSettings(), PrefixCacheSettings())
    list(page.assistant("classifier", Sampling(), thinking=False, tools=True).stream(TURNS))
    alone = Renderer(load(folder).tokenizer).prompt(TURNS[-1:])
    assert [(each.prompt, each.sampling.temperature) for each in added[1:]] == [(alone, 0)] * 4
    assert {each.text for each in added} <= set(LABELS)


def test_a_schema_or_a_temperature_that_is_asked_for_wins(parrot, tmp_path, added, monkeypatch):
    folder = with_run(parrot, tmp_path / "classifier", labels=LABELS)
    schema = {"const": 7}
    chat(load(folder), "ping", json_schema=schema, temperature=0.7, tools=False)
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    serve(monkeypatch, folder, {"messages": TURNS, "response_format": form, "temperature": 0.7})
    assert [(each.text, each.sampling.temperature) for each in added] == [("7", 0.7)] * 2


@pytest.mark.parametrize(("greedy", "temperature"), [(True, 0), (False, 0.7)])
def test_a_model_of_exact_answers_is_greedy(greedy, temperature, parrot, tmp_path, added, monkeypatch):
    folder = with_run(parrot, tmp_path / "answers", greedy=greedy)
    kindling("chat", load_from=folder, prompt="ping", max_new_tokens=2)
    chat(load(folder), "ping", max_new_tokens=2)
    serve(monkeypatch, folder, {"messages": TURNS, "max_tokens": 2})
    assert [each.sampling.temperature for each in added] == [temperature] * 3


def test_damaged_labels_are_refused(parrot, tmp_path):
    assert "its labels are not" in refusal("chat", load_from=with_run(parrot, tmp_path / "damaged", labels=[1]))
