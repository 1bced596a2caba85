"""Start the server in a process of its own, and send it requests."""

import http.client
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from ...base.errors import UserError
from ..settings import BenchSettings


class Server(NamedTuple):
    pid: int
    port: int
    setup: str  # Its startup message.

    @contextmanager
    def request(self, route: str, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", route, json.dumps(body), {"Authorization": "Bearer bench"})
            response = connection.getresponse()
            if response.status != 200:
                raise UserError(f"The server answered: {response.read().decode()}")
            yield response

    def post(self, route: str, body: dict[str, Any]) -> bytes:
        with self.request(route, body) as response:
            return response.read()


@contextmanager
def running_server(settings: BenchSettings, *more_flags: str) -> Iterator[Server]:
    """Run `kindling serve` on a free port."""
    flags = [f"--{name}={settings.flat()[name]}" for name in ("load_from", "device", "dtype")]
    command = [sys.executable, "-m", "kindling.app", "serve", "--port=0", "--api_key=bench", *flags, *more_flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if started := re.match(r"(Serving .*), at http://127.0.0.1:(\d+)", line):
                    yield Server(process.pid, int(started[2]), started[1])
                    return
            raise UserError(f"The server did not start: {line.removeprefix('error: ')}")
        finally:
            process.kill()
