"""Start the web server."""

import os
import secrets
from dataclasses import dataclass

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...device.settings import DeviceSettings, Settings, setting
from ..listening import AddressSettings, GuardMiddleware, run_app
from ..loading import AssistantSettings, DocumentSettings, PrefixCacheSettings, SourceSettings
from .model_cache import ModelCache
from .page import STYLE, make_page

# With this policy the browser fetches nothing from another host, whatever ends up in the page.
CONTENT_SECURITY_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


@dataclass(frozen=True, kw_only=True)
class WebSettings(Settings):
    password: str | None = setting(
        None, "the password to log in with, under any user name; also read from KINDLING_PASSWORD"
    )
    address: AddressSettings = AddressSettings(port=7860)
    model: SourceSettings = SourceSettings()
    prefix_cache: PrefixCacheSettings = PrefixCacheSettings()
    assistant: AssistantSettings = AssistantSettings()
    search: DocumentSettings = DocumentSettings()
    hardware: DeviceSettings = DeviceSettings()


def web(settings: WebSettings) -> None:
    password = settings.password or os.environ.get("KINDLING_PASSWORD")

    def check_login(_user: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), str(password).encode())

    with settings.address.listen(password, "--password") as listener:
        documents = settings.search.open(settings.model.save_dir)
        models = ModelCache(settings.model, settings.assistant, settings.hardware, settings.prefix_cache, documents)
        app = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            make_page(models, settings.assistant.sampling),
            "/",
            auth=check_login if password else None,
            theme=gr.themes.Default(primary_hue="orange"),
            css=STYLE,
            max_file_size=1,
            footer_links=[],
            enable_monitoring=False,
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
        )
        guarded = GuardMiddleware(_with_security_policy(app), local_only=not password)
        run_app(guarded, listener, lambda url: f"Running on {models.runtime}. Open {url}")


def _with_security_policy(app: ASGIApp) -> ASGIApp:
    """Wrap the app so that every response has the Content-Security-Policy header."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message.get("headers", []),
                    (b"content-security-policy", CONTENT_SECURITY_POLICY),
                ]
            await send(message)

        await app(scope, receive, send_with_policy)

    return serve
