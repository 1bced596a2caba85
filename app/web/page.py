"""The page: its tabs, the buttons that lead from one to another, and the timer that keeps them up to date."""

from functools import partial
from typing import Any

import gradio as gr

from ...base.errors import UserError
from ...trainer.run.locks import locked_under
from ..inference_settings import DocumentSettings
from ..jobs import list_jobs
from .chatting.chat_tab import ChatTab
from .chatting.compare_tab import CompareTab
from .chatting.controls import Controls, ModelCache
from .chatting.votes import PAIRS_FILE, tally
from .models_tab import ModelsTab
from .training.runs_tab import RunsTab
from .training.train_tab import TrainTab
from .welcome import Welcome
from .widgets import QUIETLY, Handler, Inputs, Updates, act, fragment, on, then

POLL_SECONDS = 2
IDLE_POLL_SECONDS = 30  # With nothing at work, only a command in a terminal can change what is shown.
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
            self._timer = gr.Timer(POLL_SECONDS)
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
        restored = self._keep_in_browser([*chat.kept, *self._controls.inputs, *compare.models])
        self._controls.connect()
        chat.connect(restored)
        train.connect()
        actions: list[Any] = [*self._welcome.connect(), *runs.connect(), *compare.connect(), *models.connect()]
        opened = [self._open_tab, self._panel]
        actions += [on(tab.select, partial(self._show, name), [self._open_tab], opened) for name, tab in tabs.items()]

        def link(button: gr.Button, tab: str, handler: Handler, area: gr.HTML, inputs: Any, outputs: Any) -> None:
            """Make a button do what `handler` does, and then open a tab."""

            def follow(values: Inputs) -> Updates:
                return (handler(values) or {}) | self._show(tab, values) | {self._tabs: gr.update(selected=tab)}

            actions.append(act(button.click, follow, area, inputs, [*outputs, self._tabs, *opened]))

        link(self._welcome.own_data, "Train", lambda _: {}, train.problem, [self._open_tab], [])
        link(
            train.start_button,
            "Runs",
            self._start_run,
            train.problem,
            [*train.inputs, self._sent],
            runs.refresh_outputs,
        )
        link(runs.chat, "Chat", lambda values: {chat.model: values[runs.run]}, runs.problem, [runs.run], [chat.model])
        link(runs.export, "Models", self._choose_export, runs.problem, [runs.run], [models.model, models.format])
        link(runs.add_rows, "Train", self._add_rows, runs.problem, [runs.run], train.prefill_outputs)
        link(runs.compare, "Compare", self._pair_with_base, runs.problem, [runs.run], compare.models)
        link(compare.train, "Train", self._train_on_votes, compare.status, compare.models, train.prefill_outputs)

        inputs = [self._open_tab, self._sent, chat.model, *compare.models, *runs.refresh_inputs, models.model]
        outputs = [each for parts in self._contents.values() for part in parts for each in part.refresh_outputs]
        outputs.append(self._timer)
        triggers = [self._timer.tick, *(choice.change for choice in runs.refresh_inputs)]
        on(triggers, self._refresh, inputs, outputs, trigger_mode="always_last", concurrency_id="refresh")
        for action in [restored, *actions]:
            then(action, self._refresh, inputs, outputs, queue="refresh")

    def _keep_in_browser(self, components: list[Any]) -> Any:
        """Have each browser tab keep these values. Return the event at which it has put them back."""
        script = f"(...values) => kindling.%s(values.slice(0, {len(components)}))"
        gr.on([each.change for each in components], None, components, None, js=script % "keep", **QUIETLY)
        return self.blocks.load(None, components, components, js=script % "restore", **QUIETLY)

    def _show(self, tab: str, _: Inputs) -> Updates:
        return {self._open_tab: tab, self._panel: gr.update(visible=tab in TABS_WITH_CONTROLS)}

    def _start_run(self, values: Inputs) -> Updates:
        """The Runs tab opens on the new run, and never on what it showed last."""
        name, runs = self._train.start(values), self._runs
        values[self._sent].clear()
        updates = runs.refresh(dict.fromkeys(runs.refresh_inputs) | {runs.run: name})
        return updates | {runs.run: updates[runs.run] | {"value": name}}

    def _choose_export(self, values: Inputs) -> Updates:
        """Rounding can turn a close call into another answer, so a model of exact answers is offered in 16 bits."""
        model = self._catalog.model(values[self._runs.run])
        is_exact = (run := model.run) and run.lineage.is_greedy
        return {self._models.model: model.name, self._models.format: "f16" if is_exact else "q8_0"}

    def _add_rows(self, values: Inputs) -> Updates:
        return self._train.prefill(self._catalog.model(values[self._runs.run]).name, "lora", [])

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
        return self._train.prefill(next(winners, values[self._compare.models[0]]), "dpo", [pairs])

    def _refresh(self, values: Inputs) -> Updates:
        """Update the open tab. Only what has changed is sent, so that nothing flickers or closes under the user."""
        root, sent = self._catalog.root, values[self._sent]
        is_busy = any(job.is_alive for job in list_jobs(root)) or any(locked_under(root))
        wanted: Updates = {self._timer: gr.update(value=POLL_SECONDS if is_busy else IDLE_POLL_SECONDS)}
        for part in self._contents.get(values[self._open_tab], ()):
            try:
                wanted |= part.refresh(values)
            except FileNotFoundError:  # A run has just moved a file. The next tick finds it.
                wanted[self._timer] = gr.update(value=POLL_SECONDS)
        updates = {each: update for each, update in wanted.items() if sent.get(id(each)) != repr(update)}
        sent |= {id(each): repr(update) for each, update in updates.items()}
        return updates or {self._timer: gr.skip()}
