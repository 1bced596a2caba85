"""The routes, and how each kind of failure is answered."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from ...dataset.fields import BadField
from ...device.errors import UserError
from ...model.context import PromptTooLong
from ...model.sampling import Sampling
from ..listening import error_body
from .choices import ChatChoice, Json, TextChoice
from .engine import Busy, Engine, GenerationFailed, Job
from .requests import ChatRequest, Prepared, TextRequest


def make_app(engine: Engine, name: str, defaults: Sampling) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its documentation page would load scripts from another host.
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kindling"}
    watchers: set[asyncio.Task[None]] = set()

    async def answer(connection: Request, kind: type[ChatRequest | TextRequest]) -> Response:
        engine.check_room(1)
        request = kind.model_validate_json(await connection.body())
        prepared = await run_in_threadpool(request.prepare, engine.model)
        job = Job(
            [prompt for prompt in prepared.prompts for _ in range(request.n)], request.sampling(defaults), prepared.stop
        )
        if len(job.prompts) > engine.capacity:
            raise UserError(
                f"This asks for {len(job.prompts)} replies, and the server holds at most {engine.capacity}."
            )
        engine.submit(job)
        watchers.add(watcher := asyncio.create_task(_release_when_gone(connection, engine, job)))
        watcher.add_done_callback(watchers.discard)
        exchange = Exchange(engine, job, prepared, name, chat=kind is ChatRequest)
        if request.stream:
            return StreamingResponse(
                exchange.events(request.stream_options.include_usage), media_type="text/event-stream"
            )
        return JSONResponse(await exchange.whole())

    @app.post("/v1/chat/completions")
    async def chat_completions(connection: Request) -> Response:
        return await answer(connection, ChatRequest)

    @app.post("/v1/completions")
    async def completions(connection: Request) -> Response:
        return await answer(connection, TextRequest)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Json:
        if wanted != name:
            raise HTTPException(404, f"This server has only {name}")
        return card

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "replies": engine.load}

    for failure in (UserError, BadField, ValidationError, Busy, GenerationFailed, HTTPException, Exception):
        app.add_exception_handler(failure, _error_response)
    return app


class Exchange:
    """One request, from the moment that it is accepted."""

    def __init__(self, engine: Engine, job: Job, prepared: Prepared, name: str, chat: bool) -> None:
        self._engine, self._job, self._chat = engine, job, chat
        self._choices = [
            ChatChoice(index, prepared) if chat else TextChoice(index) for index in range(len(job.prompts))
        ]
        self._prompt_tokens, self._reply_tokens = sum(map(len, prepared.prompts)), 0
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }

    async def whole(self) -> Json:
        async for _ in self._pieces():
            pass
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {
            "object": kind,
            "choices": [choice.whole() for choice in self._choices],
            "usage": self._usage(),
        }

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        try:
            async for piece in self._pieces():
                yield _event(head | {"choices": [piece]})
            if include_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except GenerationFailed as error:  # The status has already been sent.
            yield _event(error_body(500, str(error)))
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[Json]:
        try:
            async for update in self._job.updates():
                self._reply_tokens += update.tokens if update.finish else 0
                if piece := self._choices[update.choice].take(update):
                    yield piece
        finally:
            self._engine.release(self._job)

    def _usage(self) -> Json:
        prompt, reply = self._prompt_tokens, self._reply_tokens
        return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


async def _release_when_gone(connection: Request, engine: Engine, job: Job) -> None:
    while (await connection.receive())["type"] != "http.disconnect":
        pass
    engine.release(job)


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"  # In ASCII, since some clients take U+2028 for the end of a line.


def _error_response(_: Request, error: Exception) -> Response:
    status, message, code, param = 400, str(error), None, None
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        problem = "is not a field that this server knows" if first["type"] == "extra_forbidden" else first["msg"]
        message = f"{param or 'The request'}: {problem.removeprefix('Value error, ')}"
    elif isinstance(error, PromptTooLong):
        code = "context_length_exceeded"
    elif isinstance(error, Busy):
        status, code = 429, "queue_full"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, GenerationFailed):
        status = 500
    elif not isinstance(error, UserError | BadField):
        status, message = 500, "The server failed. Its log says why."
    return JSONResponse(
        error_body(status, message, code, param), status, {"Retry-After": "1"} if status == 429 else None
    )
