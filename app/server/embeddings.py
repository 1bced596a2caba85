"""The request and the response of /v1/embeddings."""

import base64
from threading import Event
from typing import Annotated, Any, Literal

import numpy as np
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, field_validator

from ...base.errors import UserError
from ...device.turns import give_way
from ...model.embedder import MAX_CHARS, Embedder

MAX_INPUTS = 2048
MAX_TOTAL_CHARS = 1_000_000


class EmbeddingRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: list[Annotated[str, Field(min_length=1, max_length=MAX_CHARS)]] = Field(min_length=1, max_length=MAX_INPUTS)
    model: str | None = None  # As in a chat request, any name is taken to mean the one that is served.
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, int | list) for each in value):
            raise ValueError("Send text. Token ids would be those of another model's tokenizer")
        return [value] if isinstance(value, str) else value

    async def respond(self, embedder: Embedder | None) -> dict[str, Any]:
        """Return a unit vector for each text. No text is cut short, or given the model's prompt for queries."""
        if embedder is None:
            raise UserError("This server has no embedding model. Start it without --embedding_model none.")
        if self.dimensions not in (None, embedder.width):
            raise UserError(f"dimensions: this model's vectors have {embedder.width}. Leave it out.")
        if sum(map(len, self.input)) > MAX_TOTAL_CHARS:
            raise UserError(f"input has more than {MAX_TOTAL_CHARS:,} characters in all. Split the request.")
        rows = await run_in_threadpool(embedder.tokenize, self.input, cut=False)
        for index, row in enumerate(rows):
            if len(row) > embedder.max_tokens:
                raise UserError(f"input {index} has {len(row):,} tokens, and the limit is {embedder.max_tokens:,}.")
        as_base64 = self.encoding_format == "base64"
        vectors = np.empty((len(rows), embedder.width), np.float32)
        for number, batch in enumerate(embedder.batches(rows)):  # The request can be canceled between batches.
            if number:
                await run_in_threadpool(give_way, Event())
            vectors[batch] = await run_in_threadpool(embedder.embed, [rows[index] for index in batch])
        written = (base64.b64encode(each.tobytes()).decode() if as_base64 else each.tolist() for each in vectors)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(written)]
        tokens = sum(map(len, rows))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": embedder.saved.name, "usage": usage}
