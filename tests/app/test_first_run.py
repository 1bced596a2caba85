import io

from kindling.model.runner import ModelRunner
from support import TINY, interrupted, kindling, read_run, refusal, stories


def test_a_bare_sft_first_builds_what_it_starts_from(files, tmp_path, little_starter_data):
    said = kindling("sft", hidden_size=16, num_hidden_layers=1, max_steps=2).err
    assert "There is no pretrain model yet" in said
    assert "generated starter data" in said
    assert [stage["stage"] for stage in read_run(tmp_path / "out/full_sft")["lineage"]["stages"]] == ["pretrain", "sft"]

    said = kindling("sft", data_path=files / "chats.jsonl", max_steps=1).err
    assert "will be replaced" in said
    assert "is a toy" in said
    assert "--overwrite" in refusal("sft", max_steps=1)


def test_a_bare_sft_that_was_stopped_while_building_its_start_goes_on(monkeypatch, little_starter_data):
    flags = {"hidden_size": 16, "num_hidden_layers": 1, "max_steps": 2}
    assert interrupted(monkeypatch, "sft", 3, **flags).status == 130
    assert "Resuming from step 3" in kindling("sft", **flags, from_resume=1).err


def test_own_data_with_no_model_to_start_from_lists_the_choices(files):
    message = refusal("sft", data_path=files / "chats.jsonl")
    assert all(choice in message for choice in ("SmolLM2", "kindling pretrain", "--from_weight none"))


def test_the_quickstart_warns_about_too_little_text_and_still_ends_in_a_chat(tmp_path, little_starter_data):
    (tmp_path / "mine.txt").write_text("\n\n".join(stories(100)))
    outcome = kindling("quickstart", data_path="mine.txt", minutes=0.02, save_dir="my models")
    assert "too little to learn a language from" in outcome.err
    assert "chat --save_dir 'my models'" in outcome.out
    assert "again with --minutes 0.06 --overwrite 1" in outcome.out
    assert read_run(tmp_path / "my models/pretrain")["settings"]["data_path"][0].endswith("mine.txt")
    assert (tmp_path / "my models/quickstart.gguf").read_bytes().startswith(b"GGUF")
    assert "--overwrite" in refusal("quickstart", save_dir="my models")


def test_a_tokenizer_stage_feeds_pretraining(files, tmp_path):
    kindling("tokenizer", data_path=files / "text.jsonl", tokenizer_type="sentencepiece", vocab_size=400)
    kindling("pretrain", **TINY, data_path=files / "text.jsonl", tokenizer="tokenizer", max_steps=1)
    stage, model = ((tmp_path / "out" / name / "tokenizer.model").read_bytes() for name in ("tokenizer", "pretrain"))
    assert stage == model


def test_the_terminal_chat_remembers_until_reset(tuned, monkeypatch):
    from kindling.text.renderer import Renderer

    prompt, turns = Renderer.prompt, []
    monkeypatch.setattr(Renderer, "prompt", lambda self, *args: turns.append(len(args[0])) or prompt(self, *args))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n/reset\nthree\n/exit\nfour\n"))
    kindling("chat", load_from=tuned, max_new_tokens=4)
    assert turns == [1, 3, 1]


def test_the_terminal_reads_each_turn_once_unless_the_prefix_cache_is_off(parrot, monkeypatch):
    prefill, starts = ModelRunner.prefill, []
    monkeypatch.setattr(ModelRunner, "prefill", lambda self, *args: starts.extend(args[2]) or prefill(self, *args))
    replies = []
    for megabytes in (1, 0):
        monkeypatch.setattr("sys.stdin", io.StringIO("ping\ndragon\n"))
        replies.append(kindling("chat", load_from=parrot, prefix_cache_mb=megabytes, temperature=0).out)
    assert [start > 0 for start in starts] == [False, True, False, False]
    assert replies[0] == replies[1]


def test_a_pretrained_model_continues_text(pretrained):
    outcome = kindling("chat", load_from=pretrained, prompt="Once upon", max_new_tokens=8, temperature=0)
    assert "continues your text" in outcome.err
    assert outcome.out.strip()
    assert "--system cannot apply" in refusal("chat", load_from=pretrained, prompt="a", system="b")


def test_yarn_lets_a_longer_prompt_in(tuned):
    flags = {"load_from": tuned, "max_new_tokens": 1, "inference_rope_scaling": 1}
    kindling("chat", **flags, prompt="7" * 900)
    assert "context is 1024 tokens" in refusal("chat", **flags, prompt="7" * 1100)
