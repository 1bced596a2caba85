"""Start the web server."""

import os
import secrets
from dataclasses import dataclass, replace
from importlib import resources
from typing import Annotated, Any

import gradio as gr
from fastapi import FastAPI, Form
from fastapi.security import OAuth2PasswordRequestForm
from gradio.routes import templates
from jinja2 import FunctionLoader
from starlette.types import ASGIApp

from ...base.settings import Settings, setting
from ...device.settings import DeviceSettings
from ..inference_settings import AssistantSettings, DocumentSettings, PrefixCacheSettings, SourceSettings
from ..listening import AddressSettings, GuardMiddleware, run_app
from .catalog import EXPORTS, Catalog
from .chatting.controls import ModelCache
from .guard import UPLOAD_ROUTE, PageGuard
from .page import Page

# Gradio's semibold file of this font has no Latin letters, so its bold one takes that place.
FONTS = (gr.themes.LocalFont("Source Sans Pro", weights=(400, 700)), "system-ui", "sans-serif")
# Against white, and under white text, this orange has the contrast that WCAG's level AA asks for.
THEME = gr.themes.Default(primary_hue="orange", font=FONTS).set(
    **{f"button_primary_background_fill{mode}": "*primary_700" for mode in ("", "_dark")},
    **{f"button_primary_background_fill_hover{mode}": "*primary_800" for mode in ("", "_dark")},
    **{f"button_cancel_background_fill{mode}": "#b91c1c" for mode in ("", "_dark", "_hover", "_hover_dark")},
    button_primary_border_color="*primary_700",
    color_accent="*primary_700",
    body_text_color_subdued="*neutral_600",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    block_info_text_color="*neutral_600",
    block_label_text_color="*neutral_700",
    block_title_text_color="*neutral_800",
    button_large_text_size="*text_md",
    button_large_text_weight="400",
)


@dataclass(frozen=True, kw_only=True)
class WebSettings(Settings):
    password: str | None = setting(
        None, "the password to log in with, under any user name or none; also read from KINDLING_PASSWORD"
    )
    max_upload_mb: float = setting(1000.0, "the size of the largest file that the page takes", above=0)
    teacher: str | None = setting(None, "a teacher for the page to offer, such as http://localhost:11434/v1#NAME")
    address: AddressSettings = AddressSettings(port=7860)
    model: SourceSettings = SourceSettings()
    prefix_cache: PrefixCacheSettings = PrefixCacheSettings()
    assistant: AssistantSettings = AssistantSettings()
    search: DocumentSettings = DocumentSettings()
    hardware: DeviceSettings = DeviceSettings()

    def models(self) -> ModelCache:
        catalog = Catalog(self.model, self.hardware, self.teacher, self.search.given().get("embedding_model"))
        return ModelCache(catalog, self.assistant, self.prefix_cache)


def web(settings: WebSettings) -> None:
    settings = replace(settings, password=settings.password or os.environ.get("KINDLING_PASSWORD"))
    with settings.address.listen(settings.password, "--password") as listener:
        models = settings.models()
        run_app(make_app(settings, models), listener, lambda url: f"Running on {models.runtime}. Open {url}")


def make_app(settings: WebSettings, models: ModelCache) -> ASGIApp:
    def check_login(_user: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), str(settings.password).encode())

    templates.env.loader = FunctionLoader(_with_script)
    blocks = Page(models, settings.search, settings.max_upload_mb).blocks
    app = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        blocks,
        "/",
        auth=check_login if settings.password else None,
        auth_message="Only the password is needed.",
        theme=THEME,
        css=_own_file("style.css"),
        max_file_size=int(1e6 * settings.max_upload_mb),
        allowed_paths=[str((models.catalog.root / EXPORTS).resolve())],
        footer_links=[],
        enable_monitoring=False,
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
    )
    # Gradio would look at its empty queue a thousand times a second.
    blocks._queue.sleep_when_free, blocks._queue.progress_update_sleep_when_free = 0.02, 0.5
    mount: Any = app.routes[-1]
    mount.app.dependency_overrides[OAuth2PasswordRequestForm] = _password_alone
    return GuardMiddleware(PageGuard(app), local_only=not settings.password, streamed_route=UPLOAD_ROUTE)


def _with_script(template: str) -> str:
    """Return one of Gradio's pages with page.js. That has to run before Gradio's own scripts, and so is no `head`."""
    script = f"{{% raw %}}<script>{_own_file('page.js')}</script>{{% endraw %}}"
    page = resources.files(gr).joinpath("templates", template).read_text(encoding="utf-8")
    return page.replace("<head>", f"<head>{script}", 1)


def _own_file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _password_alone(password: Annotated[str, Form()]) -> OAuth2PasswordRequestForm:
    """Read the login form. Gradio's own reader requires a user name."""
    return OAuth2PasswordRequestForm(username="user", password=password)
