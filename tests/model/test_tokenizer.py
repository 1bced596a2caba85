import json

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GenerationConfig

from kindling.text.tokenizer import Tokenizer
from support import AWKWARD, stories, tokenizer

KINDS = pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])


@KINDS
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.sampled_from(AWKWARD))
def test_any_text_survives_encoding(kind, text):
    assert tokenizer(kind).decode(tokenizer(kind).encode(text)) == text


@KINDS
def test_transformers_gives_the_same_ids(kind, tmp_path):
    tokenizer(kind).save(tmp_path)
    stock, reloaded = AutoTokenizer.from_pretrained(tmp_path), Tokenizer.load(tmp_path)
    for text in [*AWKWARD, *stories(5, seed=9), "<think>\nhm\n</think>"]:
        assert stock.encode(text) == reloaded.encode(text) == tokenizer(kind).encode(text)


def test_sentencepiece_itself_gives_the_same_ids():
    ours = tokenizer("sentencepiece")
    original = sentencepiece.SentencePieceProcessor(model_proto=ours.sentencepiece)
    for text in [*AWKWARD, *stories(50, seed=9)]:
        assert ours.encode(text) == original.encode(text)


@KINDS
def test_each_digit_and_each_tag_is_one_token(kind):
    assert [len(tokenizer(kind).encode(text)) for text in ("1234567", "<think>", "</tool_call>")] == [7, 1, 1]


def edit_json(path, **changes):
    fields = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(fields | changes), encoding="utf-8")


def test_end_tokens_and_added_tokens_that_only_the_configs_name_are_read_and_saved(tmp_path):
    tokenizer().save(tmp_path)
    added = {"512": {"content": "<|done|>", "special": True}, "513": {"content": "<aside>", "special": False}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[512, tokenizer().role_id("eos")])
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("a<aside>b")
    (tmp_path / "saved").mkdir()
    Tokenizer.load(tmp_path).save(tmp_path / "saved")

    assert 513 in expected
    for folder in (tmp_path, tmp_path / "saved"):
        assert 512 in Tokenizer.load(folder).stop_ids
        assert 512 in GenerationConfig.from_pretrained(folder).eos_token_id
        assert Tokenizer.load(folder).encode("a<aside>b") == expected
        assert AutoTokenizer.from_pretrained(folder).encode("a<aside>b") == expected


OTHER_KINDS = {
    "unigram": (models.Unigram, pre_tokenizers.Metaspace, trainers.UnigramTrainer, {}),
    "wordpiece": (models.WordPiece, pre_tokenizers.BertPreTokenizer, trainers.WordPieceTrainer, {}),
    "word level": (models.WordLevel, pre_tokenizers.Whitespace, trainers.WordLevelTrainer, {}),
    "bpe of words": (models.BPE, pre_tokenizers.Whitespace, trainers.BpeTrainer, {"end_of_word_suffix": "</w>"}),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_every_other_kind_of_tokenizer_loads_and_decodes(kind, tmp_path):
    model, pre_tokenizer, trainer, options = OTHER_KINDS[kind]
    text = "the lantern is in the attic"
    backend = Backend(model())
    backend.pre_tokenizer = pre_tokenizer()
    backend.train_from_iterator([text], trainer(vocab_size=26, special_tokens=["[UNK]", "[SEP]"], **options))
    backend.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", sep_token="[SEP]", tokenizer_class="PreTrainedTokenizerFast")

    ours = Tokenizer.load(tmp_path)
    assert ours.encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ours.decode([*ours.encode(text), *ours.stop_ids]).strip() == text
