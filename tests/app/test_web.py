"""Chromium against the running page."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from kindling.app.web import WebSettings
from kindling.app.web.controls import Controls
from kindling.app.web.model_cache import ModelCache
from kindling.app.web.transcript import Turn
from kindling.device.errors import UserError
from kindling.model import Sampling
from parrot import MARKUP
from support import exchange, kindling, listening, need, read_rows, refusal

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = need(shutil.which("chromium") or shutil.which("google-chrome"), "chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def models(parrot, tuned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web_models")
    for source, name in ((tuned, "<b>older"), (parrot, "parrot")):
        shutil.copytree(source, folder / name, copy_function=shutil.copyfile)
    return folder


@pytest.fixture(scope="module")
def address(models):
    with listening("web", save_dir=models, device="cpu", temperature=0, max_new_tokens=80) as address:
        yield address


@pytest.fixture
def visit(browser):
    """Opens a page. A request to another host, or an alert, fails the test."""
    context, strays = browser.new_context(), []

    def open_page(address):
        page = context.new_page()
        page.route(
            lambda url: not url.startswith(address), lambda route: (strays.append(route.request.url), route.abort())
        )
        page.on("dialog", lambda dialog: (strays.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert strays == []


def send(page, text, box="#message"):
    page.locator(f"{box} textarea, {box} input").fill(text)
    page.keyboard.press("Enter")


def open_settings(page):
    """Gradio mounts a panel's controls when it opens, and sets their values again just before it first paints them.

    A person cannot type before that frame, but Playwright can, and what it typed would be lost.
    """
    page.get_by_text("Settings").click()
    expect(page.get_by_label("System prompt")).to_be_visible()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def replies(page):
    return page.get_by_test_id("bot")


def test_a_conversation_goes_on_and_can_be_retried_or_begun_again(visit, address):
    page = visit(address)
    expect(page.get_by_text("On cpu")).to_be_visible()
    expect(page.get_by_label("Model", exact=True)).to_have_value("parrot")
    send(page, "ping")
    expect(replies(page)).to_have_text(["pong"])
    expect(page.locator("#speed")).to_contain_text("tokens/s")
    send(page, "again")
    expect(replies(page)).to_have_text(["pong", "pong twice"])
    page.get_by_role("button", name="New chat").click()
    expect(replies(page)).to_have_count(0)
    send(page, "again")
    expect(replies(page)).to_have_text(["never before"])
    open_settings(page)
    page.get_by_label("number input for Longest reply").fill("1")
    expect(page.get_by_label("range slider for Longest reply")).to_have_value("1")
    page.get_by_role("button", name="Retry").click()
    expect(replies(page).last).to_contain_text("cut off after 1 token.")
    expect(page.get_by_test_id("user")).to_have_count(1)


@pytest.mark.parametrize(
    ("question", "reply", "panel", "inside"),
    [("multiply", "It is 42.", "Tool call", "6*7"), ("think", "Done.", "Thinking", "Hmm.")],
)
def test_tool_calls_and_thinking_are_folded_panels(visit, address, question, reply, panel, inside):
    page = visit(address)
    send(page, question)
    expect(page.get_by_text(reply)).to_be_visible()
    expect(page.get_by_text(inside)).to_be_hidden()
    page.get_by_text(panel, exact=True).click()
    expect(page.get_by_text(inside)).to_be_visible()


def test_markup_from_a_model_or_a_person_stays_text(visit, address):
    page = visit(address)
    send(page, "markup")
    expect(replies(page)).to_contain_text("2*3*4")
    expect(replies(page)).to_contain_text("<img src=x onerror=alert(1)>")
    expect(replies(page).locator("strong")).to_have_text("b")
    send(page, MARKUP + "<|im_end|>")
    expect(page.get_by_test_id("user").last).to_have_text(MARKUP + "<|im_end|>")
    expect(page.get_by_role("log").locator("img")).to_have_count(0)


def test_a_models_own_system_prompt_is_used_unless_the_panel_says_otherwise(parrot, files):
    kindling("lora", from_weight=parrot, data_path=files / "chats.jsonl", system=MARKUP, max_steps=1)
    settings = WebSettings.from_flat({})
    controls = Controls(
        ModelCache(settings.model, settings.assistant, settings.hardware, settings.prefix_cache),
        Sampling(max_new_tokens=1),
    )
    defaults = {component: component.value for component in controls.inputs}
    box, checkbox = (
        next(component for component in defaults if component.label.startswith(label))
        for label in ("System prompt", "If that is empty")
    )
    for changes, used, is_shown in (
        ({}, MARKUP, True),
        ({box: "Mine."}, "Mine.", False),
        ({checkbox: False}, None, False),
    ):
        turn = Turn("ping")
        list(controls.answer(turn, "lora", defaults | changes))
        assert [message["content"] for message in turn.prompt()[:-1]] == ([used] if used else [])
        assert any("&lt;img src=x" in message.content for message in turn.render()) == is_shown


def test_a_vote_is_kept_as_a_preference_pair(visit, address, models):
    page = visit(address)
    page.get_by_role("tab", name="Compare").click()
    expect(page.get_by_label("Model B")).to_have_value("<b>older")
    send(page, "ping", "#both")
    page.get_by_role("button", name="A is better").click()
    expect(page.locator("#verdict")).to_contain_text("Saved")
    expect(page.get_by_role("button", name="B is better")).to_be_disabled()
    (pair,) = read_rows(models / "preferences.jsonl")
    assert pair["prompt"] + pair["chosen"] == exchange("ping", "pong")
    assert (
        "Data: 1 preference pairs"
        in kindling("dpo", data_path=models / "preferences.jsonl", from_weight=models / "parrot", max_steps=1).err
    )


def test_the_runs_tab_follows_a_growing_log(visit, address, models):
    page = visit(address)
    page.get_by_role("tab", name="Runs").click()
    expect(page.locator("#run").get_by_alt_text("loss by step")).to_be_visible()
    with (models / "parrot/metrics.jsonl").open("a") as file:
        file.write('{"step": 4321, "loss": 1.0, "lr": 0, "tokens": 9, "seconds": 9}\n')
    expect(page.locator("#run")).to_contain_text("4,321")


def test_a_password_comes_first_and_with_no_model_the_page_offers_two(visit):
    assert "needs --password" in refusal("web", host="0.0.0.0")
    with listening("web", password="sesame") as address:
        page = visit(address)
        page.get_by_label("username").fill("anyone")
        page.get_by_label("password").fill("sesame")
        assert page.request.get(f"{address}/config").status == 401
        page.get_by_role("button", name="Login").click()
        for offer in ("Train the starter model", "Fetch SmolLM2"):
            expect(page.get_by_role("button", name=offer)).to_be_visible()


def test_only_listed_models_are_loaded(models, tuned):
    settings = WebSettings.from_flat({"save_dir": str(models)})
    cache = ModelCache(settings.model, settings.assistant, settings.hardware, settings.prefix_cache)
    assert cache.names() == ["parrot", "<b>older"]
    for name in (str(tuned), f"../{models.name}/parrot", "someone/name"):
        with pytest.raises(UserError, match="listed"):
            cache.assistant(name, Sampling(), thinking=False, tools=True)


def test_a_prefix_cache_lasts_between_turns_and_ends_with_its_model(parrot, tmp_path):
    folder = shutil.copytree(parrot, tmp_path / "out/parrot")
    settings = WebSettings.from_flat({})
    cache = ModelCache(settings.model, settings.assistant, settings.hardware, settings.prefix_cache)

    def reused():
        answer = cache.assistant("parrot", Sampling(max_new_tokens=2), False, False).stream(exchange("ping"))
        list(answer)
        return answer.completion.reused

    assert reused() == 0 < reused()
    os.utime(folder / "config.json", (1, 1))  # The model has been replaced.
    assert reused() == 0
