"""Render Jinja chat templates as transformers does. They come with downloaded models, so they run in a sandbox."""

import json
import re
from datetime import datetime
from importlib import resources
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..base.errors import UserError

CHATML = resources.files(__package__).joinpath("chatml.jinja").read_text(encoding="utf-8")
# An export has the model's defaults between these comments, before its own template.
DEFAULTS_START = "{#- Kindling added this part. It gives a conversation the form that the model was trained on. #}\n"
DEFAULTS_END = "{#- The model's own template follows. #}\n"


def without_defaults(template: str | None) -> str | None:
    """Return an export's template as it was in training. Kindling takes the defaults from the lineage instead."""
    return template.rpartition(DEFAULTS_END)[2] if template and template.startswith(DEFAULTS_START) else template


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _tojson
        # transformers' {% generation %} block only marks the replies, which the renderer finds for itself.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        functions = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._compiled = sandbox.from_string(source, globals=functions | special_tokens)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template is not valid Jinja: {error}") from None

    def render(self, **variables: Any) -> str:
        try:
            return self._compiled.render(variables)
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            raise UserError(f"The model's chat template rejects this conversation: {error}") from None


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replace Jinja's own filter, which sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
