"""Replay: while a model learns its new data, it rehearses what it could do before (Robins 1995; Li and Hoiem 2016).

It rehearses rows that earlier stages taught it, and its own replies to general prompts. It also rehearses the data's
bare prompts, which lack what an environment adds, so that what it learns there depends on what was added.

The target at each token is the starting model's whole distribution, so replay pulls only once the model has moved. The
likeliest tokens stand for that distribution. They are stored in the run's folder, so the starting model takes no memory
and a resumed run needs none.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from torch import Tensor

from ..base.errors import UserError
from ..base.files import atomic_write
from ..base.wording import plural
from ..dataset.labeled import next_token_sequence
from ..dataset.order import shuffled
from ..dataset.records import Conversation
from ..dataset.starter import general_prompts
from ..device.distributed.world import World
from ..device.kernels.cross_entropy import IGNORED
from ..eval.trivial import nearest_texts
from ..formats.lineage import Lineage
from ..formats.replacement import REPLAY_FILE
from ..formats.saved_model import SavedModel
from ..model.batching.shared_prefix import LabeledCompletion, collate_groups, sharing_prefix
from ..model.forward import forward_in_batches
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import generate
from ..model.language_model import LanguageModel
from ..text.messages import Message, with_default_system
from ..text.renderer import Renderer
from .algorithm import MicroBatch
from .data import TrainingData
from .planning.plan import Plan
from .run.data_sample import Sample
from .settings import TrainSettings
from .top_k import divergences, likeliest

log = logging.getLogger(__name__)

DEFAULT_SHARE = 0.25
TOP_K = 20
REPLY_TOKENS = 32
GROUP_SIZE = 8  # This many general rows, which are short, share one pass over their system prompt.
MIN_ROWS = 3  # Of each kind, in each step.
# A reply takes longer to write than to rehearse, so only enough are written to be seen this often.
REPEATS, REPEATS_IF_TIMED = 2, 8
GENERAL_NEIGHBORS = 0.2  # If more of the data's prompts are most like a general one, the data is general itself.


class ReplayChoice(NamedTuple):
    share: float = 0.0
    general: bool = False  # Whether it rehearses general prompts, besides what it was taught.
    system: str | None = None  # The starting model's system prompt.
    bare_prompts: Sequence[list[Message]] = ()  # The data's own, which take turns with the general ones.


def choose_replay(
    settings: TrainSettings, record_type: str | None, base: SavedModel | None, data: TrainingData, sample: Sample
) -> ReplayChoice:
    """Decide what to rehearse. A toy from the starter data has nothing worth keeping, unless the user says so."""
    asked, start = settings.flat().get("replay", 0), base.lineage if base else Lineage()
    was_taught = bool(sample.earlier or sample.updated)
    is_narrow = data.exact_answers or start.labels
    is_specific = data.is_rewarded or (record_type == "sft" and not _is_general(sample.new))
    suits = start.origin and not is_narrow and is_specific
    general = start.chats and bool(suits or (asked and not was_taught))
    if asked and not (was_taught or general):
        raise UserError("--replay has nothing to rehearse, since the model has not been tuned to chat. Leave it out.")
    default = DEFAULT_SHARE if (was_taught or general) and not start.starter else 0.0
    return ReplayChoice(default if asked is None else asked, general, start.system, data.bare_prompts)


def _is_general(rows: list[Conversation]) -> bool:
    """Return whether these prompts mingle with general ones. Such data is meant to change the replies to those."""
    own = [row.question for row in rows[: 2 * len(general_prompts())]]
    known, asked = own[::2], own[1::2]
    nearest = nearest_texts([*known, *general_prompts()[: len(known)]], asked) if asked else [0]
    return len(own) >= 20 and fmean(index >= len(known) for index in nearest) > GENERAL_NEIGHBORS


def without_warm_up(taught: list[Conversation], opening: str) -> list[Conversation]:
    """Leave out the rows that showed how to act in this environment, since its reward is meant to improve on them."""
    if not (taught and opening):
        return taught
    nearest = nearest_texts([*general_prompts(), opening], [row.question for row in taught])
    return [row for row, index in zip(taught, nearest, strict=True) if index < len(general_prompts())]


def prepare_replay(choice: ReplayChoice, sample: Sample, model: LanguageModel, plan: Plan, folder: Path) -> None:
    """Write the rows to rehearse, and the starting model's predictions in them, into the run's folder."""
    if not choice.share:
        return
    num_kinds = bool(sample.earlier or sample.updated) + choice.general
    length = min(plan.data.largest_row, model.context)
    tokens_per_step = plan.data.tokens / plan.data.rows * plan.length.rows_per_step
    tokens_of_each = choice.share / (1 - choice.share) * tokens_per_step / num_kinds

    def sizes(row_tokens: float, repeats: int) -> tuple[int, int]:
        """Return how many such rows to rehearse in a step, and how many to prepare."""
        per_step = max(MIN_ROWS, round(tokens_of_each / row_tokens))
        return per_step, max(per_step, math.ceil(per_step * plan.expected_steps / repeats))

    renderer = Renderer(model.tokenizer)
    updated, earlier = (
        [sequence for row in rows if (sequence := next_token_sequence(row, renderer, length)).num_labels]
        for rows in (sample.updated, sample.earlier)
    )
    taught, general, per_step = updated + earlier, [], [0, 0]
    if taught:
        per_step[0], count = sizes(fmean(len(row.input_ids) for row in taught), 1)
        taught = taught[: len(updated) + count]
    if choice.general:
        per_step[1], count = sizes(1.5 * REPLY_TOKENS, REPEATS_IF_TIMED if plan.length.minutes else REPEATS)
        chats = [with_default_system([{"role": "user", "content": text}], choice.system) for text in general_prompts()]
        bare = Random(plan.seed).sample(choice.bare_prompts, min(len(chats), len(choice.bare_prompts)))
        chats = list(filter(None, chain.from_iterable(zip_longest(bare, chats))))
        prompts = [prompt for prompt in map(renderer.prompt, chats[:count]) if len(prompt) < length]
        sampling = Sampling(temperature=1, top_p=0.95, max_new_tokens=REPLY_TOKENS, seed=plan.seed)
        for prompt, reply in zip(prompts, generate(model, prompts, sampling), strict=True):
            general.append(LabeledCompletion(prompt + reply.ids[:-1], [IGNORED] * (len(prompt) - 1) + reply.ids))
    noun = "general or bare prompt" if choice.bare_prompts else "general prompt"
    kinds = ((taught, "row", " that it was taught"), (general, noun, ", with its own replies"))
    what = " and ".join(plural(len(rows), noun) + rest for rows, noun, rest in kinds if rows) or "no row that fits"
    log.info(f"Replay: {choice.share:.0%} of the loss rehearses {what}")

    rows = taught + general
    ids, labels = (np.array([token for row in rows for token in row[column]], np.int64) for column in (0, 1))
    groups = [[row] for row in taught] + [general[at : at + GROUP_SIZE] for at in range(0, len(general), GROUP_SIZE)]
    found = forward_in_batches(model, list(map(sharing_prefix, groups)), partial(likeliest, k=TOP_K))
    targets = found.view(-1, 2, TOP_K).numpy()
    # Where an answer has changed, all of the probability goes to the new one.
    changed = labels[labels != IGNORED][: sum(row.num_labels for row in updated), None]
    targets[: len(changed), 0] = (changed + np.arange(TOP_K)) % len(model.tokenizer)
    targets[: len(changed), 1] = np.arange(TOP_K) == 0
    lengths, counts = [len(row.input_ids) for row in rows], [len(taught), len(general)]
    with atomic_write(folder / REPLAY_FILE) as temporary, temporary.open("wb") as file:
        np.savez(file, ids=ids, labels=labels, lengths=lengths, targets=targets, counts=counts, per_step=per_step)


@dataclass(frozen=True)
class ReplayBatch(MicroBatch):
    targets: Tensor  # [labels, 2, TOP_K]
    labels_in_step: int  # Over all ranks.


class Replay:
    """The loop adds `weight` times the mean of this loss to the algorithm's own."""

    def __init__(self, model: LanguageModel, plan: Plan, share: float, folder: Path, world: World) -> None:
        self.weight = share / (1 - share)
        self._model, self._plan, self._world = model, plan, world
        try:
            with np.load(folder / REPLAY_FILE) as stored:
                self._counts, self._per_step = stored["counts"].tolist(), stored["per_step"].tolist()
                ends = stored["lengths"].cumsum(dtype=np.int64)
                self._ids, self._labels = np.split(stored["ids"], ends), np.split(stored["labels"], ends)
                self._targets = np.split(stored["targets"], np.cumsum([(row != IGNORED).sum() for row in self._labels]))
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            raise UserError(f"{folder / REPLAY_FILE} is missing or damaged. Restore it, or start a new run.") from None

    def batches(self, step: int, micro_batch_size: int) -> list[ReplayBatch]:
        """Return this rank's share of a step's rows. They follow from the seed and the step alone."""
        rows = []
        for first, count, per_step in zip((0, self._counts[0]), self._counts, self._per_step, strict=True):
            size = min(count, per_step)
            rows += [first + row for row in shuffled(count, self._plan.seed, step * size, (step + 1) * size)]
        labels_in_step = sum(len(self._targets[row]) for row in rows)
        own = rows[self._world.rank :: self._world.size]
        longest = max((len(self._ids[row]) for row in rows), default=1)
        size = max(1, micro_batch_size * self._plan.data.row_length // longest)
        return [self._collate(own[start : start + size], labels_in_step) for start in range(0, len(own), size)]

    def loss(self, batch: ReplayBatch) -> Tensor:
        """Return the batch's part of the step's mean KL divergence."""
        return divergences(self._model, batch.tokens, batch.targets).sum() / batch.labels_in_step

    def _collate(self, rows: Sequence[int], labels_in_step: int) -> ReplayBatch:
        runtime = self._model.runtime
        sequences = [LabeledCompletion(self._ids[row].tolist(), self._labels[row].tolist()) for row in rows]
        tokens = collate_groups([sharing_prefix(sequences)], runtime)
        targets = runtime.put(np.concatenate([self._targets[row] for row in rows]))
        return ReplayBatch(tokens, tokens.num_labels, targets, labels_in_step)
