"""The process of a job. It waits for its turn, runs the command as `kindling` would, and records how that ended."""

import signal
import sys
import threading
import time
from pathlib import Path

from .. import cli
from .job import EXIT_STATUS, JOBS, STARTED, STOP, list_jobs

POLL_SECONDS = 0.5


def run_job(root: Path, job_id: str, kind: str, arguments: list[str]) -> None:
    folder = root / JOBS / job_id
    threading.Thread(target=_stop_on_request, args=(folder,), daemon=True).start()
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


def _stop_on_request(folder: Path) -> None:
    """Turn the stop file into SIGTERM. On Windows, a signal from another process could not be handled."""
    while not (folder / STOP).exists():
        time.sleep(POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)


def _wait_for_turn(root: Path, job_id: str) -> None:
    """Wait for the training jobs that came earlier, and then for any run or recipe that was started in a terminal."""
    while any(job.folder.name < job_id and job.is_alive for job in list_jobs(root, "train")):
        time.sleep(POLL_SECONDS)
    # These import torch, whose memory a job should not take while it waits behind others.
    from ...trainer.run.locks import is_locked
    from ..commands.runs import find_runs, find_save_dirs
    from ..recipes.results import MANIFEST_FILE

    def is_busy(save_dir: Path) -> bool:
        return any(map(is_locked, (save_dir / MANIFEST_FILE, *find_runs(save_dir))))

    while any(map(is_busy, find_save_dirs(root))):
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    run_job(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
