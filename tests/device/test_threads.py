"""On an Apple GPU, two threads that run operators at once abort the process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import gradio as gr
import pytest

from kindling.app.inference_settings import AssistantSettings, DocumentSettings
from kindling.app.web.chatting.controls import Controls


@pytest.mark.parametrize("locked", [True, False])
def test_the_web_page_computes_in_one_thread_at_a_time(locked, monkeypatch):
    """Gradio leaves a closed tab's thread running, and starts the next reply in another."""
    both_inside = threading.Barrier(2)

    def generate(assistant, history):
        with suppress(threading.BrokenBarrierError):
            both_inside.wait(timeout=0.3 if locked else 60)
        yield

    with gr.Blocks():
        controls = Controls(Mock(chat=AssistantSettings(system="")), DocumentSettings())
    if not locked:
        monkeypatch.setattr("kindling.app.web.chatting.controls.device_turn", nullcontext)
    values = {component: component.value for component in controls.inputs} | {controls._search: False}
    turns = [SimpleNamespace(generate=generate, state="waiting", model="model") for _ in range(2)]
    replies = [controls.answer(turn, values) for turn in turns]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(list, replies))
    assert both_inside.broken == locked
