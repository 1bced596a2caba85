"""Print a tokenized corpus: its counts, a histogram of lengths, and a few records with the loss mask highlighted."""

import codecs
from itertools import groupby

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ....dataset.corpus import Corpus, describe_packing
from ....dataset.files.paths import format_paths
from ....dataset.order import mix_sources
from ....dataset.records import STAGES
from ....dataset.tokenizing import NEGATIVE, TRAINED, TokenizedRecord
from ...cli.console import printable

BAR_WIDTH = 40
BINS = 8
MAX_SPAN_CHARS = 400  # The most that is shown of a run of tokens with the same mask value.
TRUNCATED = 4  # Replaces the mask value of a token past --max_seq_len.
# For each mask value: its style, and the brackets that replace the style where there is no color.
STYLES = {
    0: ("dim", "", ""),
    NEGATIVE: ("dim", "", ""),
    TRAINED: ("bold green", "[+", "+]"),
    TRAINED | NEGATIVE: ("bold red", "[-", "-]"),
    TRUNCATED: ("strike yellow", "[cut: ", "]"),
}
LEGENDS = {
    "pretrain": {TRAINED: "trained on"},
    "sft": {TRAINED: "trained on"},
    "dpo": {TRAINED: "chosen", TRAINED | NEGATIVE: "rejected"},
    "prm": {TRAINED: "the end of a correct step", TRAINED | NEGATIVE: "the end of a wrong one"},
    "grpo": {0: "the prompt"},
}

Span = tuple[int, str]  # A mask value, and the text of a run of tokens that have it.


def show_corpus(corpus: Corpus, seq_len: int, count: int) -> None:
    """Print the summary, the histogram and `count` records."""
    console = Console(markup=False, highlight=False, emoji=False)
    color = console.color_system is not None and not console.no_color
    for name, value in summarize_corpus(corpus, seq_len):
        console.print(f"{name:<10}{printable(value)}", soft_wrap=True)
    console.print(f"\nTokens in a {'record' if corpus.is_chat else 'passage'}", _histogram(corpus.column("length")))
    if count:
        legend = [_styled(meaning, mask, color) for mask, meaning in LEGENDS[corpus.stage].items()]
        console.print("\nRecords, spread over the data:", *legend)
    for spans in sample_records(corpus, seq_len, count):
        console.print()
        console.print(Text().join(_styled(text, mask, color) for mask, text in spans), soft_wrap=True)


def sample_records(corpus: Corpus, seq_len: int, count: int) -> list[list[Span]]:
    """Return `count` records that are spread over the data."""
    part = corpus.cut(corpus.train, seq_len) or corpus.train
    indices = np.unique(np.linspace(0, len(part) - 1, count, dtype=int))
    return [_decode_record(corpus, record, seq_len) for record in part.records(indices)]


def summarize_corpus(corpus: Corpus, seq_len: int, with_zeros: bool = True) -> list[tuple[str, str]]:
    """Return the summary's lines, each as a heading and a text. `with_zeros` also lists what was not found."""
    usable = corpus.cut(corpus.train, seq_len).reachable(seq_len)
    stats = corpus.stats
    files = corpus.files
    read = [file for file in files.found if file.split not in stats.other_splits]
    size = sum(file.path.stat().st_size for file in read)
    lines = [
        ("Stage", f"{corpus.stage}, which learns from {STAGES[corpus.stage]}"),
        ("Files", f"{len(read) - len(stats.skipped_files):,} ({size / 1e6:,.1f} MB)"),
        ("Read", str(stats)),
        ("Split", f"{len(corpus.train):,} to train on, {len(corpus.held_out):,} held out"),
        ("Tokens", f"{corpus.column('length').sum():,}"),
    ]
    if unread := files.unread(stats.skipped_files):
        lines.append(("Not read", format_paths(unread)))
    if corpus.stage in ("pretrain", "sft") and len(usable):
        rows = corpus.pack(mix_sources(usable, files), seq_len, seed=0)
        lines.append(("Packed", describe_packing(rows)))
    if stats.tools:
        lines.append(("Tools", f"{len(stats.tools):,}: {', '.join(list(stats.tools)[:8])}"))
    findings = {finding: count for finding, count in corpus.findings(seq_len).items() if count or with_zeros}
    for number, (finding, count) in enumerate(findings.items()):
        lines.append(("" if number else "Findings", f"{count:,} {finding}"))
        lines += [("", f"    {example}") for example in stats.examples.get(finding, [])]
    for number, warning in enumerate(corpus.label_warnings()):
        lines.append(("" if number else "Labels", warning))
    return lines


def _histogram(lengths: np.ndarray) -> Table:
    """Return a bar chart. The bins widen geometrically, since a few records are usually far longer than the rest."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, BINS + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    table = Table.grid(Column(justify="right"), Column(justify="right"), "", padding=(0, 2))
    for low, high, count in zip(edges, edges[1:] - 1, counts, strict=False):
        table.add_row(f"{low:,} to {high:,}", f"{count:,}", "█" * int(np.ceil(BAR_WIDTH * count / counts.max())))
    return table


def _decode_record(corpus: Corpus, record: TokenizedRecord, seq_len: int) -> list[Span]:
    """Decode a record from the same token ids and loss mask that training reads."""
    tokenizer, ids = corpus.tokenizer, record.ids
    loss_mask = np.array(list(record.loss_mask)) if corpus.is_chat else np.full(len(ids), TRAINED)
    if corpus.is_chat:
        positions = np.arange(len(ids))
        if corpus.stage == "dpo":  # The rejected reply is stored after the chosen one, but follows the prompt.
            is_rejected = loss_mask & NEGATIVE > 0
            positions[is_rejected] = record.prompt_len + np.arange(is_rejected.sum())
        loss_mask[positions >= seq_len] = TRUNCATED
    spans = []
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # A character's bytes may lie in two runs of tokens.
    for mask, run in groupby(zip(loss_mask.tolist(), ids, strict=True), key=lambda pair: pair[0]):
        span = utf8.decode(b"".join(tokenizer.token_bytes[i] or tokenizer.tokens[i].encode() for _, i in run))
        if len(span) > MAX_SPAN_CHARS:
            span = f"{span[: MAX_SPAN_CHARS // 2]} ... {span[-MAX_SPAN_CHARS // 2 :]}"
        if corpus.stage == "prm" and mask:  # A step's label is on its newline, which would be invisible.
            span = span.replace("\n", "↵\n")
        spans.append((mask, span))
    return spans


def _styled(text: str, mask: int, color: bool) -> Text:
    style, opening, closing = STYLES[mask]
    return Text(printable(text if color else opening + text + closing), style)
