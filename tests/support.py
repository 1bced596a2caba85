"""What many tests share: tiny models and files, and ways to run a command."""

import contextlib
import io
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest
import torch

from kindling.app.cli import main
from kindling.base.errors import UserError
from kindling.dataset.starter.stories import document
from kindling.device import capabilities
from kindling.device.runtime import Runtime
from kindling.formats.config import ModelConfig
from kindling.formats.hub import download
from kindling.formats.lineage import Lineage
from kindling.formats.lookup import MODEL_FILES, PUBLIC_MODEL
from kindling.model.language_model import LanguageModel
from kindling.model.transformer import new_model
from kindling.text.vocabulary import train_bpe, train_sentencepiece
from kindling.trainer.loop import Loop

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("KINDLING_TEST_DATA", ROOT.parent / "shared" / "data"))
CPU = Runtime(torch.device("cpu"))
on_x86 = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the kernel is for x86")
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "max_seq_len": 64}  # Flags for a model that trains at once.
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}

AWKWARD = [
    "1234567 and 3.14159",
    "I'LL say we're done, don't",
    "runs   of    spaces  \t\ttabs ",
    " leading space",
    "line one\r\nline two\n\n\nline three",
    "西游记：孙悟空大闹天宫。",
    "cafe\u0301 and café",
    "owls 🦉🦉 and a family 👨‍👩‍👧",
    "# Title\n\n- `code()` **bold**",
]


def need(present, what):
    """Skip where something outside the project is absent. CI, which installs all of it, fails instead."""
    if not present:
        (pytest.fail if os.environ.get("KINDLING_TESTS_MUST_RUN") else pytest.skip)(f"needs {what}")
    return present


def with_capabilities(monkeypatch, device=CPU.device, **changes):
    monkeypatch.setitem(capabilities.KNOWN, device, replace(CPU.capabilities, **changes))


def program(name):
    return need(shutil.which(name), f"{name} on PATH")


def sampled(pairs, is_in_sample):
    """`make test-families` runs every pair, and the other targets only a sample."""
    return [pair for pair in pairs if os.environ.get("KINDLING_EVERY_FAMILY") or is_in_sample(*pair)]


def real_data(name):
    need((DATA / name).exists(), f"{name} in the folder that KINDLING_TEST_DATA names")
    return DATA / name


@cache
def public_model():
    try:
        download(PUBLIC_MODEL, MODEL_FILES)
    except UserError as error:
        need(False, f"a download: {error}")
    return PUBLIC_MODEL


def stories(count, seed=0):
    rng = Random(seed)
    return [document(rng) for _ in range(count)]


@cache
def tokenizer(kind="bpe"):
    texts = [*stories(200), *AWKWARD * 5, "system user assistant tool\n\n\n7 ping pong"]
    return (train_bpe if kind == "bpe" else train_sentencepiece)(texts, 512)


def config(**changes):
    return replace(ModelConfig(512, 32, 2, 4, 2, 8, 64, max_position_embeddings=512), **changes)


def random_model(kind="bpe", runtime=CPU, **changes):
    """With every weight large enough to matter, norms and biases too, so that a misplaced one shows in the logits."""
    transformer, generator = new_model(config(**changes), seed=0), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in transformer.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator) * 0.1)
    return LanguageModel(transformer.to(runtime.device).eval(), tokenizer(kind), runtime, Lineage(chats=True))


def save_pth(path, **shape):
    model = random_model(rope_theta=1e6, **shape)
    weights = model.backbone.named_weights(model.backbone.state_dict())
    path.parent.mkdir(exist_ok=True)
    torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, path)
    return model


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
STOCK_SHAPES = {
    "llama": ("llama", {}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "raw gates": ("qwen3_moe", EXPERTS),
}


def stock_model(shape, folder):
    """Made, and saved in shards, by transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    family, changes = STOCK_SHAPES[shape]
    sizes = {"vocab_size": 520, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | changes)).requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.15)
    model.save_pretrained(folder, max_shard_size="200KB")
    tokenizer().save(folder)
    return model.eval()


@torch.no_grad()
def logits(model, ids):
    ids = torch.as_tensor(ids).to(model.runtime.device)
    return model.backbone.logits(model.backbone(ids).hidden).cpu()


def random_ids(rows=2, length=24):
    return torch.randint(512, (rows, length), generator=torch.Generator().manual_seed(0))


def exchange(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_run(folder):
    return json.loads((folder / "run.json").read_text(encoding="utf-8"))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def words(command, flags):
    result = command.split()
    for name, value in flags.items():
        result += [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]
    return result


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attempt(command, **flags):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(words(command, flags))
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def kindling(command, **flags):
    outcome = attempt(command, **flags)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(command, **flags):
    """The one message of a command that must end as a user's mistake does."""
    outcome = attempt(command, **flags)
    assert (outcome.status, outcome.err.count("error: ")) == (2, 1), outcome.err
    return outcome.err.partition("error: ")[2]


def exported(**flags):
    """The KL that --verify measured."""
    said = kindling("export", **{"output": "model.gguf", "quant": "f32", "verify": 1} | flags).err
    assert "other token ids" not in said
    return float(re.search(r"KL from float32 (\S+)", said)[1])


def records(path, stage, **flags):
    """As `kindling inspect` understands them."""
    lines = kindling("inspect --json", data_path=path, **flags | ({"stage": stage} if stage else {})).out.splitlines()
    return [json.loads(line) for line in lines]


def interrupted(monkeypatch, command, step, number=signal.SIGINT, **flags):
    original = Loop.step

    def step_and_signal(loop, learning_rate):
        if loop.state.step + 1 == step:
            signal.raise_signal(number)
        return original(loop, learning_rate)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "step", step_and_signal)
        return attempt(command, **flags)


@contextlib.contextmanager
def listening(command, **flags):
    """A server in a process of its own, on a free loopback port. Yields its address."""
    with spawn(command, **{"port": 0} | flags) as process:
        try:
            said = ""
            while not (address := re.search(r"http://127.0.0.1:\d+", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield address[0]
        finally:
            process.kill()


def spawn(command, options=None, **flags):
    arguments = [sys.executable, "-m", "kindling.app", *words(command, flags)]
    return subprocess.Popen(arguments, **{"stderr": subprocess.PIPE, "text": True} | (options or {}))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
