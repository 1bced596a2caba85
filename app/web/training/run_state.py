"""Say how a run stands, from its folder and from its job. One that was started in a terminal has no job."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ....base.errors import UserError
from ....base.files import RUN_FILE
from ....formats.replacement import STAGING_SUFFIX
from ....formats.run import read_training_run
from ....trainer.run.locks import is_locked
from ...jobs import Job, list_jobs
from ..catalog import Catalog
from ..widgets import fragment, job_status
from .goals import command_line

MACHINE_FLAGS = ("device", "max_memory", "num_workers")  # --from_resume does not restore these.
ROWS_FILE = "rows.jsonl"
NOTES = {
    "ready": "The teacher has written its rows. Check them below, and then start the training.",
    "running": "It was started in a terminal, which shows its progress.",
    "stopped": "It was stopped or killed before it had finished. No process is working on it.",
}


@dataclass(frozen=True)
class ListedRun:
    name: str
    folder: Path | None  # None until its job has begun to train.
    job: Job | None
    attempt: Job | None = None  # A job that was to replace the finished model, and ended before it touched that.

    @property
    def rows_to_review(self) -> Path | None:
        """Return a teacher's rows, if their recipe has stopped for them to be corrected, or before it had finished."""
        flags = self._job_flags
        has_ended = self.job and not self.job.is_alive and (self.job.state == "finished") == ("--until" in flags)
        if not (has_ended and "--save_dir" in flags and flags.get("--config") in ("faq", "task")):
            return None
        path = Path(flags["--save_dir"]).expanduser() / ROWS_FILE
        return path if path.is_file() else None

    @property
    def _job_flags(self) -> dict[str, str]:
        return dict(pairwise(self.job.arguments)) if self.job else {}

    @property
    def state(self) -> str:
        if self.job:
            return "ready" if "--until" in self._job_flags and self.rows_to_review else self.job.state
        assert self.folder
        if is_locked(self.folder):
            return "running"
        return "finished" if read_training_run(self.folder).status == "finished" else "stopped"

    @property
    def last_active(self) -> float:
        return self.job.last_active if self.job else _modified(self.folder)

    @property
    def can_stop(self) -> bool:
        return self.job is not None and self.state in ("waiting", "running")

    @property
    def can_resume(self) -> bool:
        return self.state in ("stopped", "dead", "failed")

    def status(self) -> str:
        if self.job and self.state != "ready":
            return job_status(self.job, self.name, can_stop=False)
        status = fragment("status", title=self.name, state=self.state, percent=None, detail=NOTES.get(self.state, ""))
        return status + (job_status(self.attempt, "The run that was to replace it") if self.attempt else "")

    def arguments_after_review(self) -> list[str]:
        if not (self.job and self.rows_to_review):
            raise UserError(f"{self.name} has no rows that wait to be trained on.")
        if "--until" not in self.job.arguments:  # What was trained on the rows as they were is replaced.
            return self.job.arguments + ([] if "--overwrite" in self._job_flags else ["--overwrite", "1"])
        at = self.job.arguments.index("--until")
        return self.job.arguments[:at] + self.job.arguments[at + 2 :]

    def resume_arguments(self) -> list[str]:
        """Return the command that continues it. A recipe, or a run that never began, is simply started again."""
        if not self.can_resume:
            raise UserError(f"{self.name} is {self.state}, so there is nothing to resume.")
        if self.job:
            has_begun = self.folder is not None and self.job.has_written(self.folder / RUN_FILE)
            if self.job.arguments[0] == "quickstart" or not has_begun:
                return self.job.arguments
        assert self.folder
        name = self.folder.name.removesuffix(STAGING_SUFFIX)
        flags = {"from_resume": "1", "save_dir": str(self.folder.parent), "save_weight": name}
        run = read_training_run(self.folder)
        flags |= {name: run.settings[name] for name in MACHINE_FLAGS if run.settings.get(name)}
        return command_line(run.stage, flags)


def list_runs(catalog: Catalog) -> dict[str, ListedRun]:
    """Return the runs by name, most recently active first."""
    folders = catalog.runs()
    jobs = {job.name: job for job in list_jobs(catalog.root, "train") if _is_latest(job, folders.get(job.name))}
    under_way = [job for job in jobs.values() if job.is_alive]
    runs = [_listed(name, folders.get(name), jobs.get(name), under_way) for name in folders | jobs]
    return {run.name: run for run in sorted(runs, key=lambda run: -run.last_active)}


def _listed(name: str, folder: Path | None, job: Job | None, under_way: list[Job]) -> ListedRun:
    if folder and not job and is_locked(folder):  # It may be a step of a recipe that is named for another step.
        recipes = (each for each in under_way if each.arguments[0] == "quickstart")
        job = next((each for each in recipes if each.has_written(folder / RUN_FILE)), None)
    is_untouched = (
        folder and job and job.state in ("failed", "dead", "stopped") and not job.has_written(folder / RUN_FILE)
    )
    if is_untouched and ListedRun(name, folder, None).state == "finished":
        return ListedRun(name, folder, None, attempt=job)
    return ListedRun(name, folder, job)


def _is_latest(job: Job, folder: Path | None) -> bool:
    """Return whether the job tells how the run stands. A command in a terminal may have taken over since."""
    if job.is_alive:
        return True
    if folder is None:
        return job.state != "finished" or "--until" in job.arguments  # Otherwise its model has been deleted.
    return not is_locked(folder) and job.last_active >= _modified(folder)


def _modified(folder: Path | None) -> float:
    return max((path.stat().st_mtime for path in folder.glob(RUN_FILE)), default=0) if folder else 0
