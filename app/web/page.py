"""The page: its tabs, the buttons that lead from one to another, and the timer that keeps them up to date."""

from contextlib import suppress
from functools import partial
from typing import Any

import gradio as gr

from ...base.errors import UserError
from ..inference_settings import DocumentSettings
from .chatting.chat_tab import ChatTab
from .chatting.compare_tab import CompareTab
from .chatting.controls import Controls, ModelCache
from .chatting.votes import PAIRS_FILE, tally
from .models_tab import ModelsTab, Welcome
from .training.runs_tab import RunsTab
from .training.train_tab import TrainTab
from .widgets import Handler, Inputs, Updates, act, fragment, on, then

POLL_SECONDS = 2
DAY_SECONDS = 86_400  # Gradio keeps a copy of each upload in a temporary folder, for about this long.
TABS = ("Chat", "Train", "Runs", "Compare", "Models")
TABS_WITH_CONTROLS = ("Chat", "Compare")


class Page:
    def __init__(self, models: ModelCache, search: DocumentSettings, max_upload_mb: float) -> None:
        catalog = self._catalog = models.catalog
        runtime = models.runtime
        self.blocks = gr.Blocks(title="Kindling", analytics_enabled=False, delete_cache=(DAY_SECONDS, DAY_SECONDS))
        with self.blocks:
            gr.HTML(fragment("header", device=runtime.name if runtime.is_accelerator else "CPU"), padding=False)
            self._open_tab = gr.Textbox(TABS[0], visible=False)
            self._sent = gr.State({})  # The last update of each component that the timer refreshes.
            with gr.Tabs() as self._tabs:
                tabs = {name: gr.Tab(name, id=name) for name in TABS}
            with gr.Column() as self._panel:
                self._controls = Controls(models, search)
            with self._tabs:  # They stand above the panel, but are filled after it, since two of them use it.
                with tabs["Chat"]:
                    self._welcome = Welcome(catalog)
                    self._chat = ChatTab(self._controls)
                with tabs["Train"]:
                    self._train = TrainTab(catalog, runtime, max_upload_mb)
                with tabs["Runs"]:
                    self._runs = RunsTab(catalog)
                with tabs["Compare"]:
                    self._compare = CompareTab(self._controls)
                with tabs["Models"]:
                    self._models = ModelsTab(catalog)
            contents = ([self._welcome, self._chat], [self._train], [self._runs], [self._compare], [self._models])
            self._contents: dict[str, Any] = dict(zip(TABS, contents, strict=True))
            self._connect(tabs)

    def _connect(self, tabs: dict[str, gr.Tab]) -> None:
        chat, train, runs, compare, models = self._chat, self._train, self._runs, self._compare, self._models
        self._controls.connect()
        chat.connect(self.blocks)
        train.connect()
        actions: list[Any] = [*self._welcome.connect(), *runs.connect(), *compare.connect(), *models.connect()]
        opened = [self._open_tab, self._panel]
        actions += [on(tab.select, partial(self._show, name), [self._open_tab], opened) for name, tab in tabs.items()]

        def link(button: gr.Button, tab: str, handler: Handler, area: gr.HTML, inputs: Any, outputs: Any) -> None:
            """Make a button do what `handler` does, and then open a tab."""

            def follow(values: Inputs) -> Updates:
                return (handler(values) or {}) | self._show(tab, values) | {self._tabs: gr.update(selected=tab)}

            actions.append(act(button.click, follow, area, inputs, [*outputs, self._tabs, *opened]))

        def link_run(button: gr.Button, tab: str, picker: gr.Dropdown) -> None:
            link(button, tab, lambda values: {picker: values[runs.run]}, runs.problem, [runs.run], [picker])

        link(self._welcome.own_data, "Train", lambda _: {}, train.problem, [self._open_tab], [])
        link(train.start_button, "Runs", self._start_run, train.problem, train.inputs, [runs.run])
        link_run(runs.chat, "Chat", chat.model)
        link_run(runs.export, "Models", models.model)
        link(runs.compare, "Compare", self._pair_with_base, runs.problem, [runs.run], compare.models)
        link(compare.train, "Train", self._train_on_votes, compare.status, compare.models, train.prefill_outputs)

        choices = [runs.run, runs.overlay, models.model, models.quant]
        inputs = [self._open_tab, self._sent, *chat.refresh_inputs, *compare.models, *choices]
        outputs = [each for parts in self._contents.values() for part in parts for each in part.refresh_outputs]
        triggers = [self.blocks.load, gr.Timer(POLL_SECONDS).tick, *(choice.change for choice in choices)]
        on(triggers, self._refresh, inputs, outputs, trigger_mode="always_last", concurrency_id="refresh")
        for action in actions:
            then(action, self._refresh, inputs, outputs, queue="refresh")

    def _show(self, tab: str, _: Inputs) -> Updates:
        return {self._open_tab: tab, self._panel: gr.update(visible=tab in TABS_WITH_CONTROLS)}

    def _start_run(self, values: Inputs) -> Updates:
        return {self._runs.run: self._train.start(values)}

    def _pair_with_base(self, values: Inputs) -> Updates:
        model = self._catalog.model(values[self._runs.run])
        return dict(zip(self._compare.models, (model.name, self._catalog.base_of(model)), strict=True))

    def _train_on_votes(self, values: Inputs) -> Updates:
        """Start from the listed model that has won most often."""
        pairs = self._catalog.root / PAIRS_FILE
        if not pairs.is_file():
            raise UserError("There is no vote to train on yet.")
        listed = self._catalog.text_models()
        winners = (row["model"] for row in tally(self._catalog.root) if row["model"] in listed)
        return self._train.prefill_dpo(pairs, next(winners, values[self._compare.models[0]]))

    def _refresh(self, values: Inputs) -> Updates:
        """Update the open tab. Only what has changed is sent, so that nothing flickers or closes under the user."""
        sent: dict[int, str] = values[self._sent]
        updates: Updates = {self._chat.model: gr.skip()}
        for part in self._contents.get(values[self._open_tab], ()):
            with suppress(FileNotFoundError):  # A run has just moved a file. The next tick finds it.
                for component, update in part.refresh(values).items():
                    if sent.get(id(component)) != repr(update):
                        sent[id(component)] = repr(update)
                        updates[component] = update
        return updates
