"""The page's frame: the model picker, the settings that both tabs use, and what is offered when there is no model."""

import html
from collections.abc import Iterator
from typing import Any

import gradio as gr

from ...device.errors import UserError
from ...model.lookup import PUBLIC_MODEL
from ...model.sampling import Sampling
from ..report import list_runs
from .chat_tab import add_chat_tab
from .compare_tab import add_compare_tab
from .controls import Controls
from .runs_tab import add_runs_tab
from .shelf import Shelf

STYLE = """
.verbatim { white-space: pre-wrap; overflow-wrap: anywhere; }
.notice { font-style: italic; opacity: 0.75; }
.quiet { opacity: 0.7; }
.run table, .run tr, .run th, .run td { border-color: #8884 !important; }
"""


def make_page(shelf: Shelf, sampling: Sampling) -> gr.Blocks:
    page = gr.Blocks(title="Kindling", analytics_enabled=False)
    with page:
        gr.HTML(f'<h1>Kindling</h1><p class="quiet">On {html.escape(str(shelf.runtime))}</p>', padding=False)
        with gr.Column(visible=False) as welcome:
            gr.HTML(
                f"<p>There is no model in <code>{html.escape(str(shelf.settings.root))}</code> yet.</p>", padding=False
            )
            with gr.Row():
                train = gr.Button("Train the starter model (a few minutes)", variant="primary")
                fetch = gr.Button(f"Fetch {PUBLIC_MODEL.partition('/')[2]} (270 MB)")
            output = gr.Textbox(label="Progress", lines=12, max_lines=12, interactive=False, visible=False)
        controls = Controls(shelf, sampling)
        with gr.Column(visible=False) as main:
            with gr.Tab("Chat") as chat:
                picker = add_chat_tab(controls)
            with gr.Tab("Compare") as compare:
                left, right = add_compare_tab(controls)
            with gr.Tab("Runs") as runs:
                add_runs_tab(shelf.settings.root, runs, [chat, compare])
            panel = controls.render()
        gr.on([chat.select, compare.select], lambda: gr.Accordion(visible=True), None, panel)
        runs.select(lambda: gr.Accordion(visible=False), None, panel)

        def restock() -> list[Any]:
            names = shelf.names()
            first, second = (names * 2)[:2] or (None, None)
            pickers = [gr.Dropdown(names, value=name) for name in (first, first, second)]
            return [
                gr.Column(visible=not names),
                gr.Column(visible=bool(names or list_runs(shelf.settings.root))),
                *pickers,
            ]

        def training() -> Iterator[gr.Textbox]:
            lines = ""
            yield gr.Textbox("Starting.", visible=True)
            for line in shelf.train_starter_model():
                yield gr.Textbox(lines := lines + line)

        def fetching() -> Iterator[gr.Textbox]:
            yield gr.Textbox("Downloading.", visible=True)
            try:
                shelf.fetch_public_model()
            except UserError as error:
                yield gr.Textbox(str(error))

        stock = [welcome, main, picker, left, right]
        page.load(restock, None, stock, show_progress="hidden")
        for button, action in ((train, training), (fetch, fetching)):
            button.click(action, None, output, show_progress="minimal").then(restock, None, stock)
    return page
