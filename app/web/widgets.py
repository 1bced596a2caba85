"""What the tabs share: their handlers' types, the pickers, and the HTML fragments."""

import re
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import gradio as gr
import jinja2

from ...base.errors import UserError
from ..jobs import Job

Inputs = Mapping[Any, Any]  # What Gradio passes to a handler: the value of each input component.
Updates = dict[Any, Any]  # What a handler returns: the new value of each component that changes.
Handler = Callable[[Inputs], Updates | None]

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


def job_status(job: Job, title: str) -> str:
    """Return a job's state with its progress, or with its error."""
    state, log = job.state, job.log
    progress = re.findall(r"^ *(\d+)%  (.*)$", log, re.MULTILINE)
    percent, detail = progress[-1] if progress and state == "running" else (None, "")
    if state == "running" and not progress:
        detail = log.rpartition("\n")[2] or "Starting."
    if state == "failed":
        detail = log.rpartition("error: ")[2] if "error: " in log else log.rpartition("\n")[2]
    return fragment("status", title=title, state=state, percent=percent, detail=STATE_NOTES.get(state, detail))


def picker(label: str, value: str | None = None, **options: Any) -> gr.Dropdown:
    """Return a list to choose from. Its handlers check the value, since a restarted server has forgotten the list."""
    return gr.Dropdown([value] if value else [], label=label, interactive=True, allow_custom_value=True, **options)


def offer(names: Sequence[str], chosen: object, default: int = 0) -> dict[str, Any]:
    """Return a picker's update. It keeps what is chosen, if that is still listed."""
    if chosen in names:
        return gr.update(choices=list(names))
    return gr.update(choices=list(names), value=names[min(default, len(names) - 1)] if names else None)


def text_area(elem_id: str | None = None) -> gr.HTML:
    return gr.HTML(elem_id=elem_id, padding=False)


def on(triggers: Any, handler: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any], **more: Any) -> Any:
    """Call `handler(values)` at each of these events."""
    return gr.on(triggers, handler, set(inputs), list(outputs), **QUIETLY, **more)


def act(
    triggers: Any, handler: Handler, area: gr.HTML, inputs: Sequence[Any], outputs: Sequence[Any] = (), **more: Any
) -> Any:
    """Do the same with a handler that may refuse. That is shown in `area`, and the rest of the page stays as it is."""

    def handle(values: Inputs) -> Updates:
        try:
            return {area: ""} | (handler(values) or {})
        except UserError as error:
            return {area: note(str(error), "problem")}
        except OSError as error:
            return {area: note(f"{error.filename or 'A file'}: {error.strerror}.", "problem")}

    return on(triggers, handle, inputs, [area, *outputs], **more)


def then(event: Any, handler: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any], queue: str) -> None:
    """Call `handler(values)` after another event's handler. Those of one `queue` run one at a time."""
    event.then(handler, set(inputs), list(outputs), trigger_mode="multiple", concurrency_id=queue, **QUIETLY)
