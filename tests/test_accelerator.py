"""On real hardware: `make test-gpu`."""

import importlib.util
import json
from random import Random

import pytest
import torch

from kindling.dataset.starter import judgements
from kindling.device.kernels.cross_entropy import cross_entropy_sum
from kindling.device.precision import DTYPES, dtype_obstacle
from kindling.device.runtime import Runtime
from kindling.model import Sampling, generate, load
from kindling.model.batching.batch import Batch
from kindling.model.forward import labeled_states
from support import CPU, MOE, attempt, kindling, need, random_ids, random_model, read_rows, read_run, spawn, write_rows

pytestmark = pytest.mark.gpu

SHAPES = pytest.mark.parametrize("shape", [{}, MOE], ids=["dense", "moe"])
EVERY_DTYPE = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])


@pytest.fixture(autouse=True)
def only_in_types_that_the_card_has(gpu, request):
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get("dtype")
    if name and (obstacle := dtype_obstacle(DTYPES[name], Runtime.choose(gpu).capabilities, training=True)):
        pytest.skip(obstacle)


def gradient(runtime, shape, isolated):
    model, ids = random_model(runtime=runtime, head_dim=32, **shape), random_ids(2, 64)
    documents = torch.tensor([[1] * 20 + [2] * 44, [1] * 50 + [0] * 14])
    batch = Batch(ids, ids.roll(-1), documents, isolated).to(runtime)
    with runtime.autocast():
        loss = cross_entropy_sum(labeled_states(model, batch).hidden, model.backbone.head, batch.labels, chunk=32)
    loss.backward()
    return torch.cat([weight.grad.flatten().cpu() for weight in model.backbone.parameters()])


@SHAPES
@EVERY_DTYPE
@pytest.mark.parametrize("isolated", [False, True])
def test_gradients_equal_the_cpus(gpu, shape, dtype, isolated):
    expected, tolerance = gradient(CPU, shape, isolated), 1e-4 if dtype == "float32" else 0.15
    assert (gradient(Runtime.choose(gpu, dtype), shape, isolated) - expected).norm() < tolerance * expected.norm()
    assert (gradient(CPU, shape, not isolated) - expected).norm() > 0.3 * expected.norm()


@SHAPES
def test_generation_equals_the_cpus(gpu, shape):
    prompts = [random_ids(1, 300)[0, :length].tolist() for length in (1, 7, 250)]
    for sampling in (Sampling(temperature=0, max_new_tokens=20), Sampling(seed=0, top_k=5, max_new_tokens=20)):
        models = (
            random_model(runtime=r, tie_word_embeddings=False, **shape) for r in (CPU, Runtime.choose(gpu, "float32"))
        )
        expected, found = ([completion.ids for completion in generate(model, prompts, sampling)] for model in models)
        assert found == expected


@EVERY_DTYPE
def test_the_doctor_finds_nothing_wrong_with_any_algorithm(gpu, dtype):
    assert json.loads(attempt("doctor --json", device=gpu, dtype=dtype).out)["faults"] == []


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_reinforcement_learns(gpu, stage, coin, tmp_path):
    kindling(stage, **coin | {"device": gpu})
    run = read_run(tmp_path / "out" / stage)
    assert run["before"]["accuracy"] < 0.1 < 0.9 < run["after"]["accuracy"]


@pytest.mark.parametrize("preset", ["26m", "64m", "125m"])
def test_the_memory_estimate_is_within_a_fifth_of_the_peak(gpu, preset, files, tmp_path):
    """Each in a process of its own, since a peak is never forgotten."""
    flags = {"device": gpu, "max_steps": 3, "batch_size": 4, "max_seq_len": 512, "data_path": files / "text.jsonl"}
    for name, own in (
        ("whole", {"preset": preset, "vocab_size": 6400}),
        ("lora", {"from_weight": "whole", "lora_rank": 16}),
    ):
        with spawn("pretrain", **flags | own, save_weight=name) as process:
            assert "Peak memory" in process.communicate()[1]
        run = read_run(tmp_path / "out" / name)
        assert run["estimated_memory"] == pytest.approx(run["peak_memory"], rel=0.2)


