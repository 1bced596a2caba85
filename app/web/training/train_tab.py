"""The Train tab. It turns a form into a command line, shows that, and starts it as a job."""

import json
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import gradio as gr

from ....base.errors import UserError
from ....base.wording import quoted
from ....device.runtime import Runtime
from ...commands.inspection import InspectSettings
from ...jobs import list_jobs, submit
from ..catalog import EXPORTS, UPLOADS, Catalog, chosen
from ..uploads import keep_upload, upload_files, upload_path
from ..widgets import QUIETLY, Inputs, Updates, act, fragment, note, on, picker, problem, text_area
from ..wording import LABELS, in_page_words
from .advanced import Advanced
from .form import Form
from .goals import DEFAULT_GOAL, GOALS, MODEL_FLAGS, Goal, suggested_bases
from .preview import column_names, inspect_settings, suitable_goals

HINTS = {
    "system": "For example: Name the team that should answer this ticket.",
    "labels": "If the reply is one of a few words, list them with commas between.",
    "decline": "If this is empty, it is “Sorry, I can't help with that.”",
    "teacher": "A larger model. If this is empty, one is chosen for you.",
    "reward_model_path": "It is optional, and has to be one that scores replies.",
}
# The browser applies a suggested goal, since only it knows whether the user has chosen another meanwhile.
APPLY_SUGGESTION = (
    "(goal, suggestion) => { const [old, fit] = JSON.parse(suggestion); return goal === old ? fit : goal }"
)


