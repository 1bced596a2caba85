"""Measure how soon each turn starts after a long message, and how long that message holds up another client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from random import Random
from threading import Event
from typing import Any, NamedTuple

from ...dataset.starter.stories import story
from ...formats.lookup import open_model
from ...text.messages import Message
from ...text.tokenizer import Tokenizer
from ..report import Report
from ..settings import BenchSettings
from .client import Server, running_server

MESSAGE_TOKENS = 1500
REPLY_TOKENS = 48
FOLLOW_UPS = ("Who was in the first story?", "Where did it happen?")


class Reply(NamedTuple):
    text: str
    arrivals: list[float]  # The seconds from the request to each piece of the reply.
    usage: dict[str, Any]


def bench_turns(settings: BenchSettings) -> Report:
    tokenizer = open_model(settings.load_from, Path("out")).tokenizer
    message = _long_message(tokenizer, seed=0)
    with running_server(settings) as server:
        kept = _converse(server, message)
        pause = _longest_pause(server, _long_message(tokenizer, seed=1))
    with running_server(settings, "--prefix_cache_mb=0") as server:
        plain = _converse(server, message)
    rows = [
        {
            "turn": number,
            "prompt_tokens": reply.usage["prompt_tokens"],
            "cached_tokens": reply.usage["prompt_tokens_details"]["cached_tokens"],
            "seconds_to_first_token": round(reply.arrivals[0], 3),
            "without_the_cache": round(uncached.arrivals[0], 3),
            "same_text": "yes" if reply.text == uncached.text else "no",
        }
        for number, (reply, uncached) in enumerate(zip(kept, plain, strict=True), start=1)
    ]
    speedup = kept[0].arrivals[0] / kept[1].arrivals[0]
    same_text = sum(row["same_text"] == "yes" for row in rows)
    verdict = (
        f"The second turn starts {speedup:.1f} times sooner than the first. "
        f"{same_text} of {len(rows)} greedy replies are those of a server without the cache.\n"
        f"While such a message is read, another client's reply pauses for at most {pause:.2f} s."
    )
    figures: dict[str, float | None] = {"speedup": speedup, "same_text": same_text / len(rows), "pause_seconds": pause}
    return Report(server.setup, rows, figures, verdict)


def _long_message(tokenizer: Tokenizer, seed: int) -> str:
    """Return generated stories, and a question about them."""
    rng = Random(seed)
    stories = "\n\n".join(story(rng) for _ in range(MESSAGE_TOKENS // 10))
    return tokenizer.decode(tokenizer.encode(stories)[:MESSAGE_TOKENS]) + "\n\nWhat are these stories about?"


def _converse(server: Server, message: str) -> list[Reply]:
    _ask(server, [{"role": "system", "content": "Warm up."}, {"role": "user", "content": "Hello!"}])
    messages: list[Message] = []
    replies = []
    for question in (message, *FOLLOW_UPS):
        messages.append({"role": "user", "content": question})
        replies.append(_ask(server, messages))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def _longest_pause(server: Server, message: str) -> float:
    """Send the message while another reply is streaming, and return that reply's longest wait for a token."""
    started = Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(_ask, server, [{"role": "user", "content": "Write a long story about the sea."}], started)
        other.add_done_callback(lambda _: started.set())
        started.wait()
        _ask(server, [{"role": "user", "content": message}])
        return max((later - earlier for earlier, later in pairwise(other.result().arrivals)), default=0)


def _ask(server: Server, messages: list[Message], started: Event | None = None) -> Reply:
    """Stream a greedy reply. `started` is set when its first piece arrives."""
    body = {"messages": messages, "temperature": 0, "max_tokens": REPLY_TOKENS}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    chunks = []
    arrivals = []
    start = time.perf_counter()
    with server.request("/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter() - start)
                chunks.append(json.loads(line.removeprefix(b"data: ")))
                if started:
                    started.set()
    text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
    return Reply(text, arrivals, chunks[-1]["usage"])
