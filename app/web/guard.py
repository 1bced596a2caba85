"""Keep the page and its server from reaching other sites."""

import json
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..listening import error_response

UPLOAD_ROUTE = "/gradio_api/upload"  # Gradio streams this body to disk, within a limit of its own.
# With this policy the browser fetches nothing from another host, whatever ends up in the page.
CONTENT_SECURITY_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


@dataclass
class PageGuard:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if "://" in scope["path"]:  # Gradio's file routes take an address for a path, and fetch it.
            return await error_response(403, "This page serves only its own files.")(scope, receive, send)
        unread: list[Message] = []
        if scope["method"] == "POST" and scope["path"] != UPLOAD_ROUTE:
            body = await Request(scope, receive).body()
            if _names_a_remote_file(body):
                return await error_response(400, "Upload the file itself, and not its address.")(scope, receive, send)
            unread.append({"type": "http.request", "body": body})

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = (b"content-security-policy", CONTENT_SECURITY_POLICY)
                message["headers"] = [*message.get("headers", []), policy]
            await send(message)

        return await self.app(scope, receive_again, send_with_policy)


def _names_a_remote_file(body: bytes) -> bool:
    """Return whether an input is a file whose path is an address. Gradio would download it."""
    paths = []

    def note_path(fields: dict[str, Any]) -> None:
        paths.append(str(fields.get("path")))

    try:
        json.loads(body, object_hook=note_path)
    except (ValueError, RecursionError):  # It is a form, or Gradio will refuse it too.
        return False
    return any("://" in path for path in paths)
