"""Say how a run stands, from its folder and from its job. One that was started in a terminal has no job."""

from dataclasses import dataclass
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
NOTES_WITHOUT_A_JOB = {
    "running": "It was started in a terminal, which shows its progress.",
    "stopped": "It was stopped or killed before it had finished. No process is working on it.",
}


@dataclass(frozen=True)
class ListedRun:
    name: str
    folder: Path | None  # None until its job has begun to train.
    job: Job | None

    @property
    def state(self) -> str:
        if self.job:
            return self.job.state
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
        if self.job:
            return job_status(self.job, self.name)
        detail = NOTES_WITHOUT_A_JOB.get(self.state, "")
        return fragment("status", title=self.name, state=self.state, percent=None, detail=detail)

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
    runs = [ListedRun(name, folders.get(name), jobs.get(name)) for name in folders | jobs]
    return {run.name: run for run in sorted(runs, key=lambda run: -run.last_active)}


def _is_latest(job: Job, folder: Path | None) -> bool:
    """Return whether the job tells how the run stands. A command in a terminal may have taken over since."""
    if job.is_alive:
        return True
    if folder is None:
        return job.state != "finished"  # Otherwise its model has been deleted.
    return not is_locked(folder) and job.last_active >= _modified(folder)


def _modified(folder: Path | None) -> float:
    return max((path.stat().st_mtime for path in folder.glob(RUN_FILE)), default=0) if folder else 0
