"""What batching gains: the same requests from one client and from several at once; and whether memory stays flat."""

import http.client
import json
import logging
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...device.errors import UserError
from ...model.lookup import PUBLIC_MODEL
from ...model.settings import DeviceSettings, setting
from .report import Report

log = logging.getLogger(__name__)

TOPICS = ["a lighthouse", "the moon", "a lost dog", "volcanoes", "a train journey", "bees", "the sea", "an old map"]
REPLY_TOKENS = 96
ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class ServeBenchSettings(DeviceSettings):
    load_from: str = setting(PUBLIC_MODEL, "the chat model")
    requests: int = setting(1000, "serve: how many short requests the memory is watched over", least=10)


def bench_serve(settings: ServeBenchSettings) -> Report:
    questions = [f"Write a long story about {topic}." for topic in TOPICS]
    with _server(settings) as (process, port, setup):
        ask = partial(_chat, port)
        ask("Hello!")  # The first request loads kernels.
        rates: dict[int, list[float]] = {1: [], len(questions): []}
        replies: dict[str, set[str]] = {question: set() for question in questions}
        for turn in range(ROUNDS):  # Over the rounds, the lone client too asks every question.
            for clients, asked in ((1, questions[turn::ROUNDS]), (len(questions), questions)):
                start = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    answers = list(pool.map(ask, asked))
                rates[clients].append(sum(tokens for _, tokens in answers) / (time.perf_counter() - start))
                log.info(f"{clients} at once: {rates[clients][-1]:.1f} tokens/s")
                for question, (text, _) in zip(asked, answers, strict=True):
                    replies[question].add(text)
        memory = []
        for tenth in range(10):
            with ThreadPoolExecutor(len(questions)) as pool:
                list(pool.map(partial(_short_request, port), range(tenth, settings.requests, 10)))
            memory.append(_resident_megabytes(process.pid))
    rows = [
        {
            "clients": clients,
            "tokens_per_second": round(statistics.median(found), 1),
            "lowest": round(min(found), 1),
            "highest": round(max(found), 1),
        }
        for clients, found in rates.items()
    ]
    alone, together = (statistics.median(found) for found in rates.values())
    same = sum(len(texts) == 1 for texts in replies.values())
    verdict = (
        f"{len(questions)} clients get {together / alone:.2f} times one client's total tokens/s, "
        f"with the same greedy text for {same} of {len(questions)} prompts.\n"
        f"The server's memory after each tenth of {settings.requests:,} requests, in MB: {', '.join(map(str, memory))}"
    )
    growth = memory[-1] - memory[0] if memory[0] and memory[-1] else None
    return Report(
        setup, rows, {"speedup": together / alone, "same_text": same / len(questions), "growth_MB": growth}, verdict
    )


@contextmanager
def _server(settings: ServeBenchSettings) -> Iterator[tuple[subprocess.Popen[str], int, str]]:
    flags = [f"--{name}={getattr(settings, name)}" for name in ("load_from", "device", "dtype")]
    command = [sys.executable, "-m", "kindling.app", "serve", "--port=0", "--api_key=bench", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if started := re.match(r"(Serving .*), at http://127.0.0.1:(\d+)", line):
                    yield process, int(started[2]), started[1]
                    return
            raise UserError(f"The server did not start: {line.removeprefix('error: ')}")
        finally:
            process.kill()


def _chat(port: int, question: str) -> tuple[str, int]:
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": REPLY_TOKENS}
    answer = json.loads(_post(port, "/v1/chat/completions", request))
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def _short_request(port: int, number: int) -> None:
    _post(
        port,
        "/v1/completions",
        {"prompt": f"{number} {TOPICS[number % 7]}", "max_tokens": 1 + number % 3, "stream": number % 4 == 0},
    )


def _post(port: int, route: str, request: dict[str, Any]) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, json.dumps(request), {"Authorization": "Bearer bench"})
        response = connection.getresponse()
        if response.status != 200:
            raise UserError(f"The server answered: {response.read().decode()}")
        return response.read()


def _resident_megabytes(pid: int) -> int | None:
    if sys.platform == "win32":
        return None
    return round(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6)
