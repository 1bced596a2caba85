"""Say what a quantized file has cost, in general text and in the model's own task. Kindling runs the file for that."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from torch import Tensor

from ....base.errors import UserError
from ....base.wording import plural
from ....dataset.corpus import read_corpus
from ....dataset.labeled import labeled_sequence
from ....dataset.records import Passage
from ....device.settings import DeviceSettings
from ....eval.likelihood import general_paragraphs
from ....eval.trained_on import run_folder, training_data
from ....formats.run import read_run
from ....formats.saved_model import SavedModel
from ....model.batching.batch import DeviceBatch
from ....model.batching.shared_prefix import sharing_prefix
from ....model.forward import completion_log_probs, forward_in_batches
from ....model.language_model import LanguageModel
from ....trainer.calibration import load_within_memory
from ....trainer.calibration.distillation import mean_divergence, with_targets
from ....trainer.calibration.text import Sequences, sequences_of
from ....trainer.run.data_sample import read_sample
from ....trainer.top_k import likeliest

log = logging.getLogger(__name__)

DOES_NOT_FIT = "What the export has cost was not measured, because the model does not fit in memory here."
MOST_ROWS = 300
MOST_LABELS = 4000
GROUP_SIZE = 16  # This many rows share one pass over their system prompt.
WARNING_POINTS = 1  # A larger fall in exact answers gets a warning.
WARNING_LOSS = 0.1  # So does a larger rise in the loss, in nats per token.


def report_cost(saved: SavedModel, path: Path, save_dir: Path) -> None:
    """Compare the model with its GGUF file at `path`. Only one of the two is in memory at a time."""
    from ....formats.gguf.reader import open_gguf

    runtime = DeviceSettings().runtime()
    if not (model := load_within_memory(saved, runtime)):
        log.warning(DOES_NOT_FIT)
        return
    rows, description = _task_rows(saved, save_dir)
    prose = with_targets(model, sequences_of(saved, map(Passage, general_paragraphs())))
    before, original = _score(model, rows), "the 8-bit model" if model.quantize else "the float model"
    del model
    written = replace(open_gguf(path), tokenizer=saved.tokenizer, lineage=saved.lineage, adapter=saved.adapter)
    if not (model := load_within_memory(written, runtime)):
        log.warning(DOES_NOT_FIT)
        return
    kl = mean_divergence(model, prose, GROUP_SIZE)
    bits = 8 * path.stat().st_size / saved.config.parameters()
    log.info(f"Cost: {bits:.1f} bits per weight; on general text, KL from {original} {kl:.3f} nats per token")
    if not rows:
        return
    after = _score(model, rows)
    if saved.lineage.is_greedy:
        change, is_lost = f"exact answers {before:.1f}% -> {after:.1f}%", before - after > WARNING_POINTS
    else:
        change, is_lost = f"loss {before:.3f} -> {after:.3f}", after - before > WARNING_LOSS
    report = f"On {description}: {change}."
    if is_lost:
        log.warning(f"The file is worse at the model's task. {report} Give more --minutes, or --quant q8_0.")
    else:
        log.info(report)


def _task_rows(saved: SavedModel, save_dir: Path) -> tuple[Sequences, str]:
    """Return conversations that the run held out. If it has none, or its data is gone, take ones that it trained on."""
    folder = run_folder(saved.path)
    run, data = read_run(folder), training_data(folder)
    rows: Sequences = []
    if run and data and run.stage in ("sft", "lora"):
        with suppress(UserError):
            held_out = read_corpus(data, saved.tokenizer, "sft", save_dir).held_out.sample(MOST_ROWS).records()
            rows = [labeled_sequence(record, saved.config.max_position_embeddings) for record in held_out]
    rows = [row for row in rows if row.num_labels]
    kind = "held-out row" if rows else "training row"
    rows = rows or sequences_of(saved, read_sample(saved.path).new[:MOST_ROWS])
    labels_before = accumulate((row.num_labels for row in rows), initial=0)
    rows = [row for row, labels in zip(rows, labels_before, strict=False) if labels < MOST_LABELS]
    return rows, plural(len(rows), kind)


def _score(model: LanguageModel, rows: Sequences) -> float:
    """Return the percentage of rows whose greedy reply is the expected one. For free text, return the loss."""
    if not rows:
        return 0
    groups = [sharing_prefix(rows[start : start + GROUP_SIZE]) for start in range(0, len(rows), GROUP_SIZE)]
    sizes = [row.num_labels for row in rows]
    if not model.lineage.is_greedy:
        return -float(forward_in_batches(model, groups, completion_log_probs).sum()) / sum(sizes)
    by_row = forward_in_batches(model, groups, _is_likeliest).split(sizes)
    return 100 * sum(bool(row.all()) for row in by_row) / len(rows)


def _is_likeliest(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    return likeliest(model, batch, 1)[:, 0, 0] == batch.labels[: batch.num_labels]
