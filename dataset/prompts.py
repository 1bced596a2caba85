"""Read the prompts of an RL run. They are not tokenized ahead, since rewards need their text and their answers."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base.errors import UserError
from ..base.wording import plural
from ..text.messages import with_default_system
from .cache import Cache
from .fingerprints import FINGERPRINT, Fingerprint, fingerprint, hash_text
from .label_checks import label_warnings
from .layouts.row import SkipRecord
from .order import mix_indices
from .reader import Reader
from .records import Conversation, Problem, Record
from .settings import SplitSettings
from .split import ALSO_IN_TRAINING, DEFAULT_VAL_FRACTION, NOTHING_HELD_OUT, choose_held_out, validation_reader
from .stats import ReadStats

log = logging.getLogger(__name__)

MAX_HELD_OUT = 200  # The default limit. Every validation generates a reply to each held-out prompt.

ToProblem = Callable[[Conversation], Problem | None]


class Prompt(NamedTuple):
    problem: Problem
    length: int  # In tokens.
    source: int  # Which --data_path it comes from.
    fingerprint: Fingerprint


class Prompts(NamedTuple):
    train: list[Prompt]
    held_out: list[Prompt]
    fingerprint: str
    groups: list[int]  # For each held-out prompt, an id that its near-duplicates share.


def read_prompts(
    settings: SplitSettings,
    length_of: Callable[[Problem], int],
    save_dir: Path,
    to_problem: ToProblem | None = None,
    prompt_is_optional: bool = False,
) -> Prompts:
    """Return the training prompts, mixed by their weights, and the held-out prompts.

    `length_of` returns a prompt's length in tokens, or raises SkipRecord to have it skipped and counted.
    With `to_problem`, the data is read as conversations, and that function makes a problem of each.
    """
    files = settings.files()
    val_files = settings.held_out_files()
    reader = Reader(files, settings, "sft" if to_problem else "grpo")
    train = read_problems(reader, length_of, to_problem, prompt_is_optional)
    if val_reader := validation_reader(settings, reader, reader.stats):
        held_out = read_problems(val_reader, length_of, to_problem, prompt_is_optional)
        if settings.val_path:
            val_reader.stats.log_choices(val_files)
        groups = [prompt.fingerprint.text_hash for prompt in held_out]
    else:
        train, held_out, groups = _split(train, settings, reader.stats)
    train_hashes = {prompt.fingerprint.text_hash for prompt in train}
    if overlap := sum(prompt.fingerprint.text_hash in train_hashes for prompt in held_out):
        log.warning(f"In the data: {overlap:,} {ALSO_IN_TRAINING}.")
    for warning in label_warnings(_count_answers(train), _count_answers(held_out), reader.stats):
        log.warning(warning)
    if not held_out:
        log.warning(NOTHING_HELD_OUT)
    log.info(f"Data: {plural(len(train), 'prompt')}; {len(held_out):,} held out")
    sources, lengths = np.array([(prompt.source, prompt.length) for prompt in train]).T
    mixed = [train[index] for index in mix_indices(sources, lengths, files)]
    data_fingerprint = Cache(save_dir / ".cache").data_fingerprint(files, val_files, settings.system)
    return Prompts(mixed, held_out, data_fingerprint, groups)


def _count_answers(prompts: list[Prompt]) -> Counter[str]:
    return Counter(answer for prompt in prompts for answer in prompt.problem.answers)


def _split(
    prompts: list[Prompt], settings: SplitSettings, stats: ReadStats
) -> tuple[list[Prompt], list[Prompt], list[int]]:
    """Return the training prompts, the held-out ones and their groups. Each counts the same, whatever its length."""
    if settings.val_fraction is None:
        settings = settings.updated(val_fraction=min(DEFAULT_VAL_FRACTION, MAX_HELD_OUT / len(prompts)))
    prints = np.array([prompt.fingerprint for prompt in prompts], FINGERPRINT)
    is_held_out, groups = choose_held_out(prints, np.ones(len(prompts), np.int64), settings, stats)
    train, held_out = ([prompts[index] for index in np.flatnonzero(side)] for side in (~is_held_out, is_held_out))
    return train, held_out, groups[is_held_out].tolist()


def read_problems(
    reader: Reader, length_of: Callable[[Problem], int], to_problem: ToProblem | None, prompt_is_optional: bool
) -> list[Prompt]:
    """An environment's rows may have no prompt, or all the same one. Their other columns then tell them apart."""

    def to_prompt(record: Record, source: int) -> Prompt:
        problem = to_problem(record) if to_problem and isinstance(record, Conversation) else record
        if not isinstance(problem, Problem):
            raise SkipRecord("no final reply to compare")
        return Prompt(replace(problem, columns=reader.parser.row), length_of(problem), source, fingerprint(problem))

    reader.parser.prompt_is_optional = prompt_is_optional
    prompts = list(reader.map(to_prompt))
    reader.stats.log_summary(reader.files, reader.stats.findings)
    if prompt_is_optional and 2 * len({prompt.fingerprint.text_hash for prompt in prompts}) <= len(prompts):
        hashes = [hash_text(repr(prompt.problem.columns)) for prompt in prompts]
        return [each._replace(fingerprint=Fingerprint(key, key)) for each, key in zip(prompts, hashes, strict=True)]
    return prompts


def blank_prompts(system: str | None, keys: range, length_of: Callable[[Problem], int]) -> list[Prompt]:
    """Return the prompts of an environment that sets its own problems."""
    problem = Problem(with_default_system([], system), [])
    try:
        length = length_of(problem)
    except SkipRecord as reason:
        raise UserError(f"The environment's episodes cannot be used: they have {reason}.") from None
    return [Prompt(problem, length, 0, Fingerprint(key, key)) for key in keys]
