"""Data and base models that other trainers have got wrong, through the commands that a user runs."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from chat_templates import with_template

from kindling.chat.conversation import Assistant
from kindling.dataset.corpus import read_corpus
from kindling.dataset.settings import SplitSettings
from kindling.formats.lookup import open_model
from kindling.model.inference.context import document_prompt
from kindling.model.inference.sampling import Sampling
from kindling.model.loading import load, save
from kindling.text.renderer import Renderer
from kindling.trainer.untrained_tokens import untrained_tokens
from support import ROOT, exchange, kindling, random_model, refusal, save_pth, stories, tokenizer, write_rows

FAULTS = ROOT / "tests" / "dataset" / "faults"
ONE_STEP = {"max_steps": 1, "val_fraction": 0, "max_seq_len": 512}


def save_base(vocabulary, untrained=()):
    """Save a random model whose output rows for these tokens nearly equal another, as pretraining leaves them."""
    model = replace(random_model(vocab_size=len(vocabulary) + 1), tokenizer=vocabulary)
    with torch.no_grad():
        for token in untrained:
            model.backbone.head[vocabulary.tokens.index(token)] = model.backbone.head[-1] + 1e-4
    Path("base").mkdir()
    save(model, Path("base"))
    return "base"


def spelled(vocabulary, ids):
    return b"".join(vocabulary.token_bytes[token] or vocabulary.tokens[token].encode() for token in ids).decode()


def first_record(name, vocabulary, stage="sft"):
    """Return the corpus of a file, the text of its first record, and that record's trained text."""
    corpus = read_corpus(SplitSettings(data_path=(str(FAULTS / name),), val_fraction=0), vocabulary, stage, Path("out"))
    assert not corpus.stats.skipped
    tokens = corpus.train.tokens
    ids, mask = (values[: corpus.train["length"][0]] for values in (tokens.ids, tokens.loss_mask))
    return corpus, spelled(vocabulary, ids), spelled(vocabulary, ids[mask > 0])


@pytest.mark.parametrize(
    ("command", "untrained", "end"),
    [("lora", ["<|im_end|>"], "<|endoftext|>"), ("lora", [], "<|im_end|>"), ("sft", ["<|im_end|>"], "<|im_end|>")],
)
def test_lora_ends_turns_with_a_token_that_the_base_can_write(command, untrained, end):
    base = save_base(tokenizer(), untrained)
    said = kindling(command, from_weight=base, data_path=FAULTS / "never-stops.jsonl", save_weight="tuned", **ONE_STEP)
    assert ("turns end with <|endoftext|> instead" in said.err) == (end == "<|endoftext|>")
    saved = open_model("tuned", Path("out")).tokenizer
    ((ids, mask),) = Renderer(saved).examples(exchange("Where?", "Here."))
    assert (saved.tokens[ids[-1]], mask[-1], saved.roles["eos_token"]) == (end, True, end)


def test_lora_is_refused_where_no_end_token_could_be_learned():
    base = save_base(tokenizer(), ["<|im_end|>", "<|endoftext|>"])
    assert "would not stop" in refusal("lora", from_weight=base, data_path=FAULTS / "never-stops.jsonl")


def test_a_new_row_that_is_the_mean_of_the_others_is_untrained():
    saved = open_model(save_base(tokenizer()), Path("out"))
    head = saved.weights["model.embed_tokens.weight"].clone()
    head[2] = head.mean(0)
    assert untrained_tokens(replace(saved, weights={"model.embed_tokens.weight": head}), [0, 1, 2, 300]) == [2]


@pytest.mark.parametrize(("data", "warns"), [("think.jsonl", True), ("never-stops.jsonl", False)])
def test_lora_warns_if_the_data_needs_another_untrained_token(data, warns):
    said = kindling("lora", from_weight=save_base(tokenizer(), ["<think>"]), data_path=FAULTS / data, **ONE_STEP)
    assert ("never learned to write <think>," in said.err) == warns
    assert load("lora").lineage.thinks == warns


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3"])
def test_reasoning_is_trained_in_a_thinking_models_own_template_and_it_chats_on(name):
    corpus, _, trained = first_record("think.jsonl", with_template(name))
    assert corpus.tokenizer.template == with_template(name).template
    assert "I last saw it on Monday.\n</think>\n\nThe red kettle is in the shed.<" in trained

    assistant = Assistant(load(save_base(with_template(name))), Sampling(max_new_tokens=4, seed=0))
    (first,) = assistant.answer_all([exchange("Where?")])
    (second,) = assistant.answer_all([[*exchange("Where?"), *first.messages, *exchange("Why?")]])
    assert "Why?" in with_template(name).decode(second.completion.prompt)


def test_preference_transcripts_are_trained_in_qwen3s_template():
    path = shutil.copy(FAULTS / "transcripts.jsonl", "pairs.jsonl")
    settings = SplitSettings(data_path=(path,), val_fraction=0)
    own, qwen = (read_corpus(settings, each, "dpo", Path("out")) for each in (tokenizer(), with_template("qwen3")))
    assert qwen.tokenizer.template == with_template("qwen3").template
    assert len(qwen.train) == len(own.train) >= 4


def test_parallel_calls_are_trained_in_llamas_own_tokens(caplog):
    _, text, trained = first_record("parallel-calls.jsonl", with_template("llama3_2"))
    assert "drops the parallel tool calls" in caplog.text
    assert text.startswith("<s><|start_header_id|>system<|end_header_id|>")
    assert "<|im_" not in text
    assert trained.count('<tool_call>\n{"name": "find"') == 2
    assert trained.endswith("</tool_call><|eot_id|>Shed, and hall.<|eot_id|>")


def test_a_minimind_model_has_its_bos_and_eos_around_each_document():
    save_pth(Path("out/pretrain_32.pth"))
    Path("model").mkdir()
    roles = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    replace(tokenizer(), roles=roles).save(Path("model"))
    data = write_rows(Path("text.jsonl"), [{"text": text} for text in stories(4)])
    kindling("pretrain", from_weight="pretrain_32.pth", data_path=data, save_weight="more", **ONE_STEP)

    for model in map(load, ("pretrain_32.pth", "more")):
        assert spelled(model.tokenizer, document_prompt(model, "Once")) == "<|im_start|>Once"
        corpus = read_corpus(SplitSettings(data_path=(str(data),)), model.tokenizer, "pretrain", Path("out"))
        text = spelled(model.tokenizer, corpus.train.tokens.ids)
        assert text == "".join(f"<|im_start|>{story}<|im_end|>" for story in stories(4))
