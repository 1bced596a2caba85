"""Put the page on the air."""

import os
import secrets
from dataclasses import dataclass

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...model.sampling import Sampling
from ...model.settings import redefault, setting
from ..listening import AddressSettings, Guard, run_app
from .page import STYLE, make_page
from .shelf import PageSettings, Shelf

# Whatever gets into the page, the browser will fetch nothing from another host.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


@dataclass(frozen=True, kw_only=True)
class WebSettings(AddressSettings, PageSettings):
    port: int = redefault(AddressSettings, "port", 7860)
    password: str | None = setting(None, "asked for with any user name; also read from KINDLING_PASSWORD")


def web(settings: WebSettings) -> None:
    password = settings.password or os.environ.get("KINDLING_PASSWORD")

    def admits(_user: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), str(password).encode())

    with settings.listen(password, "--password") as listener:
        shelf = Shelf(settings)
        app = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            make_page(shelf, settings.part(Sampling)),
            "/",
            auth=admits if password else None,
            theme=gr.themes.Default(primary_hue="orange"),
            css=STYLE,
            max_file_size=1,
            footer_links=[],
            enable_monitoring=False,
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
        )
        guarded = Guard(_with_policy(app), local_only=not password)
        run_app(guarded, listener, lambda address: f"Running on {shelf.runtime}. Open {address}")


def _with_policy(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", POLICY)]
            await send(message)

        await app(scope, receive, send_with_policy)

    return serve
