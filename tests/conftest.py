import os

import pytest
from hypothesis import settings

from kindling.device.runtime import present_devices
from parrot import train_parrot
from stand_in_hub import StandInHub
from support import TINY, exchange, kindling, need, stories, tokenizer, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def on_the_cpu_in_an_empty_folder(tmp_path, monkeypatch):
    """Results are exact on a CPU, and a default `out` folder must not be the developer's own."""
    monkeypatch.setenv("KINDLING_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def little_starter_data(monkeypatch):
    monkeypatch.setattr("kindling.dataset.starter.DOCUMENTS", 200)
    monkeypatch.setattr("kindling.dataset.starter.CONVERSATIONS", 100)
    monkeypatch.setattr("kindling.dataset.starter.PAIRS", 100)
    monkeypatch.setattr("kindling.dataset.starter.SOLUTIONS", 100)
    monkeypatch.setattr("kindling.app.quickstart.QUIZ_SIZE", 2)


@pytest.fixture
def gpu():
    """The one place that decides about hardware. Tests that take it carry the `gpu` marker."""
    best = present_devices()[0]
    need(best != "cpu", "an accelerator")
    return best


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with text.jsonl, chats.jsonl and a tokenizer."""
    folder = tmp_path_factory.mktemp("files")
    write_rows(folder / "text.jsonl", [{"text": text} for text in stories(60)])
    chats = [exchange(" ".join(text.split()[:5]), " ".join(text.split()[5:14])) for text in stories(80, seed=1)]
    write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    tokenizer().save(folder / "tokenizer")
    return folder


@pytest.fixture(scope="session")
def pretraining(files):
    """The flags of a quick pretraining run."""
    return TINY | {"data_path": files / "text.jsonl", "tokenizer": files / "tokenizer", "device": "cpu"}


@pytest.fixture(scope="session")
def pretrained(pretraining, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kindling("pretrain", **pretraining, save_dir=folder, max_steps=40, batch_size=4)
    return folder / "pretrain"


@pytest.fixture(scope="session")
def tuned(pretrained, files):
    kindling(
        "sft", data_path=files / "chats.jsonl", save_dir=pretrained.parent, max_steps=12, val_fraction=0.2, device="cpu"
    )
    return pretrained.parent / "full_sft"


@pytest.fixture(scope="session")
def parrot(files, tmp_path_factory):
    return train_parrot(tmp_path_factory.mktemp("parrot"), files / "tokenizer")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """For commands in a process of their own: the Hub's library reads these when it is imported."""
    server = StandInHub()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": tmp_path / "hub",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in (settings | {"HF_HUB_DISABLE_PROGRESS_BARS": 1, "HF_HUB_DISABLE_TELEMETRY": 1}).items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.close()