def test_random_state_is_restored(gpu):
    runtime = Runtime.choose(gpu)
    state, first = runtime.rng_state(), torch.rand(3, device=runtime.device)
    runtime.set_rng_state(state)
    assert torch.equal(torch.rand(3, device=runtime.device), first)


@EVERY_DTYPE
@pytest.mark.parametrize("use_moe", [0, 1])
def test_a_model_trains_resumes_and_chats(gpu, dtype, use_moe, pretraining, files, tmp_path):
    kindling("pretrain", **pretraining | {"device": gpu}, dtype=dtype, use_moe=use_moe, max_steps=30)
    kindling("pretrain", device=gpu, from_resume=1, max_steps=40)
    kindling("sft", data_path=files / "chats.jsonl", device=gpu, dtype=dtype, max_steps=30)
    for stage in ("pretrain", "full_sft"):
        run = read_run(tmp_path / "out" / stage)
        assert run["device"]["device"].startswith(gpu)
        losses = [row["loss"] for row in read_rows(tmp_path / "out" / stage / "metrics.jsonl")]
        assert losses[-1] < 0.8 * losses[0]
    assert kindling("chat", device=gpu, dtype=dtype, prompt="Once upon a time", max_new_tokens=8, seed=0).out.strip()
    assert all(weight.isfinite().all() for weight in load("full_sft", "cpu").backbone.parameters())


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int4", "nf4"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_adapter_trains_and_chats(gpu, dtype, storage, files, pretrained, tmp_path):
    if storage == "nf4":
        need(importlib.util.find_spec("bitsandbytes"), "bitsandbytes")
    flags = {"device": gpu, "dtype": dtype}
    kindling("lora", **flags, from_weight=pretrained, data_path=files / "chats.jsonl", base_dtype=storage, max_steps=30)
    run = read_run(tmp_path / "out/lora")
    assert run["after"]["val_loss"] < 0.95 * run["before"]["val_loss"]
    kindling("chat", **flags, load_from="lora", prompt="Once upon a time", max_new_tokens=8)
    if storage == "int4":
        kindling("chat", **flags, load_from="lora", quantize="int4", prompt="Once upon a time", max_new_tokens=8)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("stage", ["dpo", "reward", "prm", "distill"])
def test_each_algorithm_learns_as_on_the_cpu(gpu, stage, rank, tuned, pretrained, files, tmp_path):
    rng, flags = Random(0), {"from_weight": tuned, "lora_rank": rank, "max_steps": 6, "batch_size": 4}
    rows = [(judgements.solution if stage == "prm" else judgements.pair)(rng) for _ in range(200)]
    flags["data_path"] = write_rows(tmp_path / "data.jsonl", rows)
    if stage == "distill":
        flags |= {"from_weight": pretrained, "teacher": tuned, "data_path": files / "chats.jsonl"}
    losses = []
    for device, dtype in (("cpu", "float32"), (gpu, "float32"), (gpu, "auto")):
        kindling(stage, **flags, device=device, dtype=dtype, log_interval=1, overwrite=1)
        losses.append([row["loss"] for row in read_rows(tmp_path / "out" / stage / "metrics.jsonl")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)  # CUDA trains in TF32.
    assert losses[2] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("use_moe", [0, 1])
def test_compiling_learns_the_same(gpu, use_moe, files, tmp_path):
    flags = {"data_path": files / "chats.jsonl", "tokenizer": files / "tokenizer", "from_weight": "none"}
    flags |= {"hidden_size": 64, "num_hidden_layers": 2, "use_moe": use_moe, "device": gpu, "max_steps": 20}
    for value in (0, 1):
        kindling("sft", **flags, use_compile=value, save_weight=f"run{value}")
    plain, compiled = (read_run(tmp_path / f"out/run{value}")["after"] for value in (0, 1))
    assert compiled == pytest.approx(plain, rel=0.05)
