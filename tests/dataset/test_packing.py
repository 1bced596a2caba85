import re
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
from chat_templates import with_template
from hypothesis import given
from hypothesis import strategies as st

from kindling.base.errors import UserError
from kindling.dataset.corpus import read_corpus
from kindling.dataset.packing import ChatRows, best_fit
from kindling.dataset.settings import SplitSettings
from kindling.dataset.split import held_out_mask
from kindling.device.kernels.cross_entropy import IGNORED
from kindling.text.dialect import ANSWER, QUESTION, RESULT, TOOLS, calling
from support import exchange, stories, tokenizer, write_rows


def corpus(folder, rows, chats=True, kind="bpe", stage="sft", template=None):
    settings = SplitSettings(data_path=(str(write_rows(folder / "data.jsonl", rows)),), val_fraction=0)
    return read_corpus(
        settings, with_template(template) if template else tokenizer(kind), stage if chats else "pretrain", folder
    )


def everything(rows):
    return rows.batch(range(len(rows)))


def test_a_packed_batch_labels_replies_and_their_ends_and_nothing_else(tmp_path):
    chats = [exchange(f"question {n}", f"reply {n}", "again" * (n + 1), f"more {n}") for n in range(9)]
    batch = everything(corpus(tmp_path, [{"messages": chat} for chat in chats]).rows(200, seed=0)[0])
    assert batch.sequence_ids.max() > 1
    labelled = batch.labels[batch.labels != IGNORED].tolist()
    text = "".join("|" if token == tokenizer().stop_ids[0] else tokenizer().decode([token]) for token in labelled)
    assert sorted(text.split("|")[:-1]) == sorted(turn["content"] for chat in chats for turn in chat[1::2])
    assert ((batch.labels[:, :-1] == batch.input_ids[:, 1:]) | (batch.labels[:, :-1] == IGNORED)).all()


def test_every_token_of_plain_text_is_a_label_exactly_once(tmp_path):
    texts = stories(7)
    rows, _ = corpus(tmp_path, [{"text": text} for text in texts], chats=False).rows(50, seed=0)
    batch = everything(rows)
    expected = [token for text in texts for token in (*tokenizer().encode(text), tokenizer().end_of_text)]
    assert batch.labels[batch.labels != IGNORED].tolist() == expected
    assert batch.num_tokens == rows.tokens == len(expected)


def test_long_chats_are_cut_or_skipped_and_counted(tmp_path):
    chats = [exchange(f"q{n}", "long " * 99) for n in range(20)] + [exchange("long " * 99, "a"), exchange("no reply")]
    data = corpus(tmp_path, [{"messages": chat} for chat in chats])
    batch = everything(data.rows(32, seed=0)[0])
    assert {what: count for what, count in data.findings(32).items() if count} == {
        "truncated at --max_seq_len 32": 20,
        "skipped because the prompt fills --max_seq_len 32": 1,
        "skipped for having no reply": 1,
        "tokens of replies lost to --max_seq_len 32": data.train.tokens.loss_mask.sum()
        - (batch.labels != IGNORED).sum(),
    }
    assert batch.num_tokens == 20 * 32
    assert (batch.labels != IGNORED).any(dim=1).all()


def trained_ids(part):
    return [token for record in part.records() for token in compress(record.ids, record.loss_mask)]


@pytest.mark.parametrize("template", [None, "qwen3", "llama3_1", "gemma3", "glm4moe", "phi3", "smolvlm"])
def test_every_reply_of_a_long_chat_is_trained_once_after_the_system_prompt_and_its_question(template, tmp_path):
    chat = [{"role": "system", "content": "Be a fox."}, *exchange(*(f"{kind}{n}." for n in range(30) for kind in "QA"))]
    data = corpus(tmp_path, [{"messages": chat}, {"messages": chat[:3]}], template=template)
    seq_len = int(data.train["prompt_len"].min()) + 120
    rows, _ = data.rows(seq_len, seed=0)
    assert trained_ids(rows.part) == trained_ids(data.train)
    assert rows.part["length"].max() <= seq_len < data.train["length"].max()
    for record in rows.part.records():
        text = data.tokenizer.decode(record.ids)
        said = re.findall(r"([QA])(\d+)\.", text)
        assert "Be a fox." in text
        assert said == [(kind, number) for _, number in said[::2] for kind in "QA"]
    found = {what.split(" --")[0]: count for what, count in data.findings(seq_len).items() if count}
    assert found.keys() - {"duplicated, kept"} == {"cut between turns into windows of"}
    for packed in (rows, ChatRows(rows.part, seq_len, 0, rows.part.common_prefix_len())):
        labels = everything(packed).labels
        assert sorted(labels[labels != IGNORED].tolist()) == sorted(trained_ids(data.train))


