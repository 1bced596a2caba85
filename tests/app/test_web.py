"""Chromium against the page's Chat and Compare tabs."""

import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import gradio as gr
import httpx
import pytest
from playwright.sync_api import expect

from browsing import button, choose, field, open_tab, replies, send, serving, unfold, upload
from kindling.app.listening import MAX_BODY_BYTES
from kindling.app.web import WebSettings
from kindling.app.web.chatting.chat_tab import Conversation
from kindling.app.web.chatting.compare_tab import Comparison
from kindling.app.web.chatting.controls import Controls
from kindling.app.web.chatting.transcript import Turn
from kindling.app.web.chatting.votes import count_pairs, save_vote, tally
from kindling.base.errors import UserError
from kindling.chat.conversation import Event
from kindling.model import Sampling
from kindling.model.inference.scheduler import Scheduler
from kindling.text.messages import CALCULATOR
from parrot import MARKUP
from support import exchange, kindling, read_rows, refusal

INDENTED = "def f():\n    if x:\n\treturn 1"


@pytest.fixture(scope="module")
def models(parrot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web_models")
    for name in ("<b>older", "parrot"):
        shutil.copytree(parrot, folder / name, copy_function=shutil.copyfile)
    return folder


@pytest.fixture(scope="module")
def address(models):
    with serving(save_dir=str(models), temperature=0, max_new_tokens=80) as address:
        yield address


@pytest.fixture
def slow(monkeypatch):
    """The model writes a token only when this semaphore is released."""
    tokens, decode = threading.Semaphore(0), Scheduler.decode
    monkeypatch.setattr(Scheduler, "decode", lambda scheduler: tokens.acquire() and decode(scheduler))
    monkeypatch.setattr("kindling.app.web.chatting.transcript.REDRAW_SECONDS", 0)
    yield tokens
    tokens.release(1000)


def open_chat(visit, address):
    page = visit(address)
    expect(field(page, "Model")).not_to_have_value("")
    return page


def test_a_conversation_goes_on_survives_a_reload_and_can_be_retried_or_begun_again(visit, address):
    page = open_chat(visit, address)
    expect(field(page, "Model")).to_have_value("parrot")
    send(page, "ping")
    expect(page.locator(".caption")).to_contain_text("parrot · ")
    choose(page, "Model", "<b>older")
    send(page, "multiply")
    expect(page.locator(".caption").last).to_contain_text("<b>older · ")
    page.reload()
    expect(field(page, "Model")).to_have_value("<b>older")
    expect(page.get_by_test_id("user")).to_have_text(["ping", "multiply"])

    button(page, "New chat").click()
    expect(page.get_by_test_id("user")).to_have_count(0)
    send(page, "ping")
    expect(replies(page)).to_have_text(["pong"])
    send(page, "again")
    expect(replies(page)).to_have_text(["pong", "pong twice"])
    unfold(page, "Settings")
    page.get_by_label("number input for Longest reply").fill("1")
    expect(page.get_by_label("range slider for Longest reply")).to_have_value("1")
    button(page, "Retry").click()
    expect(replies(page).last).to_contain_text("cut off after 1 token.")
    expect(page.get_by_test_id("user")).to_have_count(2)


def test_each_tab_keeps_its_conversation_and_settings_and_a_closed_one_is_taken_over(visit, address):
    first, second = open_chat(visit, address), open_chat(visit, address)
    unfold(first, "Settings")
    first.get_by_label("System prompt").fill("Be brief.")
    first.get_by_label("number input for Longest reply").fill("7")
    send(first, "dragon")
    send(second, "ping")
    expect(replies(second)).to_have_text(["pong"])
    open_tab(first, "Compare")
    choose(first, "The other model", "parrot")
    first.reload()
    expect(first.get_by_test_id("user")).to_have_text(["dragon"])
    unfold(first, "Settings")
    expect(first.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(first.get_by_label("number input for Longest reply")).to_have_value("7")
    open_tab(first, "Compare")
    expect(field(first, "The other model")).to_have_value("parrot")
    second.goto("about:blank")
    expect(replies(open_chat(visit, address))).to_have_text(["pong"])


@pytest.mark.parametrize("caret", [2, 5], ids=["inside", "at the end"])
def test_a_message_is_sent_once_and_what_is_typed_next_or_is_too_long_stays(caret, visit, address):
    page = open_chat(visit, address)
    box = page.locator("#message textarea")
    box.fill("ping")
    button(page, "Send").dblclick()
    expect(replies(page)).to_have_text(["pong"])
    box.fill("again")
    box.evaluate("(box, caret) => box.setSelectionRange(caret, caret)", caret)
    box.evaluate("""box => {  // On a busy machine, the next keys come before Gradio has read the box.
        box.dispatchEvent(new KeyboardEvent("keypress", { key: "Enter", bubbles: true, cancelable: true }));
        document.execCommand("insertText", false, "ne");
    }""")
    page.keyboard.type("xt")
    expect(page.get_by_test_id("user")).to_have_text(["ping", "again"])
    expect(replies(page)).to_have_text(["pong", "pong twice"])
    expect(box).to_have_value("next")
    send(page, "word " * 21_000)
    expect(page.get_by_text("A message can have 100,000 characters")).to_be_visible()
    assert len(box.input_value()) == 105_000
    send(page, "ping")
    expect(page.locator(".caption")).to_have_count(3)


def test_the_stored_copy_of_a_conversation_fits_in_a_request():
    conversation, restored = (
        Conversation([Turn(f"{number} " * 50_000, "model") for number in range(30)]),
        Conversation(),
    )
    restored.restore(stored := conversation.to_store())
    assert len(stored) < MAX_BODY_BYTES / 3 and restored.turns[-1].question == conversation.turns[-1].question


def test_panels_are_folded_and_all_text_stays_as_it_was_written(visit, address):
    page = open_chat(visit, address)
    for question, reply, panel, inside in (
        ("multiply", "It is 42.", "Tool call", "6*7"),
        ("think", "Done.", "Thinking", "Hmm."),
    ):
        send(page, question)
        expect(page.get_by_text(reply)).to_be_visible()
        expect(page.get_by_text(inside)).to_be_hidden()
        page.get_by_text(panel, exact=True).click()
        expect(page.get_by_text(inside)).to_be_visible()
        button(page, "New chat").click()
        expect(page.get_by_test_id("user")).to_have_count(0)

    send(page, "markup")
    expect(replies(page)).to_contain_text("2*3*4")
    expect(replies(page)).to_contain_text("<img src=x onerror=alert(1)>")
    expect(replies(page).locator("strong")).to_have_text("b")
    send(page, f"{MARKUP}<|im_end|>\n{INDENTED}")
    expect(page.get_by_test_id("user")).to_have_count(2)
    assert page.get_by_test_id("user").last.locator("p").inner_text() == f"{MARKUP}<|im_end|>\n{INDENTED}"
    expect(page.locator(".caption")).to_have_count(2)  # A reply left running would take the next test's steps.
    expect(page.get_by_role("log").locator("img")).to_have_count(0)


def test_an_answer_that_never_left_its_thinking_is_not_folded_away():
    def is_folded(*events):
        (panel,) = (each for each in Turn("?", "model", events=list(events)).render() if each.metadata)
        return panel.metadata.get("status") == "done"

    assert not is_folded(Event("reasoning", "It is 42."), Event("content", "\n"))
    assert is_folded(Event("reasoning", "Hmm."), Event("content", "It is 42."))


def test_a_slow_reply_can_be_stopped_or_cleared_and_another_tab_waits_visibly(visit, address, slow):
    first, second = open_chat(visit, address), open_chat(visit, address)
    send(first, "count")
    slow.release(2)
    expect(replies(first)).to_contain_text("on")
    send(second, "ping")
    expect(replies(second)).to_have_text("Waiting for its turn…")
    second.locator("#message textarea").fill("typed meanwhile")

    button(first, "New chat").click()
    expect(first.get_by_test_id("user")).to_have_count(0)
    slow.release(2)  # One ends the cleared reply's step, and the other begins the second tab's reply.
    expect(replies(second)).to_contain_text("p")
    button(second, "Stop").click()
    expect(second.locator(".caption")).to_be_visible()
    stopped_at = replies(second).inner_text()
    slow.release(1000)
    send(first, "ping")
    expect(replies(first)).to_have_text(["pong"])
    assert replies(second).inner_text() == stopped_at != "pong"
    expect(second.locator("#message textarea")).to_have_value("typed meanwhile")


def test_replies_draw_on_uploaded_documents_and_name_them(visit, address, tmp_path):
    (tmp_path / "fox.md").write_text("The fox Rufus lives in a den by the mill.")
    (tmp_path / "owl.md").write_text("An owl sleeps by day.")
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    page = open_chat(visit, address)
    unfold(page, "Documents")
    upload(page, tmp_path / "broken.pdf", box="#documents")
    expect(page.locator("#documents-problem")).to_contain_text("no text to search in broken.pdf")
    upload(page, tmp_path / "fox.md", box="#documents")
    expect(page.locator("#documents-status")).to_contain_text("1 file: fox.md")
    page.reload()
    unfold(page, "Documents")
    expect(page.locator("#documents-status")).to_contain_text("1 file: fox.md")
    upload(page, tmp_path / "owl.md", tmp_path / "broken.pdf", box="#documents")
    expect(page.locator("#documents-status p")).to_have_text(
        [re.compile("2 files: fox.md, owl.md"), re.compile("Not read.*broken.pdf")]
    )
    send(page, "Where is Rufus?")
    expect(page.get_by_text("Sources: fox.md")).to_be_visible()


def test_sides_are_blind_until_the_vote_which_is_tallied(visit, address, models):
    page = open_chat(visit, address)
    open_tab(page, "Compare")
    expect(field(page, "The other model")).to_have_value("<b>older")
    send(page, "ping", "#both")
    expect(button(page, "A is better")).to_be_enabled()
    expect(replies(page)).to_have_text(["pong", "pong"])
    expect(page.locator(".caption")).to_have_count(0)
    button(page, "A is better").dblclick()
    expect(page.locator("#verdict")).to_contain_text("not for training: the replies are the same")
    winner = page.locator(".caption").first.inner_text().partition(" · ")[0]
    expect(page.locator("#verdict")).to_contain_text(f"A was {winner},")
    expect(page.locator("#tally td").first).to_have_text(winner)
    assert [(row["wins"], row["losses"]) for row in tally(models)] == [(1, 0), (0, 1)]
    expect(page.locator("#tally")).to_contain_text("With 1 vote the data is too little to tell")


def test_no_notice_gives_a_side_away_and_a_failure_gets_no_vote():
    events = [Event("notice", "This model has not been tuned to chat."), Event("content", "Once")]
    replied, failed = Turn("?", "one", "ended", events=events), Turn("?", "two", "ended", has_failed=True)
    assert ["tuned" in str(replied.render(blind)) for blind in (True, False)] == [False, True]
    assert [Comparison([replied, other]).awaits_vote for other in (replied, failed)] == [True, False]


def panel(flags):
    settings = WebSettings.from_flat(flags)
    with gr.Blocks():
        return Controls(settings.models(), settings.search)


def answered(controls, question, model="parrot", **changes):
    values = {component: changes.get(component.label, component.value) for component in controls.inputs}
    turn = Turn(question, model)
    list(controls.answer(turn, values))
    return turn


def test_only_a_vote_between_whole_replies_is_a_pair_and_it_has_its_tools(models, tmp_path):
    controls = panel({"save_dir": str(models), "temperature": 0})
    with_call = answered(controls, "multiply")
    plain = Turn("multiply", "other", "ended", asked="multiply", messages=exchange("", "No.")[1:], is_whole=True)
    cut_off = answered(controls, "multiply", **{"Longest reply, in tokens": 2})
    empty = Turn("multiply", "other", "ended", asked="multiply", messages=exchange("", " ")[1:], is_whole=True)
    assert "cut off" in save_vote(tmp_path, with_call, cut_off)
    assert "empty" in save_vote(tmp_path, with_call, empty)
    assert (save_vote(tmp_path, with_call, plain), count_pairs(tmp_path)) == (None, 1)
    (pair,) = read_rows(tmp_path / "preferences.jsonl")
    assert (pair["prompt"], pair["tools"], len(pair["chosen"])) == (exchange("multiply"), [CALCULATOR], 3)
    said = kindling("dpo", data_path=tmp_path / "preferences.jsonl", from_weight=models / "parrot", max_steps=1).err
    assert "Data: 1 preference pairs" in said


def test_a_models_own_system_prompt_is_used_unless_the_panel_says_otherwise(parrot, files):
    kindling("lora", from_weight=parrot, data_path=files / "chats.jsonl", system=MARKUP, max_steps=1)
    controls = panel({"max_new_tokens": 1})
    for changes, used, is_shown in (
        ({}, MARKUP, True),
        ({"System prompt": "Mine."}, "Mine.", False),
        ({"If that is empty, use the one from training": False}, None, False),
    ):
        turn = answered(controls, "ping", "lora", **changes)
        assert turn.system == used
        assert any("&lt;img src=x" in message.content for message in turn.render()) == is_shown
        assert not any("&lt;img src=x" in message.content for message in turn.render(blind=True))


def test_the_password_alone_logs_in_and_guards_uploads_and_downloads(visit, tmp_path):
    assert "needs --password" in refusal("web", host="0.0.0.0")
    export = tmp_path / "out/exports/a/a.gguf"
    export.parent.mkdir(parents=True)
    export.write_text("weights")
    (tmp_path / "out/private.txt").write_text("private")
    form = {"files": {"name": "a.csv", "mimeType": "text/csv", "buffer": b"a,b\n" * 2_000_000}}
    with serving(password="sesame") as address:
        page = visit(address)

        def statuses():
            files = (
                page.request.get(f"{address}/gradio_api/file={path}") for path in (export, tmp_path / "out/private.txt")
            )
            return [each.status for each in (page.request.post(f"{address}/gradio_api/upload", multipart=form), *files)]

        assert statuses() == [401, 401, 401]
        page.get_by_label("password").fill("sesame")
        button(page, "Login").click()
        for offer in ("Train the starter model", "Fetch SmolLM2"):
            expect(button(page, offer)).to_be_visible()
        assert statuses() == [200, 200, 403]


def test_another_sites_page_is_refused_and_so_is_a_files_address(visit, address):
    post = visit(address).request.post
    route, call = f"{address}/gradio_api/queue/join", {"fn_index": 0, "data": [""], "session_hash": "a"}
    assert post(route, data=call, headers={"Sec-Fetch-Site": "same-origin"}).status == 200
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
    ):
        assert post(route, data=call, headers=headers).status == 403
    remote = {"path": f"{address}/config", "meta": {"_type": "gradio.FileData"}}
    assert post(route, data=call | {"data": [[remote]]}).status == 400


def test_the_page_fetches_no_address_that_is_given_as_a_file(address, monkeypatch):
    fetched = []

    class Elsewhere(BaseHTTPRequestHandler):
        def log_message(self, *_):
            fetched.append(self.path)

    async def as_if_public(_):
        return "127.0.0.1"

    # Gradio fetches only from public hosts, so the stand-in has to pass for one.
    monkeypatch.setattr("safehttpx.async_validate_url", as_if_public)
    with HTTPServer(("127.0.0.1", 0), Elsewhere) as elsewhere, httpx.Client(trust_env=False) as client:
        threading.Thread(target=elsewhere.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{elsewhere.server_port}/a"
        routes = (f"file={url}", f"file={quote(url, safe='')}", f"file/{url}", f"proxy={url}")
        statuses = {client.get(f"{address}/gradio_api/{route}").status_code for route in routes}
        elsewhere.shutdown()
    assert (fetched, statuses) == ([], {403})


def test_only_listed_models_are_loaded(models, tuned):
    cache = WebSettings.from_flat({"save_dir": str(models)}).models()
    assert cache.catalog.text_models() == ["parrot", "<b>older"]
    for name in (str(tuned), f"../{models.name}/parrot", "someone/name"):
        with pytest.raises(UserError, match="listed"):
            cache.assistant(name, Sampling(), thinking=False, tools=True)


def test_a_prefix_cache_lasts_between_turns_and_ends_with_its_model(parrot, tmp_path):
    folder = shutil.copytree(parrot, tmp_path / "out/parrot")
    cache = WebSettings.from_flat({}).models()

    def reused():
        answer = cache.assistant("parrot", Sampling(max_new_tokens=2), False, False).stream(exchange("ping"))
        list(answer)
        return answer.completion.reused

    assert reused() == 0 < reused()
    os.utime(folder / "config.json", (1, 1))  # The model has been replaced.
    assert reused() == 0
