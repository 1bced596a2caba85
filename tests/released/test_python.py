"""What the user pages of version 0.1.0 show of the Python API keeps working. Everything else may change."""

import inspect

import pytest

import kindling.chat
import kindling.model
from kindling.app import api
from kindling.model import LanguageModel, Sampling
from kindling.trainer.planning.presets import PRESETS
from support import exchange, read_run


def released_sampling(*, max_new_tokens=512, temperature=0.7, top_k=0, top_p=0.9, repetition_penalty=1.0, seed=None):
    """This has the parameters of the released `Sampling`, which are too many for a line of the table below."""


# Each lambda has the parameters of the released function or class.
SIGNATURES = {
    api: {
        "chat": lambda model, messages, functions=(), **settings: None,
        "export": lambda model, **settings: None,
        "generate": lambda model, text, **sampling: None,
        "load": lambda model, **settings: None,
        "train": lambda stage, **settings: None,
    },
    kindling.model: {
        "Sampling": released_sampling,
        "generate": lambda model, prompts, sampling: None,
        "load": lambda reference, device="auto", dtype="auto", save_dir="out": None,
    },
    kindling.chat: {"safe_math_eval": lambda expression: None},
}


def broken_parameters(released, function):
    """Return the parameters that a caller could no longer pass or leave out as before."""
    before, now = inspect.signature(released).parameters, inspect.signature(function).parameters
    places = [name for name, found in now.items() if found.kind is found.POSITIONAL_OR_KEYWORD]
    keywords = [name for name, found in now.items() if found.kind is found.KEYWORD_ONLY]
    broken = {name for name in (*places, *keywords) if name not in before and now[name].default is now[name].empty}
    for place, (name, old) in enumerate(before.items()):
        if old.kind is old.VAR_KEYWORD:
            continue  # The keywords are tested one by one, beside the flags.
        is_passable = name in (places + keywords if old.kind is old.KEYWORD_ONLY else places[place : place + 1])
        if not is_passable or old.default not in (old.empty, now[name].default):
            broken.add(name)
    return broken


@pytest.fixture
def model(tuned):
    return api.load(tuned)


@pytest.mark.parametrize("module", SIGNATURES, ids=lambda module: module.__name__)
def test_every_public_name_keeps_its_parameters(module):
    assert set(SIGNATURES[module]) <= set(module.__all__)
    for name, released in SIGNATURES[module].items():
        assert not broken_parameters(released, getattr(module, name)), name


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda model, text, seed=0, added=None: None, set()),
        (lambda model, prompt, seed=0: None, {"text", "prompt"}),
        (lambda text, model, seed=0: None, {"text", "model"}),
        (lambda model, text, *, seed=0: None, {"seed"}),
        (lambda model, text, seed=1: None, {"seed"}),
        (lambda model, text, seed=0, *, added: None, {"added"}),
    ],
)
def test_a_changed_signature_would_be_noticed(changed, broken):
    assert broken_parameters(lambda model, text, seed=0: None, changed) == broken


def test_a_mistake_raises_user_error():
    assert "UserError" in api.__all__
    with pytest.raises(api.UserError, match="absent"):
        kindling.model.load("absent")
    with pytest.raises(api.UserError, match="temperature"):
        Sampling(temperature=-1)


def test_the_calculator_returns_a_number_or_raises_value_error():
    assert kindling.chat.safe_math_eval("6 * 7") == 42
    with pytest.raises(ValueError, match="zero"):
        kindling.chat.safe_math_eval("1 / 0")


def test_both_loaders_give_a_language_model(model, tuned):
    assert isinstance(model, LanguageModel)
    assert isinstance(kindling.model.load(tuned), LanguageModel)


def test_token_ids_go_in_and_a_completion_has_ids_and_text(model):
    prompts = [model.tokenizer.encode(text) for text in ("Once upon", "The fox")]
    first, second = kindling.model.generate(model, prompts, Sampling(max_new_tokens=4, temperature=0))
    assert 0 < len(second.ids) <= 4
    assert first.text == model.tokenizer.decode(first.ids)
    assert first.text == api.generate(model, "Once upon", max_new_tokens=4, temperature=0)


def test_a_reply_has_its_text_all_messages_and_whether_it_finished(model):
    reply = api.chat(model, "Hello", max_new_tokens=3, temperature=0)
    assert isinstance(reply, api.Reply)
    assert reply.messages == exchange("Hello", reply.text)
    assert isinstance(reply.finished, bool)


def test_train_returns_a_folder_with_a_run_json_and_load_takes_its_adapter(tuned, files, tmp_path):
    folder = api.train("lora", from_weight=tuned, data_path=files / "chats.jsonl", max_steps=1, val_fraction=0.2)
    assert folder == (tmp_path / "out/lora").resolve()
    assert "val_loss" in read_run(folder)["after"]
    assert isinstance(api.load(tuned, lora_weight=folder), LanguageModel)


def test_the_presets_are_found_by_name():
    assert "26m" in PRESETS


def test_export_returns_the_path_that_it_wrote(tuned):
    assert api.export(tuned, verify=False).read_bytes().startswith(b"GGUF")
    assert (api.export(tuned, format="transformers") / "config.json").is_file()
