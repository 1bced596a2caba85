"""`kindling inspect`: show what a model would be trained on in these files, and what would be left out."""

import json
import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ....base.errors import UserError
from ....base.settings import Settings, setting
from ....dataset.corpus import Corpus, read_corpus
from ....dataset.reader import Reader, detect_stage
from ....dataset.records import STAGES, Passage
from ....dataset.settings import SplitSettings
from ....dataset.starter import starter_chats
from ....formats.lookup import open_model, open_tokenizer
from ....text.messages import excerpt
from ....trainer.tokenizer import TokenizerSettings, learn_tokenizer
from .view import show_corpus

log = logging.getLogger(__name__)

NOT_WITH_JSON = ("load_from", "tokenizer", "max_seq_len", "rows", "val_path", "val_fraction")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(Settings):
    ALIASES = {"load_from": "from_weight"}

    stage: str | None = setting(
        None, "the stage to read the data for; by default it is detected", choices=tuple(STAGES)
    )
    json: bool = setting(False, "print each parsed record as one line of JSON")
    load_from: str | None = setting(None, "the model whose tokenizer, chat template and system prompt to use")
    tokenizer: str | None = setting(None, "a tokenizer to use; with neither, one is trained on the data")
    save_dir: str = setting("out", "the folder in which to look for a model given by name")
    max_seq_len: int | None = setting(
        None, "the sequence length in tokens; by default what training would choose", least=2
    )
    rows: int = setting(3, "how many records to show", least=0)
    data: SplitSettings = SplitSettings()


def inspect(settings: InspectSettings) -> None:
    given = settings.given()
    for name in NOT_WITH_JSON:
        if settings.json and name in given:
            raise UserError(f"--json prints every record as text, so --{name} does not apply. Leave one of them out.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if not settings.data.data_path:
            log.info("No --data_path: showing the generated starter conversations.")
            settings = settings.updated(data_path=(str(starter_chats(Path(scratch))),))
        stage = settings.stage or detect_stage(settings.data)
        if settings.json:
            _print_records(Reader(settings.data.files(), settings.data, stage))
            return
        if stage == "choice":
            raise UserError(
                "This is multiple-choice data. Add --stage sft to see it as for training, or --json for evaluation."
            )
        corpus = open_corpus(settings, stage, Path(scratch))
        show_corpus(corpus, settings.max_seq_len or corpus.default_seq_len(), settings.rows)


def open_corpus(settings: InspectSettings, stage: str, scratch: Path) -> Corpus:
    """Read and tokenize the data as training would, with the token cache in `scratch`."""
    root = Path(settings.save_dir).expanduser()
    model = open_model(settings.load_from, root, settings.tokenizer) if settings.load_from else None
    if model and model.lineage.system and settings.data.system is None and stage != "pretrain":
        log.info(f"System prompt, as {settings.load_from} remembers it: {excerpt(model.lineage.system)}")
        settings = settings.updated(system=model.lineage.system)
    if model:
        tokenizer = model.tokenizer
    elif settings.tokenizer:
        tokenizer = open_tokenizer(settings.tokenizer, root)
    else:
        log.info("Using a tokenizer trained on this data. For a model's own, give --load_from.")
        tokenizer = learn_tokenizer(settings.convert(TokenizerSettings, save_dir=str(scratch)), stage, quiet=True)
    return read_corpus(settings.data, tokenizer, stage, scratch)


def _print_records(reader: Reader) -> None:
    """Print each record as a line of JSON, in ASCII so that any console can show it."""
    for record, _, _ in reader:
        if isinstance(record, Passage):  # A document is written a passage at a time, so it may be of any size.
            opening = '{"text": "' if record.first else ""
            closing = '"}\n' if record.last else ""
            sys.stdout.write(opening + json.dumps(record.text)[1:-1] + closing)
        else:
            fields = vars(record).items()
            print(
                json.dumps(
                    {name: value for name, value in fields if value or name not in ("tools", "rewords", "columns")}
                )
            )
    reader.stats.log_summary(reader.files, {})
    for reason, count in reader.stats.skipped.items():
        log.warning(f"{count:,} {reason}, the first at {reader.stats.examples[reason][0]}")
