"""Train a tokenizer on the user's text."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from ..base.extras import installed_versions
from ..base.settings import Settings
from ..base.wording import quoted
from ..dataset.cache import Cache
from ..dataset.reader import text_sample
from ..dataset.settings import DataSettings
from ..dataset.starter import starter_chats, starter_text
from ..formats.lineage import Lineage
from ..formats.run import Run
from ..text.template import CHATML
from ..text.tokenizer import Tokenizer
from ..text.vocabulary import train_bpe, train_sentencepiece
from .planning.presets import VOCAB_SIZE
from .run.folder import NO_RECIPE, RecipeStep, RunFolder
from .settings import OutputSettings, VocabularySettings

log = logging.getLogger(__name__)

STARTER_VOCAB_SIZE = 1536


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(Settings):
    data: DataSettings = DataSettings()
    vocabulary: VocabularySettings = VocabularySettings()
    output: OutputSettings = OutputSettings(save_weight="tokenizer")


def train_tokenizer(settings: TokenizerSettings, recipe: RecipeStep = NO_RECIPE) -> Path:
    """Train a tokenizer, save it in its own run folder, and return that folder."""
    uses_starter_data = not settings.data.data_path
    with RunFolder(settings.output, recipe.remade) as folder:
        folder.check_not_read(settings.data.data_path)
        folder.check_replaceable()
        if uses_starter_data:
            log.info("No --data_path: using the generated starter data.")
        tokenizer = learn_tokenizer(settings)
        run = Run("tokenizer", "training", Lineage(starter=uses_starter_data), settings.flat(), installed_versions())
        run.recipe = recipe.provenance
        work_folder = folder.begin(run)
        tokenizer.save(work_folder)
        replace(run, status="finished").write(work_folder)
        folder.commit()
    log.info(f"Saved {folder.path}. Use it with: kindling pretrain --tokenizer {quoted(folder.path)}")
    return folder.path


def learn_tokenizer(settings: TokenizerSettings, record_type: str | None = None, quiet: bool = False) -> Tokenizer:
    """Return a tokenizer trained on the data. It is cached, so that a second run on the same data starts at once.

    A caller that reads the data again asks for `quiet`, so that what is left out is reported only once.
    """
    data, vocabulary, root = settings.data, settings.vocabulary, settings.output.root
    if not data.data_path:
        record_type = None
        data = replace(data, data_path=(str(starter_text(root)), str(starter_chats(root))))
        vocabulary = replace(vocabulary, vocab_size=vocabulary.vocab_size or STARTER_VOCAB_SIZE)
    key = ("tokenizer", record_type, data.reading, vocabulary.vocab_size, vocabulary.tokenizer_type, CHATML)

    def build(folder: Path) -> None:
        _train(text_sample(data, record_type, quiet), vocabulary).save(folder)

    return Tokenizer.load(Cache(root / ".cache").get_or_build(data.files(), key, build))


def _train(texts: list[str], settings: VocabularySettings) -> Tokenizer:
    # A token has to be seen a few hundred times to be learned, so little text gets a small vocabulary.
    vocab_size = settings.vocab_size or min(VOCAB_SIZE, 256 * max(2, sum(map(len, texts)) // 100_000))
    kind = settings.tokenizer_type or "bpe"
    tokenizer = train_bpe(texts, vocab_size) if kind == "bpe" else train_sentencepiece(texts, vocab_size)
    if settings.vocab_size and len(tokenizer) < vocab_size:
        log.warning(f"This text has only {len(tokenizer):,} tokens to learn, fewer than --vocab_size {vocab_size}.")
    sample = texts[:: len(texts) // 200 + 1]
    num_bytes = sum(len(text.encode()) for text in sample)
    num_tokens = sum(map(len, tokenizer.encode_batch(sample)))
    log.info(f"Tokenizer: {kind}, {len(tokenizer):,} tokens, {num_bytes / max(1, num_tokens):.2f} bytes per token")
    return tokenizer
