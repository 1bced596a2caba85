"""A job is a `kindling` command in its own process, which outlives the web page. All its state is in its folder."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
from filelock import FileLock

from ..base.errors import UserError
from ..base.wording import shell_line
from . import cli

Kind = Literal["train", "export", "fetch"]
State = Literal["waiting", "running", "stopping", "finished", "stopped", "failed", "dead"]

JOBS = ".jobs"
# These are the files in a job's folder.
DESCRIPTION = "job.json"
LOG = "log.txt"
WAITING = "waiting"
STARTED = "started"
STOP = "stop"
EXIT_STATUS = "exit_status"
LOG_TAIL_BYTES = 16_000
POLL_SECONDS = 0.5
GRACE_SECONDS = 3


@dataclass(frozen=True)
class Job:
    folder: Path
    kind: Kind
    name: str  # The model that it trains, exports or fetches.
    arguments: list[str]
    pid: int

    @property
    def command_line(self) -> str:
        return shell_line("kindling", *self.arguments)

    @property
    def is_alive(self) -> bool:
        """Return whether its process exists. Another program may have been given the same pid since."""
        try:
            return self.folder.name in psutil.Process(self.pid).cmdline()
        except psutil.Error:
            return False

    @property
    def state(self) -> State:
        is_alive = self.is_alive  # This comes first, because a process writes its exit status before it ends.
        exit_status = self._read(EXIT_STATUS)
        was_stopped = (self.folder / STOP).exists()
        if is_alive:
            is_waiting = (self.folder / WAITING).exists() and not self.has_started
            return "stopping" if was_stopped else "waiting" if is_waiting else "running"
        if exit_status == "0":
            return "finished"
        if exit_status in ("1", "2"):
            return "failed"
        return "stopped" if was_stopped or exit_status else "dead"

    @property
    def has_started(self) -> bool:
        return (self.folder / STARTED).exists()

    @property
    def log(self) -> str:
        """Return the end of its output. Of a line that a progress bar redraws, only the last state is kept."""
        lines = self._read(LOG).replace("\r\n", "\n").split("\n")
        return "\n".join(line.rstrip().rpartition("\r")[2] for line in lines).strip()

    @property
    def last_active(self) -> float:
        return max((path.stat().st_mtime for path in self.folder.glob("*")), default=0)

    def has_written(self, path: Path) -> bool:
        """Return whether the file has changed since the job's turn came."""
        return self.has_started and path.stat().st_mtime >= (self.folder / STARTED).stat().st_mtime

    def stop(self) -> None:
        """Ask it to save and stop."""
        (self.folder / STOP).touch()

    def forget(self) -> None:
        shutil.rmtree(self.folder)

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")
        return ""


def list_jobs(root: Path, kind: Kind | None = None) -> list[Job]:
    """Return the jobs under a save folder, oldest first. There is at most one of each kind for a name."""
    jobs = []
    for path in sorted(root.glob(f"{JOBS}/*/{DESCRIPTION}")):
        with suppress(FileNotFoundError):  # A newer job has just replaced it.
            jobs.append(Job(path.parent, **json.loads(path.read_bytes())))
    return [job for job in jobs if kind in (None, job.kind)]


def find_job(root: Path, kind: Kind, name: str) -> Job | None:
    return next((job for job in list_jobs(root, kind) if job.name == name), None)


def submit(root: Path, kind: Kind, name: str, arguments: list[str]) -> Job:
    """Start a command, unless that very command is under way, as after a double click."""
    (root / JOBS).mkdir(parents=True, exist_ok=True)
    with FileLock(root / JOBS / "submit.lock"):
        earlier = find_job(root, kind, name)
        if earlier and earlier.is_alive:
            if earlier.arguments != arguments:
                raise UserError(f"{name} is busy with another command. Wait for it to end: {earlier.command_line}")
            return earlier
        folder = root / JOBS / f"{time.time_ns()}-{secrets.token_hex(4)}"
        folder.mkdir()
        pid = _spawn([str(root), folder.name, kind, *arguments], folder / LOG)
        draft = folder.with_suffix(".draft")
        draft.write_text(json.dumps({"kind": kind, "name": name, "arguments": arguments, "pid": pid}), encoding="utf-8")
        if earlier:
            earlier.forget()
        draft.replace(folder / DESCRIPTION)
        return Job(folder, kind, name, arguments, pid)


def _spawn(runner_arguments: list[str], log: Path) -> int:
    """Start `run_job` apart from this process's terminal, so that Ctrl-C there does not reach it."""
    command = [sys.executable, "-X", "utf8", "-u", "-m", __name__, *runner_arguments]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # On Windows, this gives it a console of its own.
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return process.pid


def run_job(root: Path, job_id: str, kind: str, arguments: list[str]) -> None:
    """Wait for the job's turn, run its command as `kindling` would, and record how that ended."""
    folder = root / JOBS / job_id
    threading.Thread(target=_stop_on_request, args=(folder, kind), daemon=True).start()
    if kind == "train":
        _wait_for_turn(root, job_id)
    (folder / STARTED).touch()
    exit_status: object = 1
    try:
        cli.main(arguments)
        exit_status = 0
    except SystemExit as ending:
        exit_status = ending.code or 0
    finally:
        (folder / EXIT_STATUS).write_text(str(exit_status), encoding="utf-8")


def _stop_on_request(folder: Path, kind: str) -> None:
    """Turn the stop file into SIGTERM. On Windows, a signal from another process could not be handled."""
    while not (folder / STOP).exists():
        time.sleep(POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)
    if kind == "fetch":  # It has nothing to save, and the Hub's library would wait for its downloads to end.
        time.sleep(GRACE_SECONDS)
        os._exit(128 + signal.SIGTERM)


def _wait_for_turn(root: Path, job_id: str) -> None:
    """Wait for the training jobs that came earlier, and then for any run or recipe that was started in a terminal."""

    def wait_while(is_busy: Callable[[], bool]) -> None:
        while is_busy():
            (root / JOBS / job_id / WAITING).touch()
            time.sleep(POLL_SECONDS)

    wait_while(lambda: any(job.folder.name < job_id and job.is_alive for job in list_jobs(root, "train")))
    # This imports torch, whose memory a job should not take while it waits behind others.
    from ..trainer.run.locks import locked_under

    wait_while(lambda: any(locked_under(root)))


if __name__ == "__main__":
    run_job(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
