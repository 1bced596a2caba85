"""The Advanced panel of the Train tab. It has a field for each flag, made from the commands' settings classes."""

from collections import defaultdict
from typing import Any

import gradio as gr

from ....base.settings import Flag
from ...cli.flags import shown_default
from ..widgets import Inputs, Updates
from .goals import DEFAULT_GOAL, GOALS, Goal


class Advanced:
    """An empty field leaves its flag out, so every goal keeps its own defaults."""

    def __init__(self) -> None:
        flags = {name: flag for goal in reversed(GOALS.values()) for name, flag in goal.flags.items()}
        first = DEFAULT_GOAL.flags
        by_group: dict[str, list[Flag]] = defaultdict(list)
        for name in dict.fromkeys([*first, *flags]):
            by_group[flags[name].group].append(flags[name])
        self.fields: dict[str, gr.Textbox | gr.Dropdown] = {}
        self._groups: dict[gr.Accordion, list[str]] = {}
        with gr.Accordion("Advanced", open=False):
            for title, members in by_group.items():
                names = [flag.name for flag in members]
                with gr.Accordion(title, open=False, visible=not first.keys().isdisjoint(names)) as group, gr.Row():
                    self.fields |= {flag.name: _field(flag, visible=flag.name in first) for flag in members}
                self._groups[group] = names
        self.components = [*self._groups, *self.fields.values()]

    def given(self, goal: Goal, values: Inputs) -> dict[str, str]:
        """Return what is typed in the fields that are shown for this goal."""
        flags = goal.flags
        typed = {name: str(values[field] or "") for name, field in self.fields.items() if name in flags}
        return {name: text for name, text in typed.items() if text.strip()}

    def show(self, goal: Goal) -> Updates:
        flags = goal.flags
        updates: Updates = {
            each: gr.update(visible=not flags.keys().isdisjoint(names)) for each, names in self._groups.items()
        }
        for name, field in self.fields.items():
            updates[field] = (
                gr.update(visible=True, info=_info(flags[name])) if name in flags else gr.update(visible=False)
            )
        return updates


def _choices(flag: Flag) -> list[str]:
    """Return the choices of every goal's flag of this name. The command refuses one that is not its own."""
    if flag.type is bool:
        return ["yes", "no"]
    namesakes = (goal.flags.get(flag.name, flag) for goal in GOALS.values()) if flag.limits.choices else ()
    return list(dict.fromkeys(choice for namesake in namesakes for choice in namesake.limits.choices or ()))


def _info(flag: Flag) -> str:
    default = ("yes" if flag.default else "no") if isinstance(flag.default, bool) else shown_default(flag)
    text = flag.help.replace("<", "&lt;").replace("*", r"\*")  # Gradio reads it as Markdown.
    if flag.limits.choices and list(flag.limits.choices) != _choices(flag):
        text += f"; here one of {', '.join(flag.limits.choices)}"
    return f"{text} (default: {default})" if default else text


def _field(flag: Flag, visible: bool) -> gr.Textbox | gr.Dropdown:
    options: dict[str, Any] = {"label": flag.name, "info": _info(flag), "visible": visible, "min_width": 260}
    choices = _choices(flag)
    return gr.Dropdown([("default", ""), *choices], **options) if choices else gr.Textbox(**options)
