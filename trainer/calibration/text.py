"""The text to calibrate on: what the model was taught, what the user gives, and general text that the model writes."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, chain, count, cycle, islice, repeat
from random import Random

import torch
from torch import Tensor

from ...base.errors import UserError
from ...dataset.labeled import next_token_sequence
from ...dataset.reader import Reader, detect_stage
from ...dataset.records import Conversation, Passage
from ...dataset.settings import DataSettings
from ...dataset.starter import general_prompts
from ...device.kernels.cross_entropy import IGNORED
from ...formats.saved_model import SavedModel
from ...model.batching.shared_prefix import LabeledCompletion
from ...model.inference.sampling import Sampling
from ...model.inference.scheduler import generate
from ...model.language_model import LanguageModel
from ...text.renderer import Renderer
from ..run.data_sample import read_taught

PASSAGE_TOKENS = 256
LONGEST_SEQUENCE = 1024
GENERATED_TOKENS = 128
MIN_GIVEN_TOKENS = 2000
MOST_RECORDS = 5000
OPENINGS = (
    *(
        "It was late in the evening when",
        "The history of",
        '"I never said so," replied',
        "Officials said on Monday that",
    ),
    *("In this paper, we", "When I was a child, my", "Born in 1872, he", "Last week I finally", "def main():"),
)

Sequences = list[LabeledCompletion]


def own_sources(saved: SavedModel, paths: tuple[str, ...]) -> list[Sequences]:
    """Return what the model was taught and what is in `paths`, each in random order, without one that is empty."""
    given: Sequences = []
    if paths:
        settings = DataSettings(data_path=paths)
        reader = Reader(settings.files(), settings, detect_stage(settings, ("sft", "pretrain")))
        given = sequences_of(saved, (record for record, _, _ in islice(reader, MOST_RECORDS)))
        if (tokens := num_tokens(given)) < MIN_GIVEN_TOKENS:
            raise UserError(
                f"--calibration_path has {tokens:,} usable tokens, and calibration needs {MIN_GIVEN_TOKENS:,}. "
                "Give more text, or leave it out: the model then writes its own."
            )
    return list(filter(None, (sequences_of(saved, read_taught(saved.path)), Random(0).sample(given, len(given)))))


def sequences_of(saved: SavedModel, records: Iterable[object]) -> Sequences:
    """A conversation has labels on its replies. A passage is cut into pieces, which have them throughout."""
    tokenizer, context = saved.tokenizer, saved.config.max_position_embeddings
    renderer, sequences = cache(lambda: Renderer(tokenizer)), []  # A model that only continues text has no template.
    for record in records:
        if isinstance(record, Conversation):
            sequences.append(next_token_sequence(record, renderer(), min(context, LONGEST_SEQUENCE)))
        elif isinstance(record, Passage):
            ids, size = tokenizer.encode(record.text), min(context, PASSAGE_TOKENS) - len(tokenizer.start_of_text)
            pieces = (tokenizer.start_of_text + ids[start : start + size] for start in range(0, len(ids), size))
            sequences += [LabeledCompletion(piece[:-1], piece[1:]) for piece in pieces]
    return [sequence for sequence in sequences if sequence.num_labels]


def mixed_text(model: LanguageModel, sources: list[Sequences], tokens: int) -> Sequences:
    """Return about this many tokens, in random order. Each source gets an equal share, and general text the rest."""
    text = [sequence for source in sources for sequence in first_tokens(source, tokens // (len(sources) + 1))]
    prompts, length = _general_prompts(model), min(GENERATED_TOKENS, model.context // 2)
    for seed in count():
        if (missing := tokens - num_tokens(text)) <= 0:
            break
        batch = list(islice(prompts, missing // length + 1))
        sampling = Sampling(temperature=1, top_p=0.98, max_new_tokens=length, seed=seed)
        for prompt, reply in zip(batch, generate(model, batch, sampling), strict=True):
            text.append(LabeledCompletion(prompt + reply.ids[:-1], [IGNORED] * (len(prompt) - 1) + reply.ids))
    return Random(0).sample(text, len(text))


def _general_prompts(model: LanguageModel) -> Iterator[list[int]]:
    """A chat model gets questions and the openings of texts in turn. Any other just writes. They never run out."""
    tokenizer = model.tokenizer
    start = tokenizer.start_of_text or [tokenizer.end_of_text]
    if not model.lineage.chats:
        return repeat(start)
    renderer = Renderer(tokenizer)
    turns = (renderer.prompt([{"role": "user", "content": question}]) for question in cycle(general_prompts()))
    openings = (tokenizer.start_of_text + tokenizer.encode(opening) for opening in cycle(OPENINGS))
    prompts = chain.from_iterable(zip(turns, openings, strict=True))
    return (prompt if len(prompt) <= model.context // 2 else start for prompt in prompts)


def in_rows(text: Sequences, context: int) -> Tensor:
    """Return the sequences end to end as ids [rows, length]. Each row begins with a sequence's beginning."""
    length = min(context, num_tokens(text), max(PASSAGE_TOKENS, *(len(each.input_ids) for each in text)))
    rows: list[list[int]] = [[]]
    for sequence in text:
        rows[-1].extend(sequence.input_ids)
        if len(rows[-1]) >= length:
            rows[-1:] = [rows[-1][:length], []]
    return torch.tensor(rows[:-1])


def first_tokens(sequences: Sequences, tokens: int) -> Sequences:
    """Return the fewest of the first sequences that have this many tokens, or all."""
    totals = accumulate((len(sequence.input_ids) for sequence in sequences), initial=0)
    return [sequence for sequence, before in zip(sequences, totals, strict=False) if before < tokens]


def num_tokens(sequences: Sequences) -> int:
    return sum(len(sequence.input_ids) for sequence in sequences)
