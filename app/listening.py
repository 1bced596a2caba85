"""What the server and the web page share: where they listen, and what they refuse before reading a request."""

import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..device.errors import UserError
from ..model.settings import Settings, setting

log = logging.getLogger(__name__)

LARGEST_BODY = 4_000_000  # Bytes.


@dataclass(frozen=True, kw_only=True)
class AddressSettings(Settings):
    host: str = setting("127.0.0.1", "the address to listen on; any but loopback has to be guarded")
    port: int = setting(8998, "the port; 0 takes a free one", least=0, most=65535)

    def listen(self, secret: str | None, flag: str) -> socket.socket:
        """Called before a model is loaded, so that a mistake shows at once."""
        if not secret and not is_loopback(self.host):
            raise UserError(f"--host {self.host} lets other machines in, so it needs {flag}.")
        try:
            return socket.create_server(
                (self.host, self.port), family=socket.AF_INET6 if ":" in self.host else socket.AF_INET
            )
        except OSError as error:
            raise UserError(
                f"Cannot listen on {self.host}:{self.port}: {error.strerror}. Try another --port."
            ) from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def run_app(app: ASGIApp, listener: socket.socket, announce: Callable[[str], str]) -> None:
    host, port = listener.getsockname()[:2]
    log.info(announce(f"http://{f'[{host}]' if ':' in host else host}:{port}"))
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])


def error_body(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, object]:
    """In OpenAI's shape."""
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass
class Guard:
    app: ASGIApp
    local_only: bool  # Then a foreign Host header means a web page that has pointed its own name at this machine.
    api_key: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body, refusal = bytearray(), self._refusal(scope)
        while not refusal:
            part = await receive()
            if part["type"] == "http.disconnect":
                return None
            body += part.get("body", b"")
            refusal = _too_large() if len(body) > LARGEST_BODY else None
            if not part.get("more_body"):
                break
        if refusal:
            return await refusal(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self.local_only and not is_loopback(_host_name(headers.get("host", "localhost"))):
            return _refuse(403, "Without a key or password, this server answers only to localhost and 127.0.0.1.")
        if self.api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                return _refuse(401, "Send the server's key as: Authorization: Bearer KEY", "invalid_api_key")
        return _too_large() if int(headers.get("content-length", 0)) > LARGEST_BODY else None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _too_large() -> JSONResponse:
    return _refuse(413, f"The request is larger than the limit of {LARGEST_BODY:,} bytes.", "request_too_large")


def _refuse(status: int, message: str, code: str | None = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, code), status)
