"""The server's routes, and the HTTP response for each kind of error.

`requests.py` turns a body into `chat`'s prompts, `engine.py` generates their replies, and `writer.py` writes them.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Message, Send

from ...base.errors import UserError
from ...chat.conversation import Assistant
from ...chat.documents import Documents
from ...model.embedder import Embedder
from ...model.inference.context import PromptTooLong
from ...model.inference.sampling import Sampling
from ..listening import error_body, error_response
from .embeddings import EmbeddingRequest
from .engine import Engine, GenerationFailed, QueueFull, Submission
from .requests import ChatRequest, TextRequest
from .responses import ResponsesRequest, ResponsesWriter
from .writer import CompletionWriter, Json

STALL_SECONDS = 60  # A streaming client that takes nothing for this long is dropped.


def make_app(
    engine: Engine,
    model_name: str,
    defaults: Sampling,
    documents: Documents | None = None,
    embedder: Callable[[], Embedder | None] = lambda: None,
) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation page would load scripts from another host.
    # A request has one turn, so tool calls go back to the client and are never run here.
    assistant = Assistant(engine.model, defaults, max_turns=1, system=engine.model.lineage.system, documents=documents)
    model_info = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "kindling"}
    embedding = asyncio.Lock()
    disconnect_watchers: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.

    async def complete(http_request: Request, request_type: type[ChatRequest | TextRequest]) -> Response:
        engine.check_capacity(1)  # A full server rejects the request before it spends time on tokenizing.
        request = request_type.model_validate_json(await http_request.body())
        if request.num_replies > engine.capacity:
            raise UserError(
                f"The request asks for {request.num_replies} replies. The server takes at most {engine.capacity}: "
                "split the request, or raise --max_queue."
            )
        prompts = await run_in_threadpool(request.prompts, assistant)
        submission = Submission([prompt for prompt in prompts for _ in range(request.n)], request.stream)
        engine.submit(submission)

        watcher = asyncio.create_task(_release_on_disconnect(http_request, engine, submission))
        disconnect_watchers.add(watcher)
        watcher.add_done_callback(disconnect_watchers.discard)

        writer = (ResponsesWriter if request_type is ResponsesRequest else CompletionWriter)(
            request, submission, model_name
        )
        if request.stream:
            return EventStream(writer.stream(), on_end=lambda: engine.release(submission))
        try:
            return JSONResponse(await writer.whole())
        finally:
            engine.release(submission)

    @app.post("/v1/chat/completions")
    async def chat_completions(http_request: Request) -> Response:
        return await complete(http_request, ChatRequest)

    @app.post("/v1/responses")
    async def responses(http_request: Request) -> Response:
        return await complete(http_request, ResponsesRequest)

    @app.post("/v1/completions")
    async def completions(http_request: Request) -> Response:
        return await complete(http_request, TextRequest)

    @app.post("/v1/embeddings")
    async def embeddings(http_request: Request) -> Response:
        request = EmbeddingRequest.model_validate_json(await http_request.body())
        async with embedding:  # Waiting here takes none of the threads that chat requests need.
            return JSONResponse(await request.respond(await run_in_threadpool(embedder)))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_info]}

    @app.get("/v1/models/{model_id:path}")
    async def model(model_id: str) -> Json:
        if model_id != model_name:
            raise HTTPException(404, f"This server has only the model {model_name}")
        return model_info

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "replies": engine.num_replies}

    for error_type in (UserError, ValidationError, QueueFull, GenerationFailed, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)
    return app


class EventStream(StreamingResponse):
    """Server-sent events, which end if the client stays connected but stops reading."""

    def __init__(self, events: AsyncIterator[str], on_end: Callable[[], None]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._on_end = on_end

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        try:
            with suppress(TimeoutError):
                await super().stream_response(send_in_time)
        finally:
            self._on_end()


async def _release_on_disconnect(http_request: Request, engine: Engine, submission: Submission) -> None:
    while (await http_request.receive())["type"] != "http.disconnect":
        pass
    engine.release(submission)


def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        problem = "is not a field that this server knows" if first["type"] == "extra_forbidden" else first["msg"]
        place = (
            ".".join(map(str, first["loc"]))[:100]
            if param in ("response_format", "logit_bias", "text", "reasoning")
            else param
        )
        message = f"{place or 'The request'}: {problem.removeprefix('Value error, ')}"
        return error_response(400, message, param=param)
    if isinstance(error, PromptTooLong):
        return error_response(400, str(error), "context_length_exceeded")
    if isinstance(error, UserError):
        return error_response(400, str(error))
    if isinstance(error, QueueFull):
        return JSONResponse(error_body(429, str(error), "queue_full"), 429, {"Retry-After": "1"})
    if isinstance(error, HTTPException):
        if "endpoint" in request.scope and error.status_code != 405:
            return error_response(error.status_code, error.detail)
        routes = ", ".join(f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
        return error_response(error.status_code, f"This server has no such route. It has {routes}.")
    if isinstance(error, GenerationFailed):
        return error_response(500, str(error))
    return error_response(500, "The server failed. Its log has the details.")
