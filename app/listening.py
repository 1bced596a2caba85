"""HTTP code that the API server and the web page share: the listening socket, and checks on incoming requests."""

import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.errors import UserError
from ..base.settings import Settings, setting

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4_000_000
# A container calls the machine that it runs on by these names. No public DNS has them, so no site can rebind them.
CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


@dataclass(frozen=True, kw_only=True)
class AddressSettings(Settings):
    TITLE = "Address"

    host: str = setting("127.0.0.1", "the address to listen on; any other than loopback needs a key or password")
    port: int = setting(8998, "the port to listen on; 0 picks a free one", least=0, most=65535)

    def listen(self, secret: str | None, flag: str) -> socket.socket:
        """Open the listening socket. Call this before loading a model, so that a mistake is reported at once.

        `secret` is the API key or password, and `flag` is the flag that sets it.
        """
        if not secret and not is_loopback(self.host):
            raise UserError(f"--host {self.host} accepts connections from other machines, so it needs {flag}.")
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise UserError(
                f"Cannot listen on {self.host}:{self.port}: {error.strerror}. Try another --port."
            ) from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def run_app(app: ASGIApp, listener: socket.socket, startup_message: Callable[[str], str]) -> None:
    """Log `startup_message(url)`, and serve the app until the process is stopped."""
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"  # A URL has an IPv6 address in brackets.
    log.info(startup_message(f"http://{host}:{port}"))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
    # An open stream, such as a page's, is canceled at the end. That is no fault, though uvicorn logs it as one.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])


def error_body(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, object]:
    """Return an error in OpenAI's format."""
    error_type = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, code, param), status)


@dataclass
class GuardMiddleware:
    """Rejects a request from another site, or with a wrong API key or too large a body, before the app sees it."""

    app: ASGIApp
    local_only: bool  # Require a loopback Host header. Another name means DNS rebinding by some web page.
    api_key: str | None = None
    streamed_route: str | None = None  # The app limits this route's body itself.
    origins: Collection[str] = ()  # The sites whose pages are let in without a key.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        if rejection := self._check_headers(request):
            return await rejection(scope, receive, send)
        if scope["path"] == self.streamed_route:
            return await self.app(scope, receive, send)

        # A chunked request has no Content-Length, so the body is measured as it arrives.
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    return await _too_large()(scope, receive, send)
        except ClientDisconnect:
            return None
        buffered: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def receive_buffered() -> Message:
            return buffered.pop() if buffered else await receive()

        return await self.app(scope, receive_buffered, send)

    def _check_headers(self, request: Request) -> JSONResponse | None:
        """Return an error response, or None if the headers are acceptable."""
        headers, path = request.headers, request.scope["path"]
        host = _host_name(headers.get("host", "localhost"))
        if self.local_only and not (is_loopback(host) or host in CONTAINER_HOSTS):
            return error_response(
                403, "Without a key or password, this server answers only to localhost and 127.0.0.1."
            )
        # CORS only hides the response from a page. A form's POST, or one of plain text, would still be carried out.
        if not self.api_key and _is_from_another_site(request) and headers.get("origin") not in self.origins:
            return error_response(
                403, "Another site's page may not use this server. `kindling serve --cors_origins` lets one in."
            )
        if self.api_key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                return error_response(401, "Send the server's key as: Authorization: Bearer KEY", "invalid_api_key")
        if path != self.streamed_route and int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _too_large()
        return None


def _is_from_another_site(request: Request) -> bool:
    """Return whether a browser says so. A link from another site may be followed, which changes nothing."""
    headers = request.headers
    if request.method == "GET" and headers.get("sec-fetch-mode") == "navigate":
        return False
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers send that header only to HTTPS and to loopback addresses.
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _host_name(header: str) -> str:
    """Return a Host header without its port, or "" if it is malformed."""
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _too_large() -> JSONResponse:
    message = f"The request is larger than the limit of {MAX_BODY_BYTES:,} bytes."
    return error_response(413, message, "request_too_large")
