"""The server's routes, and the HTTP response for each kind of error."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Message, Send

from ...base.errors import UserError
from ...chat.documents import Documents
from ...dataset.layouts.fields import BadField
from ...model.inference.context import PromptTooLong
from ...model.inference.sampling import Sampling
from ..listening import error_body, error_response
from .choices import ChatChoice, Json, TextChoice
from .engine import Engine, GenerationFailed, Job, QueueFull
from .logprobs import TextLogProbs
from .requests import ChatRequest, PreparedRequest, TextRequest

STALL_SECONDS = 60  # A streaming client that takes nothing for this long is dropped.


def make_app(engine: Engine, model_name: str, defaults: Sampling, documents: Documents | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation page would load scripts from another host.
    model_info = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "kindling"}
    disconnect_watchers: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.

    async def complete(http_request: Request, request_type: type[ChatRequest | TextRequest]) -> Response:
        engine.check_capacity(1)  # A full server rejects the request before it spends time on tokenizing.
        request = request_type.model_validate_json(await http_request.body())
        if request.num_replies > engine.capacity:
            raise UserError(
                f"The request asks for {request.num_replies} replies. The server takes at most {engine.capacity}: "
                "split the request, or raise --max_queue."
            )
        if isinstance(request, ChatRequest):
            prepared = await run_in_threadpool(request.prepare, engine.model, documents, defaults)
        else:
            prepared = await run_in_threadpool(request.prepare, engine.model)
        prompts = [prompt for prompt in prepared.prompts for _ in range(request.n)]
        job = Job(prompts, request.sampling(defaults), prepared.stop, prepared.options, request.echo, request.generates)
        engine.submit(job)

        watcher = asyncio.create_task(_release_on_disconnect(http_request, engine, job))
        disconnect_watchers.add(watcher)
        watcher.add_done_callback(disconnect_watchers.discard)

        builder = ResponseBuilder(engine, job, prepared, model_name, is_chat=request_type is ChatRequest)
        if request.stream:
            events = builder.stream(request.stream_options.include_usage)
            return EventStream(events, on_stall=lambda: engine.release(job))
        return JSONResponse(await builder.collect())

    @app.post("/v1/chat/completions")
    async def chat_completions(http_request: Request) -> Response:
        return await complete(http_request, ChatRequest)

    @app.post("/v1/completions")
    async def completions(http_request: Request) -> Response:
        return await complete(http_request, TextRequest)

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

    for error_type in (UserError, BadField, ValidationError, QueueFull, GenerationFailed, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)
    return app


class EventStream(StreamingResponse):
    """Server-sent events, which end if the client stays connected but stops reading."""

    def __init__(self, events: AsyncIterator[str], on_stall: Callable[[], None]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._on_stall = on_stall

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        try:
            await super().stream_response(send_in_time)
        except TimeoutError:
            self._on_stall()


class ResponseBuilder:
    """Turns the updates of a submitted job into a response, either streamed or complete."""

    def __init__(self, engine: Engine, job: Job, prepared: PreparedRequest, model_name: str, is_chat: bool) -> None:
        self._engine = engine
        self._job = job
        self._is_chat = is_chat
        self._choices_per_prompt = len(job.prompts) // len(prepared.prompts)
        self._choices = [self._new_choice(index, prepared) for index in range(len(job.prompts))]
        self._prompt_tokens = sum(map(len, prepared.prompts))
        self._cached_tokens = [len(prompt) for prompt in prepared.prompts]  # The least of each prompt's choices.
        self._completion_tokens = 0
        id_prefix = "chatcmpl" if is_chat else "cmpl"
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._sources: Json = {}
        if prepared.passages is not None:
            self._sources = {"sources": [each._asdict() | {"source": each.source} for each in prepared.passages]}

    def _new_choice(self, index: int, prepared: PreparedRequest) -> ChatChoice | TextChoice:
        tokenizer = self._engine.model.tokenizer
        if self._is_chat:
            return ChatChoice(index, prepared, tokenizer)
        echo = prepared.echoes[index // self._choices_per_prompt] if prepared.echoes else ""
        return TextChoice(
            index, echo, None if prepared.options.top_log_probs is None else TextLogProbs(tokenizer, echo)
        )

    async def collect(self) -> Json:
        """Wait until every choice has finished, and return the complete response."""
        async for _ in self._deltas():
            pass
        return self._common_fields | {
            "object": "chat.completion" if self._is_chat else "text_completion",
            "choices": [choice.to_json() for choice in self._choices],
            "usage": self._usage(),
            **self._sources,
        }

    async def stream(self, include_usage: bool) -> AsyncIterator[str]:
        """Yield the response as server-sent events."""
        chunk = self._common_fields | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        first_only = self._sources
        try:
            async for delta in self._deltas():
                yield _server_sent_event(chunk | {"choices": [delta]} | first_only)
                first_only = {}
            if include_usage:
                yield _server_sent_event(chunk | {"choices": [], "usage": self._usage()})
        except (GenerationFailed, UserError) as error:  # Status 200 has been sent, so the error goes into the stream.
            yield _server_sent_event(error_body(400 if isinstance(error, UserError) else 500, str(error)))
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncIterator[Json]:
        try:
            async for update in self._job.updates():
                if update.finish_reason:
                    self._completion_tokens += update.num_tokens
                    prompt = update.choice_index // self._choices_per_prompt
                    self._cached_tokens[prompt] = min(self._cached_tokens[prompt], update.cached_tokens)
                if delta := self._choices[update.choice_index].apply(update):
                    yield delta
        finally:
            self._engine.release(self._job)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }


async def _release_on_disconnect(http_request: Request, engine: Engine, job: Job) -> None:
    while (await http_request.receive())["type"] != "http.disconnect":
        pass
    engine.release(job)


def _server_sent_event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"  # The JSON is ASCII, because some clients treat U+2028 as a line break.


def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        problem = "is not a field that this server knows" if first["type"] == "extra_forbidden" else first["msg"]
        place = ".".join(map(str, first["loc"]))[:100] if param in ("response_format", "logit_bias") else param
        message = f"{place or 'The request'}: {problem.removeprefix('Value error, ')}"
        return error_response(400, message, param=param)
    if isinstance(error, PromptTooLong):
        return error_response(400, str(error), "context_length_exceeded")
    if isinstance(error, UserError | BadField):
        return error_response(400, str(error))
    if isinstance(error, QueueFull):
        return JSONResponse(error_body(429, str(error), "queue_full"), 429, {"Retry-After": "1"})
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    if isinstance(error, GenerationFailed):
        return error_response(500, str(error))
    return error_response(500, "The server failed. Its log has the details.")
