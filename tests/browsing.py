"""Drive the web page in Chromium."""

import shutil
import socket
import threading
from contextlib import contextmanager

import uvicorn
from playwright.sync_api import expect, sync_playwright

from kindling.app.web import WebSettings
from kindling.app.web.launch import make_app
from support import need

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = need(shutil.which("chromium") or shutil.which("google-chrome"), "chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def visitor(browser):
    """Yield a function that opens a page. A request to another host, or an alert, fails the test."""
    context, strays = browser.new_context(), []

    def open_page(address):
        page = context.new_page()
        page.on("request", lambda sent: sent.url.startswith((address, "data:", "blob:")) or strays.append(sent.url))
        page.on("dialog", lambda dialog: (strays.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert strays == []


@contextmanager
def serving(**flags):
    """Serve the page from this process, so that a test can hold its model still. Yield the address."""
    settings = WebSettings.from_flat({"device": "cpu"} | flags)
    app = make_app(settings, settings.models())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=0))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def field(page, label):
    return page.get_by_label(label, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def choose(page, label, name):
    """Look in this field's own list, since another field's may still be fading out."""
    field(page, label).click()
    options = page.locator(f"#{field(page, label).get_attribute('aria-controls')}")
    options.get_by_role("option", name=name, exact=True).click()


def send(page, text, box="#message"):
    page.locator(f"{box} textarea, {box} input").fill(text)
    page.keyboard.press("Enter")


def unfold(page, title):
    """Gradio mounts a panel's controls when it opens, and sets their values again just before it first paints them.

    A person cannot type before that frame, but Playwright can, and what it typed would be lost.
    """
    button(page, title).first.click()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def upload(page, *paths, box="#data"):
    page.locator(f"{box} input[type=file]").set_input_files(paths)


def replies(page):
    return page.get_by_test_id("bot").locator("p:not(.caption)")
