"""What the tabs share: their handlers' types, the pickers, and the HTML fragments."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import gradio as gr
import jinja2

from ...base.errors import UserError
from ..jobs import Job, list_jobs
from .wording import in_page_words

Inputs = Mapping[Any, Any]  # What Gradio passes to a handler: the value of each input component.
Updates = dict[Any, Any]  # What a handler returns: the new value of each component that changes.
Handler = Callable[[Inputs], Updates | None]
Fields = Mapping[str, str]  # The data attributes of an element of HTML.

MAX_MESSAGE_CHARACTERS = 100_000
FRAGMENTS = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
    resources.files(__package__).joinpath("fragments.jinja").read_text(encoding="utf-8")
)
QUIETLY: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "undocumented"}
STATE_NOTES = {
    "waiting": "It starts when the run before it has ended.",
    "stopping": "It is saving what it has done.",
    "dead": "Its process ended without a word, as when it is killed or memory runs out.",
}


def fragment(macro: str, /, **values: Any) -> str:
    """Render one macro of fragments.jinja. Every value is escaped."""
    return str(getattr(FRAGMENTS.module, macro)(**values))


def note(text: str, kind: str = "muted") -> str:
    return fragment("note", text=text, kind=kind)


def problem(message: object) -> str:
    return note(in_page_words(str(message)), "problem")


def job_status(job: Job, title: str, can_stop: bool = True) -> str:
    """Return a job's state with its progress, or with its error. `on_job_buttons` serves its button."""
    state, log = job.state, job.log
    last_line = log.rpartition("\n")[2]
    progress = re.findall(r"^ *(\d+)%  (.*)$", log.rpartition("\n\nStep ")[2], re.MULTILINE)
    percent, detail = progress[-1] if progress and state == "running" else (None, "")
    if state == "running" and not progress:
        detail = last_line or "Starting."
    if state == "failed":
        detail = log.rpartition("error: ")[2] if "error: " in log else last_line
    if state == "finished" and last_line.startswith("With no model"):  # A recipe ends by saying what to use.
        detail = last_line
    detail = in_page_words(STATE_NOTES.get(state, detail))
    action = "Dismiss" if state in ("failed", "dead", "stopped") else "Stop" if can_stop and job.is_alive else None
    return fragment(
        "status", title=title, state=state, percent=percent, detail=detail, action=action, job=job.folder.name
    )


def on_job_buttons(area: gr.HTML, root: Path, problem_area: gr.HTML) -> Any:
    def handle(fields: Fields) -> None:
        for job in list_jobs(root):
            if job.folder.name == fields["job"] and job.is_alive == (fields["action"] == "Stop"):
                (job.stop if job.is_alive else job.forget)()

    return on_buttons(area, handle, problem_area)


def picker(label: str, value: str | None = None, **options: Any) -> gr.Dropdown:
    """Return a list to choose from. Its handlers check the value, since a restarted server has forgotten the list."""
    return gr.Dropdown([value] if value else [], label=label, interactive=True, allow_custom_value=True, **options)


def offer(names: Sequence[str], chosen: object, default: int = 0) -> dict[str, Any]:
    """Return a picker's update. It keeps what is chosen, if that is still listed."""
    if chosen in names:
        return gr.update(choices=list(names))
    return gr.update(choices=list(names), value=names[min(default, len(names) - 1)] if names else None)


def text_area(elem_id: str | None = None) -> gr.HTML:
    return gr.HTML(elem_id=elem_id, padding=False, js_on_load="kindling.listen(element, trigger)")


def message_box(elem_id: str, label: str, **options: Any) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=label, show_label=False, submit_btn="Send", elem_id=elem_id, **options)


def on_message(box: gr.Textbox, handler: Handler, inputs: Sequence[Any], outputs: Sequence[Any], **more: Any) -> Any:
    """Call `handler` with what is sent from a message box, which the browser empties."""

    def handle(values: Inputs) -> Updates | None:
        if len(values[box]) > MAX_MESSAGE_CHARACTERS:
            text = f"A message can have {MAX_MESSAGE_CHARACTERS:,} characters. Add a longer text under Documents."
            raise gr.Error(text, title="Not sent", print_exception=False)
        return handler(values) if values[box].strip() else dict.fromkeys(outputs, gr.skip())

    at = sum(each._id < box._id for each in inputs)  # Gradio orders a set of inputs so.
    taken = f"kindling.take('{box.elem_id}', {MAX_MESSAGE_CHARACTERS})"
    script = f"(...values) => values.slice(0, {len(inputs) + 1}).with({at}, {taken})"
    return on(box.submit, handle, [*inputs, box], outputs, js=script, trigger_mode="multiple", **more)


def on(triggers: Any, handler: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any], **more: Any) -> Any:
    """Call `handler(values)` at each of these events."""
    return gr.on(triggers, handler, set(inputs), list(outputs), **QUIETLY, **more)


def act(
    triggers: Any, handler: Handler, area: gr.HTML, inputs: Sequence[Any], outputs: Sequence[Any] = (), **more: Any
) -> Any:
    """Do the same with a handler that may refuse. That is shown in `area`, and the rest of the page stays as it is."""

    return on(triggers, lambda values: caught(partial(handler, values), area), inputs, [area, *outputs], **more)


def on_buttons(html: gr.HTML, handler: Callable[[Fields], Updates | None], area: gr.HTML, **more: Any) -> Any:
    """Do the same when a button in a `text_area` is clicked, or a text in it is edited."""

    def handle(event: gr.EventData) -> Updates:
        return caught(partial(handler, event.fields), area)

    return html.click(handle, None, [area], trigger_mode="multiple", **QUIETLY, **more)


def caught(handler: Callable[[], Updates | None], area: gr.HTML) -> Updates:
    """Return the handler's updates, or else the one that shows its refusal in `area`."""
    try:
        return {area: ""} | (handler() or {})
    except UserError as error:
        return {area: problem(error)}
    except OSError as error:
        return {area: problem(f"{error.filename or 'A file'}: {error.strerror}.")}


def then(event: Any, handler: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any], queue: str) -> None:
    """Call `handler(values)` after another event's handler. Those of one `queue` run one at a time."""
    event.then(handler, set(inputs), list(outputs), trigger_mode="multiple", concurrency_id=queue, **QUIETLY)
