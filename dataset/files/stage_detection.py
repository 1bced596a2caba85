"""Tell which stage a user's data is for."""

from collections.abc import Sequence

from ..records import STAGES, Choice, Conversation, Pair, Passage, Problem, Solution
from ..settings import DataSettings
from .reader import Reader
from .suffixes import PROSE_SUFFIXES, suffix

STAGE_OF = {Passage: "pretrain", Conversation: "sft", Pair: "dpo", Solution: "prm", Problem: "grpo", Choice: "choice"}


def detect_stage(settings: DataSettings, among: Sequence[str] = tuple(STAGES)) -> str:
    """Return the stage that the first record suits.

    If that is not `among` the given stages, return the first of them, whose reader will then say what is wrong.
    """
    files = settings.files()
    files.found.sort(key=lambda file: suffix(file.path) in PROSE_SUFFIXES)  # A README may lie beside the data.
    first = next(iter(Reader(files, settings, None, quiet=True)))
    stage = STAGE_OF[type(first.record)]
    return stage if stage in among else among[0]
