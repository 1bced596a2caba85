"""Run llama.cpp's llama-quantize and llama-server."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....base.errors import UserError

TIMEOUT_SECONDS = 600  # For loading a model, and for each request.
# With these flags attention is computed in float32, so any difference in the output comes from the file.
FULL_PRECISION_FLAGS = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")


def find_program(name: str, needed_by: str) -> str:
    if path := shutil.which(name):
        return str(Path(path).absolute())
    raise UserError(
        f"{needed_by} needs llama.cpp's {name} on PATH. Install llama.cpp (on a Mac: brew install llama.cpp)."
    )


def quantize(source: Path, target: Path, quant: str, importance_matrix: Path | None) -> int:
    """Run llama-quantize, and return the number of tensors that had to fall back to a wider type."""
    command = [find_program("llama-quantize", f"--quant {quant}")]
    command += ["--imatrix", importance_matrix.name] if importance_matrix else []  # The file records this name.
    command += [str(source.resolve()), str(target.resolve()), quant]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, cwd=target.parent)
    if result.returncode:
        raise UserError(f"llama-quantize failed: {_error_lines(result.stderr)}")
    return result.stderr.count("not divisible by 256")


@dataclass(frozen=True)
class LlamaServer:
    """A client for a llama-server on this machine."""

    port: int
    key: str

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` as JSON, or GET if there is none, and return the parsed response."""
        # Unlike urllib, http.client ignores proxy settings.
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)) as connection:
            headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status != 200:
            raise UserError(f"llama-server answered {route} with status {response.status}: {text[:500]}")
        return json.loads(text)

    def tokenize(self, text: str, as_prompt: bool = False) -> list[int]:
        """Return llama.cpp's token ids. With `as_prompt`, it parses control tokens and adds any BOS token."""
        response = self.call("/tokenize", {"content": text, "add_special": as_prompt, "parse_special": as_prompt})
        return list(response["tokens"])


@contextmanager
def llama_server(
    model: Path,
    adapter: Path | None = None,
    context: int = 1024,
    flags: Sequence[str] = FULL_PRECISION_FLAGS,
    spin: bool = False,
) -> Iterator[LlamaServer]:
    """Start llama-server on a free loopback port, yield a client, and stop the server afterward."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = LlamaServer(probe.getsockname()[1], secrets.token_hex(16))
    command = [find_program("llama-server", "--verify"), "--model", str(model.resolve()), "--ctx-size", str(context)]
    command += ["--host", "127.0.0.1", "--port", str(server.port), "--parallel", "1", *flags]
    if adapter:
        command += ["--lora", adapter.name]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    if not spin:  # Threads that spin are fastest on an idle machine, and very slow on a busy one.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            command,
            cwd=(adapter or model).parent,
            env=environment | {"LLAMA_API_KEY": server.key},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            if not _wait_until_ready(server, process):
                output.seek(0)
                reason = _error_lines(output.read().decode(errors="replace"))
                raise UserError(f"llama-server could not load the file: {reason}")
            yield server
        finally:
            process.kill()


def _wait_until_ready(server: LlamaServer, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError, UserError):  # The server is not listening yet, or is still loading.
            return bool(server.call("/health"))
        time.sleep(0.05)
    return False


def _error_lines(output: str) -> str:
    """Return the first three lines that mention an error, or else the last three lines."""
    lines = output.strip().splitlines()
    errors = [line for line in lines if "error" in line.lower()]
    return "\n".join(errors[:3] or lines[-3:])
