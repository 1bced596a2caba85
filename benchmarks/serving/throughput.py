"""Measure the server's throughput with one client and with several concurrent ones, and whether its memory grows."""

import json
import logging
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...base.wording import plural
from ..report import Report, megabytes
from ..settings import BenchSettings
from .client import Server, running_server

log = logging.getLogger(__name__)

TOPICS = ["a lighthouse", "the moon", "a lost dog", "volcanoes", "a train journey", "bees", "the sea", "an old map"]
QUESTIONS = [f"Write a long story about {topic}." for topic in TOPICS]
CLIENTS = len(QUESTIONS)
REPLY_TOKENS = 96
ROUNDS = 3


def bench_serve(settings: BenchSettings) -> Report:
    """The server keeps no prefix cache, since the rounds repeat their questions."""
    with running_server(settings, "--prefix_cache_mb=0") as server:
        _chat(server, "Hello!")  # This warmup request loads the kernels.
        rates, same_replies = _measure_throughput(server)
        memory = _track_memory(server, settings.requests)
    rows = [
        {
            "clients": clients,
            "tokens_per_second": round(statistics.median(round_rates), 1),
            "lowest": round(min(round_rates), 1),
            "highest": round(max(round_rates), 1),
        }
        for clients, round_rates in rates.items()
    ]
    speedup = statistics.median(rates[CLIENTS]) / statistics.median(rates[1])
    verdict = (
        f"{CLIENTS} concurrent clients get {speedup:.2f} times the throughput of one client, "
        f"with the same greedy text for {same_replies} of {len(QUESTIONS)} prompts.\n"
        f"The server's memory after each tenth of {settings.requests:,} requests, in MB: {', '.join(map(str, memory))}"
    )
    growth = memory[-1] - memory[0] if memory[0] and memory[-1] else None
    figures = {"speedup": speedup, "same_text": same_replies / len(QUESTIONS), "growth_MB": growth}
    return Report(server.setup, rows, figures, verdict)


def _measure_throughput(server: Server) -> tuple[dict[int, list[float]], int]:
    """Return each round's tokens/s by number of clients, and how many questions always got the same reply."""
    rates: dict[int, list[float]] = {1: [], CLIENTS: []}
    replies: dict[str, set[str]] = {question: set() for question in QUESTIONS}
    for round_index in range(ROUNDS):
        # The single client asks a part of the questions in each round, and all of them over the rounds.
        for clients, questions in ((1, QUESTIONS[round_index::ROUNDS]), (CLIENTS, QUESTIONS)):
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                answers = list(pool.map(partial(_chat, server), questions))
            rate = sum(tokens for _, tokens in answers) / (time.perf_counter() - start)
            rates[clients].append(rate)
            log.info(f"{plural(clients, 'client')}: {rate:.1f} tokens/s")
            for question, (text, _) in zip(questions, answers, strict=True):
                replies[question].add(text)
    return rates, sum(len(texts) == 1 for texts in replies.values())


def _track_memory(server: Server, num_requests: int) -> list[int | None]:
    """Send short requests, and return the server's memory in MB after each tenth of them."""
    memory = []
    for tenth in range(10):
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(partial(_short_request, server), range(tenth, num_requests, 10)))
        memory.append(_resident_megabytes(server.pid))
    return memory


def _chat(server: Server, question: str) -> tuple[str, int]:
    """Return the greedy reply and its number of tokens."""
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": REPLY_TOKENS}
    answer = json.loads(server.post("/v1/chat/completions", request))
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def _short_request(server: Server, number: int) -> None:
    request = {"prompt": f"{number} {TOPICS[number % 7]}", "max_tokens": 1 + number % 3, "stream": number % 4 == 0}
    server.post("/v1/completions", request)


def _resident_megabytes(pid: int) -> int | None:
    if sys.platform == "win32":
        return None
    kibibytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]))
    return megabytes(kibibytes * 1024)
