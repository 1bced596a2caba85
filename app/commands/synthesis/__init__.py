"""`kindling synthesize` has a teacher write rows to fine-tune on: from documents, a small table or a description."""

import logging
from pathlib import Path

from ....base.errors import UserError
from ....base.wording import plural
from ....device.training import awake
from ....trainer.run.locks import exclusive
from .examples import ExampleWriter
from .output import Output
from .passages import ask_about_passages
from .rewordings import Widener
from .seeds import Seeds, read_seeds
from .settings import SynthesizeSettings

log = logging.getLogger(__name__)

# A stopped run on documents can be continued only with the same values of these.
FIXED_SETTINGS = ("teacher", "test_output", "questions", "unanswerable", "passages")


def synthesize(settings: SynthesizeSettings) -> None:
    settings.check_flags()
    path = settings.files[0]
    seeds = None if settings.reads_documents else read_seeds(settings)
    fixed = {name: getattr(settings, name) for name in FIXED_SETTINGS}
    if seeds:
        fixed = {"write": _what_to_write(settings, seeds), "system": seeds.system, "test_output": settings.test_output}
    with exclusive(path, f"Another run is writing {path}. Wait for it, or choose another --output."), awake():
        output = Output(settings.files, fixed, settings.overwrite)
        try:
            if seeds:
                (Widener if fixed["write"] == "rewordings" else ExampleWriter)(settings, seeds, output).run()
            else:
                ask_about_passages(settings, output)
        except (UserError, KeyboardInterrupt) as stop:
            if output.done:
                again = "the same command without --overwrite" if settings.overwrite else "the same command again"
                kept = f"{plural(len(output.rows[0]), 'row')} so far in {output.files[0]}. Run {again} to continue."
                untouched = f" {path} is as it was." if output.is_replacing else ""
                stop.args = (f"{str(stop) or 'Stopped.'}{untouched} Kept: {kept}",)
            raise
        if output.dropped:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in output.dropped.most_common())
            log.info(f"Dropped {plural(output.dropped.total(), 'text' if seeds else 'pair')}: {reasons}.")
        if not output.rows[0]:
            raise UserError("None of the teacher's pairs could be kept. Choose a larger teacher, or more documents.")
        output.commit()
    _report(settings.files, output)


def _what_to_write(settings: SynthesizeSettings, seeds: Seeds) -> str:
    """Rewordings keep the user's own labels, so they are the best examples of a job that has some."""
    if seeds.unlabeled or not seeds.answers:
        return "examples"
    return (
        "rewordings" if seeds.are_labels else settings.write or ("examples" if settings.data.system else "rewordings")
    )


def _report(files: list[Path], output: Output) -> None:
    generated = [row for row in output.rows[0] if row.get("generated")]
    unanswerable = sum(row.get("answerable") is False for row in generated)
    log.info(f"{files[0]} has {plural(len(generated), 'generated row')}, {unanswerable:,} with no answer.")
    for path, rows in zip(files[1:], output.rows[1:], strict=True):
        log.log(logging.INFO if rows else logging.WARNING, f"{path} has {plural(len(rows), 'held-out question')}.")
    log.info("Read a few before you train: a teacher can be wrong. What you correct or delete there stays so.")
