import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from embedders import save_embedder
from kindling.base.errors import UserError
from kindling.device import turns
from kindling.device.settings import DeviceSettings
from kindling.formats.encoder import open_encoder
from kindling.model.embedder import Embedder
from simulated import simulate

TEXTS = ["car", "the doctor asks the price of a refund", "open hours of the physician " * 30]


def embedder(folder="model"):
    return Embedder(open_encoder(folder), DeviceSettings())


@pytest.mark.parametrize(
    ("pooling", "positions"), [("mean_tokens", slice(None)), ("cls_token", [0]), ("lasttoken", [-1])]
)
def test_a_vector_is_that_of_transformers_whatever_else_is_in_the_batch(pooling, positions):
    folder = save_embedder(Path("model"), pooling=pooling, initializer_range=0.2)
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    states = [network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack([each[positions].mean(dim=0) for each in states])).detach()
    np.testing.assert_allclose(embedder().documents(TEXTS), expected, atol=1e-5)
    assert expected[0] @ expected[1] < 0.99


@pytest.mark.parametrize("device", ["t4", "m4", "rtx4090"])
def test_a_simulated_gpu_gives_the_same_vectors(device, proving):
    save_embedder(Path("model"))
    expected = embedder().documents(TEXTS)
    with simulate(device):
        on_gpu = embedder()
        assert on_gpu.runtime.is_accelerator
        np.testing.assert_allclose(on_gpu.documents(TEXTS), expected, atol=0.02)


def test_a_model_s_prompts_are_used_and_a_control_token_stays_text():
    save_embedder(Path("model"))
    Path("model/config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "price "}}))
    model = embedder()
    np.testing.assert_allclose(model.queries(["car"]), model.documents(["price car"]), atol=1e-6)
    assert model.tokenize(["[CLS] car \ud800"])[0].count(1) == 1


def without_a_tensor(path):
    save_file(dict(list(load_file(path).items())[1:]), path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("modules.json", Path.unlink, "no embedding model"),
        ("modules.json", lambda path: path.write_text('[{"type": "a.Transformer"}, {"type": "a.Dense"}]'), "Dense"),
        ("1_Pooling/config.json", lambda path: path.write_text('{"pooling_mode": "max"}'), "does not pool"),
        ("model.safetensors", lambda path: path.write_bytes(b"cut"), "cannot be loaded"),
        ("model.safetensors", Path.unlink, "cannot be loaded"),
        ("model.safetensors", without_a_tensor, "lacks the tensor"),
    ],
    ids=range(6),
)
def test_a_model_that_would_give_wrong_vectors_is_refused(file, damage, message):
    save_embedder(Path("model"))
    damage(Path("model", file))
    with pytest.raises(UserError, match=message):
        embedder()


def test_a_thread_that_asks_again_at_once_does_not_keep_the_device():
    stop, started = threading.Event(), threading.Event()

    def keep_asking():
        while not stop.is_set():
            with turns.device_turn():
                started.set()
                stop.wait(0.01)

    thread = threading.Thread(target=keep_asking)
    thread.start()
    started.wait()
    with turns.device_turn(), turns.device_turn():
        started.clear()
        assert not started.wait(0.1)
    stop.set()
    thread.join()