def test_no_window_begins_with_a_tools_result_and_a_turn_that_is_too_long_loses_only_its_own_end(tmp_path):
    chat = [message for _ in range(12) for message in (QUESTION, calling(1), RESULT, ANSWER)]
    chat[11] = {"role": "assistant", "content": "long " * 999}
    data = corpus(tmp_path, [{"messages": chat, "tools": TOOLS}])
    seq_len = int(data.train["prompt_len"][0]) + 333
    rows, _ = data.rows(seq_len, seed=0)
    texts = [tokenizer().decode(record.ids) for record in rows.part.records()]
    assert all(text.count("probe_question") == text.count("probe_result") for text in texts)
    lost = len(trained_ids(data.train)) - (everything(rows).labels != IGNORED).sum()
    assert data.findings(seq_len)[f"tokens of replies lost to --max_seq_len {seq_len}"] == lost > 0
    assert (rows.part["length"] > seq_len).sum() == 1 < len(texts)


def test_pairs_that_the_cut_makes_identical_are_skipped(tmp_path):
    alike = [{"prompt": f"{n}?", "chosen": "long " * 99 + "yes", "rejected": "long " * 99 + "no"} for n in range(3)]
    other = {"prompt": "Well?", "chosen": "yes " + "long " * 99, "rejected": "no " + "long " * 99}
    data = corpus(tmp_path, [*alike, other], stage="dpo")
    assert [data.usable_splits(seq_len)[0].numbers.tolist() for seq_len in (64, 999)] == [[3], [0, 1, 2, 3]]
    assert data.findings(64)["skipped because both replies are the same up to --max_seq_len 64"] == 3
    with pytest.raises(UserError, match="up to --max_seq_len 64, the chosen reply is the same"):
        corpus(tmp_path, alike, stage="dpo").usable_splits(64)


def test_a_run_of_the_first_release_keeps_the_rows_that_it_began_with(tmp_path):
    data = corpus(tmp_path, [{"messages": exchange(*["word"] * 60)}])
    assert len(replace(data, data_version=1).rows(64, seed=0)[0]) == 1 < len(data.rows(64, seed=0)[0])


def test_data_without_a_trainable_token_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"No trainable token.*--max_seq_len 16"):
        corpus(tmp_path, [{"messages": exchange("long " * 99, "a")}]).rows(16, seed=0)
    with pytest.raises(UserError, match="no trainable token"):
        corpus(tmp_path, [{"messages": exchange("Anyone there?")}])


@given(st.lists(st.integers(1, 20)))
def test_best_fit_places_each_item_once_and_overfills_no_row(lengths):
    filled = np.bincount(np.array(best_fit(lengths, 20), int), weights=lengths)
    assert sum(filled) == sum(lengths)
    assert all(size <= 20 for size in filled)
    assert sum(size <= 10 for size in filled) <= 1


def test_the_split_is_spread_over_the_input_and_keeps_a_prompt_on_one_side():
    prompts = np.tile(np.random.default_rng(0).integers(-(2**62), 2**62, 2000), 2)
    held = held_out_mask(prompts, np.full(4000, 10), None)
    assert held.sum() == 200
    assert not np.isin(prompts[held], prompts[~held]).any()
    assert all(part.any() for part in held.reshape(20, -1))


def test_the_cache_follows_content_and_tokenizer(tmp_path):
    def caches():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob(".cache/*/ids")}

    corpus(tmp_path, [{"text": "one"}], chats=False)
    first = caches()
    corpus(tmp_path, [{"text": "one"}], chats=False)
    assert caches() == first
    changed = corpus(tmp_path, [{"text": "two"}], chats=False)
    assert tokenizer().decode(changed.train.tokens.ids) == "two"
    corpus(tmp_path, [{"text": "two"}], chats=False, kind="sentencepiece")
    assert len(caches()) == 3
