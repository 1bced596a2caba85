import math

import pytest
import torch

from kindling.dataset.corpus import read_corpus
from kindling.dataset.settings import SplitSettings
from kindling.eval.likelihood import likelihood_metrics, record_totals
from kindling.model.language_model import LanguageModel
from kindling.model.transformer import new_model
from kindling.text.vocabulary import MIN_VOCAB_SIZE, train_bpe
from support import CPU, config, write_rows


def test_a_uniform_byte_model_costs_8_bits_per_byte(tmp_path):
    single_bytes = train_bpe(["a"], MIN_VOCAB_SIZE)
    assert sum(len(single_bytes.token_bytes[token]) for token in single_bytes.encode("añ🦉")) == 7
    transformer = new_model(config(vocab_size=len(single_bytes), tie_word_embeddings=False), seed=0)
    with torch.no_grad():  # Every position gives the same hidden state, and the head rules out all but the bytes.
        for name, weight in transformer.named_parameters():
            weight.fill_(name in ("embed_tokens.weight", "norm.weight"))
        transformer.head[: MIN_VOCAB_SIZE - 256] = -1
    settings = SplitSettings(data_path=(str(write_rows(tmp_path / "a.jsonl", [{"text": "añ🦉"}])),))
    rows, _ = read_corpus(settings, single_bytes, "pretrain", tmp_path).rows(5, seed=0)
    measures = likelihood_metrics(record_totals(LanguageModel(transformer, single_bytes, CPU), rows, batch_size=1))
    assert measures["val_bpb"] == pytest.approx(8.0)
    assert measures["val_loss"] == pytest.approx(math.log(256) + 32 / 8, rel=1e-4)  # The end of the text counts here.
