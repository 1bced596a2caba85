import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kindling.base.errors import UserError
from kindling.dataset import corpus as module
from kindling.dataset.corpus import read_corpus
from kindling.dataset.reader import text_sample
from kindling.dataset.settings import SplitSettings
from kindling.formats.lookup import open_tokenizer
from support import exchange, kindling, public_model, real_data, refusal, stories, tokenizer, write_rows


def corpus(folder, *paths, stage="pretrain", **flags):
    return read_corpus(SplitSettings(data_path=tuple(map(str, paths)), **flags), tokenizer(), stage, folder)


def text_of(found):
    return tokenizer().decode(found.train.tokens.ids)


@pytest.fixture
def builds(monkeypatch):
    made, encode = [], module.tokenize
    monkeypatch.setattr(module, "tokenize", lambda *arguments: made.append(1) or encode(*arguments))
    return made


@pytest.mark.parametrize("settled", [3, -1])
def test_the_cache_follows_the_content_even_under_an_old_date(tmp_path, builds, monkeypatch, settled):
    monkeypatch.setattr("kindling.dataset.cache.MIN_FILE_AGE", settled)
    path = tmp_path / "a.txt"
    path.write_text("one fox")
    dated = path.stat()
    assert text_of(corpus(tmp_path, path)) == "one fox"
    path = path.rename("moved.txt")
    assert text_of(corpus(tmp_path, path)) == "one fox"
    assert len(builds) == 1
    path.write_text("two owl")
    os.utime(path, ns=(dated.st_atime_ns, dated.st_mtime_ns))
    assert text_of(corpus(tmp_path, path)) == "two owl"


def test_other_reading_flags_do_not_share_a_cache(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "one", "other": "two"}, 7])
    assert text_of(corpus(tmp_path, path, skip_bad_rows=True)) == "one"
    assert text_of(corpus(tmp_path, path, skip_bad_rows=True, columns="text=other")) == "two"
    with pytest.raises(UserError, match="line 2"):
        corpus(tmp_path, path)


def test_an_interrupted_or_damaged_cache_is_never_used(tmp_path, files, monkeypatch):
    path, encode = files / "text.jsonl", module.tokenize

    def interrupted(*arguments):
        yield next(encode(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "tokenize", interrupted)
        corpus(tmp_path, path)
    assert text_of(corpus(tmp_path, path)) == "".join(stories(60))
    for name in ("ids", "sizes.json"):
        next(tmp_path.glob(f".cache/*/{name}")).write_bytes(b"12")
        assert text_of(corpus(tmp_path, path)) == "".join(stories(60))


def test_runs_that_start_together_build_one_cache(tmp_path, files, builds):
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: text_of(corpus(tmp_path, files / "text.jsonl")), range(4)))
    assert (len(texts), len(builds)) == (1, 1)


def test_the_batch_size_changes_no_token(tmp_path, files, monkeypatch):
    whole = corpus(tmp_path / "a", files / "chats.jsonl", stage="sft").train.tokens
    monkeypatch.setattr("kindling.dataset.tokenizing.BATCH_CHARS", 700)
    grouped = corpus(tmp_path / "b", files / "chats.jsonl", stage="sft").train.tokens
    assert all(np.array_equal(getattr(whole, name), getattr(grouped, name)) for name in ("ids", "loss_mask", "index"))


def test_weights_are_shares_of_the_tokens_and_nothing_is_dropped(tmp_path):
    large, small = (write_rows(tmp_path / f"{n}.jsonl", [{"text": text} for text in stories(n, n)]) for n in (400, 40))
    found = corpus(tmp_path, large, f"{small}:3")
    train, held = found.usable_splits(256)
    assert train["length"][train["source"] == 1].sum() / train["length"].sum() == pytest.approx(0.75, abs=0.01)
    assert set(train.numbers) == set(range(440)) - set(held.numbers)
    assert found.fingerprint != corpus(tmp_path, large, f"{small}:2").fingerprint
    assert "above 0" in refusal("pretrain", data_path=f"{small}:0")
    assert "the limit is 1,000" in refusal("inspect", data_path=[large, f"{small}:9999"])


@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
def test_a_prompt_is_never_on_both_sides_of_the_split(tmp_path, stage):
    spellings = ("What is {}?", "what is {}?", " What  is {}? ")
    rows = [
        {"prompt": ask.format(n), "answer": ask, "chosen": ask, "rejected": "no"}
        for ask in spellings
        for n in range(50)
    ]
    found = corpus(tmp_path, write_rows(tmp_path / "a.jsonl", rows), stage=stage, val_fraction=0.3)
    assert len(found.held_out) > 30
    assert {number % 50 for number in found.train.numbers}.isdisjoint(found.held_out.numbers % 50)


def test_duplicates_and_overlap_are_reported_and_kept(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": exchange(question, "yes")} for question in "aabc"])
    other = write_rows(tmp_path / "b.jsonl", [{"question": question, "answer": "no"} for question in "cd"])
    found = corpus(tmp_path, path, stage="sft", val_path=(str(other),))
    assert (len(found.train), len(found.held_out)) == (4, 2)
    assert {what for what, count in found.findings(64).items() if count == 1} == {
        "duplicated, kept",
        "held out but also in the training data, kept",
    }


def test_a_tokenizers_sample_is_bounded_and_spread_over_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr("kindling.dataset.reader.MAX_SAMPLE_CHARS", 1000)
    path = write_rows(tmp_path / "a.jsonl", [{"text": f"{number:05}"} for number in range(5000)])
    numbers = [int(text) for text in text_sample(SplitSettings(data_path=(str(path),)))]
    assert 100 < len(numbers) <= 200
    assert np.mean(numbers) == pytest.approx(2500, abs=400)


@pytest.mark.parametrize("length", [512, 1024])
def test_alpaca_packs_with_little_padding(tmp_path, length):
    settings = SplitSettings(data_path=(str(real_data("sft/alpaca_en_demo.json")),))
    rows, _ = read_corpus(settings, open_tokenizer(public_model(), tmp_path), "sft", tmp_path).rows(length, seed=0)
    assert rows.batch(range(len(rows))).num_tokens >= 0.97 * len(rows) * length


def test_training_reads_a_table_and_says_what_it_found(tmp_path, pretrained):
    (tmp_path / "faq.csv").write_text(
        "Ask;Tell;Note\n" + "".join(f"q{n};{'a' * (n > 0)};x\n" for n in range(9)) + "broken"
    )
    flags = {"data_path": "faq.csv", "from_weight": pretrained, "columns": "prompt=Ask,response=Tell", "max_steps": 1}
    assert "faq.csv, line 11" in refusal("sft", **flags)
    assert not (tmp_path / "out/full_sft").exists()
    said = kindling("sft", **flags, skip_bad_rows=1).err
    assert "8 of 10 records, as prompt and reply in CSV; fields ask, tell; not used: note" in said
    assert "1 skipped for having no reply; 1 skipped as malformed" in said
