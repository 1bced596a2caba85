"""The Train tab. It turns a form into a command line, shows that, and starts it as a job."""

import re
from itertools import count
from pathlib import Path

import gradio as gr

from ....base.errors import UserError
from ....base.files import RUN_FILE
from ....base.wording import quoted
from ....device.runtime import Runtime
from ....trainer.run.folder import RunFolder
from ....trainer.settings import OutputSettings, TrainSettings
from ...commands.inspection import InspectSettings
from ...jobs import find_job, list_jobs, submit
from ..catalog import EXPORTS, UPLOADS, Catalog, chosen
from ..uploads import keep_upload, upload_path
from ..widgets import Inputs, Updates, act, fragment, note, on, picker, text_area
from .advanced import Advanced
from .goals import DEFAULT_GOAL, GOALS, MODEL_FLAGS, Goal, command_line, suggested_bases
from .preview import column_names, inspect_settings, render_preview, suitable_goals

Field = gr.Textbox | gr.Dropdown | gr.Number

DEFAULT_MINUTES = 5
MODEL_LABELS = {"teacher": "Teacher", "reward_model_path": "Reward model (optional)"}


class TrainTab:
    def __init__(self, catalog: Catalog, runtime: Runtime, max_upload_mb: float) -> None:
        self._catalog = catalog
        self._suggested = suggested_bases(runtime)
        self._upload_id = gr.Textbox(visible=False)
        self._understood = gr.State("")  # The upload for which the goal was chosen.
        self._suggested_name = gr.Textbox(visible=False)
        gr.HTML(fragment("step", number=1, title="Your data"), padding=False)
        label = (
            f"A table, conversations or documents, of up to {max_upload_mb:,g} MB each. Larger ones need a terminal."
        )
        self._files = gr.File(file_count="multiple", label=label, height=150, elem_id="data")
        self._preview = text_area("preview")
        with gr.Row(visible=False) as self._columns:
            self._column_pickers = {
                "prompt": picker("The prompt's columns", multiselect=True, info="Empty lets Kindling choose."),
                "response": picker("The reply's columns", multiselect=True, info="Several are joined."),
            }
        gr.HTML(fragment("step", number=2, title="What to train"), padding=False)
        with gr.Row():
            self._goal = picker("Goal", DEFAULT_GOAL.label, info="Those that suit the data.", scale=2, min_width=260)
            info = "Yours, a suggested one, or any Hub id."
            self._base = picker("Start from", self._suggested[0], info=info, scale=3, min_width=280)
            self._minutes = gr.Number(DEFAULT_MINUTES, label="Minutes", info="For training.", min_width=110)
            self._name = gr.Textbox(label="Name", info="For the new model.", max_lines=1, min_width=130)
        self._others = {flag: picker(MODEL_LABELS[flag], visible=False) for flag in MODEL_FLAGS}
        self._advanced = Advanced()
        gr.HTML(fragment("step", number=3, title="Start"), padding=False)
        self._command = text_area("command")
        self.start_button = gr.Button("Start training", variant="primary")
        self.problem = text_area("train-problem")

        pickers, others = self._column_pickers.values(), self._others.values()
        form: list[Field] = [self._goal, self._base, self._name]
        advanced = self._advanced.fields.values()
        self.inputs: list[Field] = [self._upload_id, *pickers, *form, self._minutes, *others, *advanced]
        self.refresh_outputs = [self._base, *others]
        self.prefill_outputs = [self._upload_id, *pickers, *form, self._suggested_name]

    def connect(self) -> None:
        pickers = self._column_pickers.values()
        kept = [self._upload_id, self._name, self._suggested_name]
        act(self._files.change, self._keep, self.problem, [self._files, *kept], [*kept, *pickers, self._preview])
        # Some fields change how the data is read: a list when it changes, and a text box only when the user leaves it.
        reading = [*pickers, *(each for name, each in self._advanced.fields.items() if name in InspectSettings.flags())]
        edits = [field.blur if isinstance(field, gr.Textbox) else field.change for field in reading]
        changes = [self._upload_id.change, self._goal.input, self._base.change, *edits]
        outputs = [self._preview, self._goal, self._columns, *pickers, self._understood]
        on(changes, self._understand, [*self.inputs, self._understood], outputs, trigger_mode="always_last")
        on(self._goal.change, self._show_fields, [self._goal], [*self.refresh_outputs, *self._advanced.components])
        changes = [field.change for field in self.inputs]
        on(changes, self._show_command, self.inputs, [self._command], trigger_mode="always_last")

    def refresh(self, _: Inputs) -> Updates:
        models = self._catalog.models()
        mine = [name for name, model in models.items() if model.writes_text]
        bases = list(dict.fromkeys([*mine, *self._suggested]))
        return {
            self._base: gr.update(choices=bases),
            self._others["teacher"]: gr.update(choices=bases),
            self._others["reward_model_path"]: gr.update(choices=[name for name in models if name not in mine]),
        }

    def start(self, values: Inputs) -> str:
        """Start the run, and return its name. What `kindling` would refuse at once is refused here."""
        goal = chosen(GOALS, values[self._goal], "goals")
        arguments = self._arguments(values)
        settings = goal.parse(arguments)
        name = goal.run_name(values[self._name].strip())
        job = find_job(self._catalog.root, "train", name)
        if isinstance(settings, TrainSettings) and not (job and job.is_alive):
            RunFolder(settings.output).check_replaceable()
        return submit(self._catalog.root, "train", name, arguments).name

    def prefill_dpo(self, pairs: Path, base: str) -> Updates:
        """Fill the form to train on preference pairs. It gets a copy, since a run's data may not grow under it."""
        dpo = next(label for label, goal in GOALS.items() if goal.command == "dpo")
        return self._take([pairs]) | self._suggest_name("votes") | {self._goal: dpo, self._base: base}

    def _keep(self, values: Inputs) -> Updates:
        files = [Path(file) for file in values[self._files] or ()]
        updates = self._take(files)
        if files and updates[self._upload_id] != values[self._upload_id]:
            updates[self._preview] = note("Reading…")
        if files and values[self._name] in (None, "", values[self._suggested_name]):
            updates |= self._suggest_name(files[0].name.partition(".")[0] if len(files) == 1 else "documents")
        return updates

    def _take(self, files: list[Path]) -> Updates:
        """Make these files the data, with no column picked."""
        updates: Updates = {each: [] for each in self._column_pickers.values()}
        return updates | {self._upload_id: keep_upload(self._catalog.root, files)}

    def _suggest_name(self, wanted: str) -> Updates:
        stem = re.sub(r"\W+", "_", wanted).strip("_")[:40] or "model"
        taken = {UPLOADS, EXPORTS, *(job.name.partition("/")[0] for job in list_jobs(self._catalog.root, "train"))}
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        free = next(name for name in names if name not in taken and not (self._catalog.root / name).exists())
        return {self._name: free, self._suggested_name: free}

    def _data_flags(self, goal: Goal, values: Inputs) -> dict[str, str | Path]:
        """Return the data's path, its columns, and all that is typed under Advanced."""
        flags: dict[str, str | Path] = {"data_path": upload_path(self._catalog.root, values[self._upload_id])}
        picked = {part: values[each] for part, each in self._column_pickers.items()}
        columns = [f"{part}={'+'.join(map(str, names))}" for part, names in picked.items() if names]
        advanced = self._advanced.given(goal, values)
        if columns := [*columns, *filter(None, [advanced.pop("columns", "")])]:
            flags["columns"] = ",".join(columns)
        return flags | advanced

    def _arguments(self, values: Inputs) -> list[str]:
        goal = chosen(GOALS, values[self._goal], "goals")
        flags: dict[str, str | Path] = {"config": "notes"} if goal.is_recipe else {}
        flags |= self._data_flags(goal, values)
        if goal.lora_rank:
            flags.setdefault("lora_rank", str(goal.lora_rank))
        if goal.has_base:
            flags["from_weight"] = self._catalog.reference(values[self._base])
        for flag, field in self._others.items():
            if flag in goal.flags and values[field]:
                flags[flag] = self._catalog.reference(values[field])
        if values[self._minutes] is not None:
            flags["minutes"] = f"{values[self._minutes]:g}"
        flags |= {name: value for name, value in self._catalog.shared_flags().items() if name not in flags}
        name = (values[self._name] or "").strip()
        folder = OutputSettings(save_dir=self._catalog.source.save_dir, save_weight=name).folder
        if name in (UPLOADS, EXPORTS):
            raise UserError(f"The page keeps files in {folder}. Choose another name.")
        if goal.is_recipe and (folder / RUN_FILE).exists():
            raise UserError(f"{folder} holds a model, and this goal needs a folder of its own. Choose another name.")
        return command_line(goal.command, flags | ({"save_dir": folder} if goal.is_recipe else {"save_weight": name}))

    def _understand(self, values: Inputs) -> Updates:
        """Read the data, offer the goals that it suits, and show it as the chosen one would train on it."""
        updates: Updates = {self._preview: "", self._columns: gr.update(visible=False)}
        if not values[self._upload_id]:
            return updates
        try:
            goal = chosen(GOALS, values[self._goal], "goals")
            data = inspect_settings(self._data_flags(goal, values)).updated(system=None).data
            names = column_names(data)
            updates[self._columns] = gr.update(visible=bool(names or data.columns))
            updates |= {each: gr.update(choices=names) for each in self._column_pickers.values()}
            goals = suitable_goals(data)
            is_new_data = values[self._understood] != values[self._upload_id]
            if goal not in goals or (is_new_data and goal.records != goals[0].records):
                goal = goals[0]
            updates[self._understood] = values[self._upload_id]
            updates[self._goal] = gr.update(choices=[each.label for each in goals], value=goal.label)
            flags = self._data_flags(goal, values) | self._tokenizer_flags(goal, values[self._base])
            updates[self._preview] = render_preview(inspect_settings(flags), goal)
        except UserError as error:
            updates[self._preview] = note(str(error), "problem")
            if "--columns" in str(error):
                updates[self._columns] = gr.update(visible=True)
        return updates

    def _tokenizer_flags(self, goal: Goal, base: object) -> dict[str, str]:
        """Name the base for `kindling inspect`. Of a model on the Hub, only the tokenizer is downloaded."""
        if not goal.has_base:
            return {}
        listed = self._catalog.models().get(str(base))
        is_local = listed is not None and listed.folder is not None
        return {"load_from" if is_local else "tokenizer": self._catalog.reference(base)}

    def _show_fields(self, values: Inputs) -> Updates:
        goal = GOALS.get(str(values[self._goal]), DEFAULT_GOAL)
        others = {field: gr.update(visible=flag in goal.flags) for flag, field in self._others.items()}
        return {self._base: gr.update(visible=goal.has_base)} | others | self._advanced.show(goal)

    def _show_command(self, values: Inputs) -> Updates:
        try:
            return {self._command: fragment("command", words=map(quoted, self._arguments(values)))}
        except UserError as error:
            return {self._command: note(str(error))}
