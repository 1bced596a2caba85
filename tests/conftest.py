import gc
import os

import psutil
import pytest
from hypothesis import settings

from kindling.app import inference_settings
from kindling.app.inference_settings import DocumentSettings
from kindling.app.jobs import list_jobs
from kindling.device.choice import present_devices
from kindling.device.proof.fast_path import MODE_VARIABLE, keep_proofs_in
from kindling.formats.encoder import open_encoder
from parrot import train_parrot
from stand_in_hub import StandInHub
from support import TINY, exchange, kindling, need, stories, tokenizer, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
os.environ.setdefault(MODE_VARIABLE, "all")  # The trials take longer than a tiny run, and have tests of their own.


def pytest_collection_finish():
    """Keep the garbage collector from scanning the imported libraries again and again."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Start with the files that have slow tests, so that no core is left alone with one at the end."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker("slow")


@pytest.fixture(autouse=True, scope="session")
def without_needless_waits():
    """No test can cut the power, so none waits for the disk. The samples that a run logs are kept short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("kindling.trainer.algorithm.SAMPLE_TOKENS", 8)
        yield


@pytest.fixture(autouse=True, scope="session")
def without_the_default_embedding_model():
    """It is a large download, so a search matches only words unless a test names a model."""
    embedder = DocumentSettings.embedder

    def only_if_named(settings, hardware):
        is_mocked = inference_settings.open_encoder is not open_encoder
        return embedder(settings, hardware) if is_mocked or "embedding_model" in settings.given() else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DocumentSettings, "embedder", only_if_named)
        yield


@pytest.fixture(autouse=True)
def on_the_cpu_in_an_empty_folder(tmp_path, monkeypatch):
    """Results are exact on a CPU, and a default `out` folder must not be the developer's own."""
    monkeypatch.setenv("KINDLING_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    keep_proofs_in(None)


@pytest.fixture
def proving(monkeypatch):
    """Prove each fast path, as outside the tests."""
    monkeypatch.setenv(MODE_VARIABLE, "proved")


@pytest.fixture
def little_starter_data(monkeypatch):
    monkeypatch.setattr("kindling.dataset.starter.DOCUMENTS", 200)
    monkeypatch.setattr("kindling.dataset.starter.CONVERSATIONS", 100)
    monkeypatch.setattr("kindling.dataset.starter.PAIRS", 100)
    monkeypatch.setattr("kindling.dataset.starter.SOLUTIONS", 100)
    monkeypatch.setattr("kindling.dataset.starter.PROBLEMS", 100)
    monkeypatch.setattr("kindling.app.commands.quickstart.QUIZ_SIZE", 2)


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
    unregularized = {"weight_decay": 0.1, "decay_embeddings": 0, "average_weights": 0, "shift_sequences": 0}
    kindling("pretrain", **pretraining | unregularized, save_dir=folder, max_steps=40, batch_size=4)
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
def jobs(tmp_path):
    """Return the save folder. The jobs that a test leaves there are killed, since they would outlive it."""
    yield tmp_path / "out"
    for job in list_jobs(tmp_path / "out"):
        if job.is_alive:
            psutil.Process(job.pid).kill()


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


@pytest.fixture(scope="session")
def spaces(tuned, files):
    """The flags of a quick RL run, with a reward that tells any model's replies apart."""
    (files / "spaces.py").write_text("def spaces(reply):\n    return reply.count(' ')\n")
    flags = {"from_weight": tuned, "data_path": files / "chats.jsonl", "reward": f"{files / 'spaces.py'}:spaces"}
    return flags | {"max_gen_len": 10, "num_generations": 4, "batch_size": 4, "device": "cpu"}


@pytest.fixture(scope="session")
def coin(files, tmp_path_factory):
    """The flags of an RL run on a model that says tails three times in four, where heads is right."""
    folder, asked = tmp_path_factory.mktemp("coin"), [f"Toss {number}" for number in range(80)]
    chats = [{"messages": exchange(text, side)} for text in asked for side in ("heads", "tails", "tails", "tails")]
    flags = {"data_path": write_rows(folder / "chats.jsonl", chats), "tokenizer": files / "tokenizer", "batch_size": 8}
    kindling("sft", **flags | TINY, from_weight="none", max_steps=120, save_dir=folder, device="cpu")
    rows = [{"question": text, "answer": "heads"} for text in asked]
    data = {
        "data_path": write_rows(folder / "train.jsonl", rows[:60]),
        "val_path": write_rows(folder / "val.jsonl", rows[60:]),
    }
    return data | {
        "from_weight": folder / "full_sft",
        "max_gen_len": 10,
        "max_steps": 20,
        "learning_rate": 2e-3,
        "batch_size": 8,
        "device": "cpu",
    }