class TrainTab:
    def __init__(self, catalog: Catalog, runtime: Runtime, max_upload_mb: float) -> None:
        self._catalog = catalog
        self._suggested_bases = suggested_bases(runtime)
        self._upload_id, self._suggested_name = gr.Textbox(visible=False), gr.Textbox(visible=False)
        self._suggested_minutes = gr.Number(DEFAULT_GOAL.minutes, visible=False)
        self._suggested_goal = gr.Textbox(json.dumps([DEFAULT_GOAL.label] * 2), visible=False)
        gr.HTML(fragment("step", number=1, title="Your data"), padding=False)
        label = f"Tables, chats or texts, up to {max_upload_mb:,g} MB"
        self._files = gr.File(file_count="multiple", label=label, height=140, elem_id="data")
        self._chosen_files = text_area("data-files")
        self._preview = text_area("preview")
        with gr.Accordion(LABELS["columns"], visible=False) as self._columns, gr.Row():
            self._column_pickers = {
                "prompt": picker("The prompt's columns", multiselect=True, info="Empty lets Kindling choose."),
                "response": picker("The reply's columns", multiselect=True, info="Several are joined."),
            }
        gr.HTML(fragment("step", number=2, title="What the model should learn"), padding=False)
        self._goal = gr.Dropdown(list(GOALS), label="Goal", info=DEFAULT_GOAL.hint, filterable=False, interactive=True)
        self._fields = {
            flag: (picker if flag in MODEL_FLAGS else gr.Textbox)(label=LABELS[flag], info=hint, visible=False)
            for flag, hint in HINTS.items()
        }
        self._fields["teacher"].value = catalog.teacher
        with gr.Row():
            info = "One of yours, a suggested one, or a name on Hugging Face."
            self._base = picker(LABELS["from_weight"], self._suggested_bases[0], info=info, scale=3, min_width=280)
            self._minutes = gr.Number(DEFAULT_GOAL.minutes, label="Minutes", info="To learn for.", min_width=110)
            self._name = gr.Textbox(label="Name", info="For the new model.", max_lines=1, min_width=130)
        self._replace = gr.Checkbox(label=LABELS["overwrite"], visible=False)
        self._advanced = Advanced()
        gr.HTML(fragment("step", number=3, title="Start"), padding=False)
        self._command = text_area("command")
        self.start_button = gr.Button("Start training", variant="primary")
        self.problem = text_area("train-problem")

        pickers, fields = self._column_pickers.values(), [*self._fields.values(), *self._advanced.fields.values()]
        form = [self._upload_id, *pickers, self._goal, self._base, self._name]
        self.inputs: list[Any] = [*form, self._minutes, self._replace, *fields]
        self.refresh_outputs = [self._base, *(self._fields[flag] for flag in MODEL_FLAGS)]
        self.prefill_outputs = [*form, self._suggested_name, self._chosen_files, self._preview]

    def connect(self) -> None:
        pickers, goal, suggestion = self._column_pickers.values(), self._goal, self._suggested_goal
        names = [self._name, self._suggested_name]
        act(
            self._files.upload,
            self._keep,
            self.problem,
            [self._files, self._upload_id, *names],
            [self._files, *self.prefill_outputs],
        )
        on(self._chosen_files.click, lambda _: self._take([]), names, self.prefill_outputs)
        # Some fields change how the data is read: a list when it changes, and a text box only when the user leaves it.
        reading = [*pickers, *(each for name, each in self._advanced.fields.items() if name in InspectSettings.flags())]
        edits = [field.blur if isinstance(field, gr.Textbox) else field.change for field in reading]
        outputs = [goal, suggestion, self._columns, *pickers]
        on(
            [self._upload_id.change, *edits],
            self._offer_goals,
            [*self.inputs, suggestion],
            outputs,
            trigger_mode="always_last",
        )
        suggestion.change(None, [goal, suggestion], goal, js=APPLY_SUGGESTION, **QUIETLY)
        changes = [suggestion.change, goal.change, self._base.change, *edits]
        on(changes, self._show_data, self.inputs, [self._preview], trigger_mode="always_last")
        minutes = [self._minutes, self._suggested_minutes]
        shown = [goal, self._base, *minutes, self.start_button, *self._fields.values(), *self._advanced.components]
        on(goal.change, self._show_fields, [goal, *minutes], shown, trigger_mode="always_last")
        self._name.change(None, None, self._replace, js="() => false", **QUIETLY)
        changes = [self.start_button.click, *(field.change for field in self.inputs)]
        on(changes, self._show_command, self.inputs, [self._command, self._replace], trigger_mode="always_last")

    def refresh(self, _: Inputs) -> Updates:
        mine, given = self._catalog.text_models(), filter(None, [self._catalog.teacher])
        bases = list(dict.fromkeys([*mine, *self._suggested_bases]))
        return {
            self._base: gr.update(choices=bases),
            self._fields["teacher"]: gr.update(choices=[*given, *bases]),
            self._fields["reward_model_path"]: gr.update(choices=sorted(self._catalog.models().keys() - mine)),
        }

    def start(self, values: Inputs) -> str:
        """Start the run, and return its name."""
        form = self._form(values)
        form.check()
        return submit(self._catalog.root, "train", form.goal.run_name(form.name), form.arguments()).name

    def prefill(self, base: str, command: str, files: list[Path]) -> Updates:
        """Fill the form to train a model further. It gets a copy of the files, since a run's data may not grow."""
        goal = next(goal for goal in GOALS.values() if goal.command == command and (files or goal != DEFAULT_GOAL))
        name = self._suggest_name("votes" if files else base.partition("/")[0])
        return self._take(files) | name | {self._goal: goal.label, self._base: base}

    def _form(self, values: Inputs) -> Form:
        goal = chosen(GOALS, values[self._goal], "goals")
        typed = {flag: text for flag in goal.fields if (text := str(values[self._fields[flag]] or "").strip())}
        typed |= self._advanced.given(goal, values)
        picked = {part: values[each] for part, each in self._column_pickers.items()}
        columns = [f"{part}={'+'.join(map(str, names))}" for part, names in picked.items() if names]
        if columns := [*columns, *filter(None, [typed.pop("columns", "")])]:
            typed["columns"] = ",".join(columns)
        if values[self._minutes] is not None:
            typed["minutes"] = f"{values[self._minutes]:g}"
        if values[self._replace]:
            typed["overwrite"] = "1"
        base, name = (str(values[field] or "").strip() for field in (self._base, self._name))
        return Form(self._catalog, goal, values[self._upload_id] or "", base, name, typed)

    def _keep(self, values: Inputs) -> Updates:
        files = [Path(file) for file in values[self._files] or ()]
        updates = self._take(files) | {self._files: None}
        if updates[self._upload_id] != values[self._upload_id]:
            updates[self._preview] = note("Reading…")
        if files and values[self._name] in (None, "", values[self._suggested_name]):
            updates |= self._suggest_name(files[0].name.partition(".")[0] if len(files) == 1 else "documents")
        return updates

    def _take(self, files: list[Path]) -> Updates:
        """Make these files the data, with no column picked."""
        upload_id = keep_upload(self._catalog.root, files)
        names = [file.name for file in upload_files(self._catalog.root, upload_id)]
        updates: Updates = {each: [] for each in self._column_pickers.values()}
        return updates | {self._upload_id: upload_id, self._chosen_files: fragment("files", names=names)}

    def _suggest_name(self, wanted: str) -> Updates:
        stem = re.sub(r"\W+", "_", wanted).strip("_")[:40] or "model"
        taken = {UPLOADS, EXPORTS, *(job.name.partition("/")[0] for job in list_jobs(self._catalog.root, "train"))}
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        free = next(name for name in names if name not in taken and not (self._catalog.root / name).exists())
        return {self._name: free, self._suggested_name: free}

    def _offer_goals(self, values: Inputs) -> Updates:
        """List the data's columns, and mark the goals that it does not suit. A suitable one that was chosen stays."""
        form, names, goals = self._form(values), [], list(GOALS.values())
        fit: Goal = form.goal
        with suppress(UserError):  # The preview says what is wrong.
            data = inspect_settings(form.typed | {"data_path": upload_path(self._catalog.root, form.upload_id)}).data
            names = column_names(data := data.updated(system=None))
            goals = suitable_goals(data)
            was_suggested = fit.label == json.loads(values[self._suggested_goal])[1]
            if fit not in goals or (was_suggested and fit.records != goals[0].records):
                fit = goals[0]
        # No goal is left out, since Gradio shows wrong entries in a list that shrinks while it is open.
        marked = [(label if goal in goals else f"{label}: not for this data", label) for label, goal in GOALS.items()]
        return {each: gr.update(choices=names) for each in self._column_pickers.values()} | {
            self._columns: gr.update(visible=bool(names or "columns" in form.typed)),
            self._goal: gr.update(choices=marked),
            self._suggested_goal: json.dumps([form.goal.label, fit.label, form.upload_id]),
        }

    def _show_data(self, values: Inputs) -> Updates:
        try:
            return {self._preview: self._form(values).preview() if values[self._upload_id] else ""}
        except UserError as error:
            return {self._preview: problem(error)}

    def _show_fields(self, values: Inputs) -> Updates:
        goal = GOALS.get(str(values[self._goal]), DEFAULT_GOAL)
        updates: Updates = {field: gr.update(visible=flag in goal.fields) for flag, field in self._fields.items()}
        if values[self._minutes] == values[self._suggested_minutes]:  # Else the user has typed it.
            updates[self._minutes] = updates[self._suggested_minutes] = goal.minutes
        return (
            updates
            | self._advanced.show(goal)
            | {
                self._goal: gr.update(info=goal.hint),
                self._base: gr.update(visible=goal.has_base),
                self.start_button: "Write the rows" if goal.is_reviewed else "Start training",
            }
        )

    def _show_command(self, values: Inputs) -> Updates:
        try:
            form = self._form(values)
            command, is_taken = fragment("command", words=map(quoted, form.arguments())), form.is_taken
        except UserError as error:
            command, is_taken = note(in_page_words(str(error))), False
        return {self._command: command, self._replace: gr.update(visible=is_taken or values[self._replace])}
