"""Choose the held-out records: those of --val_path, the data's own validation split, or a sample."""

import logging
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..base.wording import plural
from .fingerprints import FINGERPRINT, fingerprint, near_duplicate_groups
from .reader import Reader
from .records import Conversation, text_size
from .settings import VALIDATION, SplitSettings
from .stats import ReadStats
from .tokenizing import count_features

log = logging.getLogger(__name__)

DEFAULT_VAL_FRACTION = 0.05
MAX_VAL_BYTES = 200_000  # The default limit. More would slow validation, and add little precision.
MAX_ROWS_BY_HEART = 100  # The five that would be held out could show no difference.
MAX_FAQ_ROWS = 1000
FAQ_FIELDS = {"question", "answer"}
NOTHING_HELD_OUT = "Nothing is held out, so this run cannot be evaluated. Give more data, or a --val_path."
ALSO_IN_TRAINING = "held out but also in the training data, kept"


def validation_reader(settings: SplitSettings, training: Reader, stats: ReadStats) -> Reader | None:
    """Return a reader of --val_path or of the data's own validation split, or None if records have to be held out.

    `stats` are those of the training data, once it has been read.
    """
    if settings.val_path:
        return Reader(settings.held_out_files(), settings, training.stage, quiet=True, held_out=VALIDATION)
    if settings.val_fraction is None and "validation" in stats.other_splits:
        log.info("Validating on the data's own validation split.")
        return Reader(training.files, settings, training.stage, quiet=True, held_out=["validation"])
    return None


def held_out_conversations(settings: SplitSettings) -> list[Conversation]:
    """Return the conversations that supervised fine-tuning on this data would hold out."""
    reader = Reader(settings.files(), settings, "sft")
    records = [located.record for located in reader if isinstance(located.record, Conversation)]
    if val_reader := validation_reader(settings, reader, reader.stats):
        return [located.record for located in val_reader if isinstance(located.record, Conversation)]
    for record in records:
        count_features(record, reader.stats)
    sizes = np.array(list(map(text_size, records)))
    prints = np.array(list(map(fingerprint, records)), FINGERPRINT)
    is_held_out, _ = choose_held_out(prints, sizes, settings, reader.stats)
    return [records[index] for index in np.flatnonzero(is_held_out)]


def is_to_learn_by_heart(prints: NDArray[np.void], stats: ReadStats) -> bool:
    """Return whether the data is a short list of questions, most of which have an answer that no other row has."""
    is_faq = {name.casefold() for name, is_used in stats.fields.items() if is_used} >= FAQ_FIELDS
    if len(prints) > (MAX_FAQ_ROWS if is_faq else MAX_ROWS_BY_HEART) or stats.features.get("questions") != len(prints):
        return False
    return bool(np.mean(_texts_per_answer(prints) == 1) > 0.5)


def choose_held_out(
    prints: NDArray[np.void], sizes: NDArray[np.int64], settings: SplitSettings, stats: ReadStats
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Return which records to hold out, and each record's group of near-duplicates, which stays on one side."""
    fraction = settings.val_fraction
    is_plain_text = not any(prints["sketch"][0].tobytes())
    if settings.data_version == 1 or is_plain_text:
        return held_out_mask(prints["prompt_hash"], sizes, fraction), prints["prompt_hash"]
    # Generated rewordings are made from each other, so only those that `synthesize` set apart can test anything.
    if fraction == 0 or (
        fraction is None and (is_to_learn_by_heart(prints, stats) or stats.features.get("rewordings"))
    ):
        return np.zeros(len(prints), bool), prints["text_hash"]
    # Where answers recur, as labels do, each is meant to be learned, and so its last rows are never held out.
    must_keep = stats.features.get("questions") and np.median(_texts_per_answer(prints)) > 1
    answers = prints["answer_hash"] if must_keep else None
    for groups in (near_duplicate_groups(prints), prints["text_hash"]):
        is_held_out = held_out_mask(groups, sizes, fraction, answers)
        # In a small file that follows a template, the groups of similar prompts may all be too large.
        if 0 < sizes[is_held_out].sum() <= 3 * _target_size(sizes, fraction):
            break
    if (similar := len(np.unique(prints["prompt_hash"])) - len(np.unique(groups))) > 0:
        log.info(f"Near-duplicates stay on one side of the split: {plural(similar, 'record')} like an earlier one.")
    return is_held_out, groups


def held_out_mask(
    groups: NDArray[np.int64], sizes: NDArray[np.int64], fraction: float | None, keep: NDArray[np.int64] | None = None
) -> NDArray[np.bool_]:
    """Return which records to hold out, given each one's group, which is a hash, and its size in bytes.

    The smallest hashes are taken. They fall anywhere in the input, and do not depend on a seed. Something is always
    left to train on, and so is a record with each value of `keep`.
    """
    target = _target_size(sizes, fraction)
    distinct, group = np.unique(groups, return_inverse=True)
    group_sizes = np.bincount(group, weights=sizes)
    # Holding out a group that alone exceeds the target would remove much of the training data.
    may_go = group_sizes <= max(target, group_sizes.min())
    if keep is not None:
        last_groups = dict(sorted(zip(keep.tolist(), group.tolist(), strict=True)))
        may_go[list(last_groups.values())] = False
    candidates = np.flatnonzero(may_go)
    count = np.searchsorted(group_sizes[candidates].cumsum(), target) + 1 if target else 0
    return np.isin(group, candidates[: min(count, len(distinct) - 1)])


def _target_size(sizes: NDArray[np.int64], fraction: float | None) -> float:
    total = float(sizes.sum())
    return min(DEFAULT_VAL_FRACTION * total, MAX_VAL_BYTES) if fraction is None else fraction * total


def _texts_per_answer(prints: NDArray[np.void]) -> NDArray[np.int64]:
    """Return, for each record, how many different prompts have its answer."""
    answers = prints["answer_hash"].tolist()
    counts = Counter(answer for answer, _ in set(zip(answers, prints["text_hash"].tolist(), strict=True)))
    return np.array([counts[answer] for answer in answers])
