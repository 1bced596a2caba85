"""What a CPU can tell of other devices. None of this runs a kernel of theirs."""

import ast
import re
import subprocess
import sys
from dataclasses import replace
from importlib import resources
from random import Random

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kindling.app.commands.doctor.checks import run_checks
from kindling.app.commands.doctor.rehearsal import rehearse
from kindling.dataset.starter import judgements
from kindling.device import capabilities
from kindling.device.runtime import Runtime
from kindling.model import Sampling, generate
from kindling.model.inference.sampling import next_tokens
from kindling.model.inference.scheduler import Scheduler
from kindling.trainer.loop import Loop
from simulated import detected, simulate
from support import CPU, MOE, ROOT, config, kindling, random_model, write_rows

META = torch.device("meta")
CACHED_KERNELS = ("CompositeExplicitAutograd", "CompositeImplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.wide = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if operator.namespace == "aten":
            self.operators.add(name := operator.name().removeprefix("aten::"))
            if any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 and x.dim() for x in tree_leaves(result)):
                self.wide.add(name)
        return result


@pytest.fixture(scope="module")
def has_mps_kernel():
    listing = resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = {
        entry["func"].partition("(")[0]: entry
        for entry in yaml.load(listing, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    }

    def has(name):
        entry = entries[name]
        keys = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
        if "structured_delegate" in entry:
            return "MPS" in keys or has(entry["structured_delegate"])
        return not keys or bool(keys & {"MPS", *CACHED_KERNELS})

    return has


@pytest.mark.slow
def test_every_algorithm_and_generation_use_only_operators_that_mps_has(has_mps_kernel, tmp_path, monkeypatch):
    recorder, step = Recorder(), Loop.step

    def recorded_step(loop, learning_rate):
        with recorder:
            return step(loop, learning_rate)

    monkeypatch.setattr(Loop, "step", recorded_step)
    with simulate("m1"):
        assert list(rehearse(CPU, tmp_path).values()) == [None] * 11
        with recorder:
            assert not any(run_checks(config(**MOE), CPU).values())
            generate(random_model(**MOE), [[1, 2, 3]], Sampling(top_k=5, repetition_penalty=1.1, max_new_tokens=3))
    recorder.operators.remove("_scaled_dot_product_flash_attention_for_cpu")  # It stands in for Apple's own kernel.
    assert {"_fused_adamw_", "_fused_rms_norm", "baddbmm", "searchsorted.Tensor", "index_put_"} <= recorder.operators
    assert [name for name in recorder.operators if not has_mps_kernel(name)] == []
    assert not recorder.wide
    assert not has_mps_kernel("_scaled_mm")


class Strict(TorchDispatchMode):
    """The meta device lets a CPU tensor into some operators, which a real one would not."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        devices = {x.device.type for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(devices) < 2, f"{operator} was given tensors on {devices}"
        return operator(*arguments, **options or {})


@pytest.fixture
def elsewhere(monkeypatch):
    """Tensors on the meta device have no values, so reading one back raises, as does mixing them with the CPU's."""
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")
    autocast = torch.amp.autocast
    monkeypatch.setattr(torch.amp, "autocast", lambda kind, *rest, **more: autocast("cpu", *rest, **more))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind=None: False)
    monkeypatch.setitem(capabilities.KNOWN, META, replace(detected("m1"), fused_norm=False))
    return Runtime(META)


class Enough(Exception):
    pass


@pytest.mark.parametrize("stage", ["pretrain", "sft", "lora", "dpo", "reward", "prm", "distill", "grpo", "ppo"])
def test_a_dense_pass_has_no_stray_tensor_and_never_waits_for_the_device(
    stage, elsewhere, pretraining, spaces, tmp_path, monkeypatch
):
    rng = Random(0)

    def on_meta(loop, examples):
        algorithm = loop.algorithm
        for model in filter(None, (loop.model, getattr(algorithm, "teacher", None))):
            model.backbone.to(META)
            model.runtime = elsewhere
        if algorithm.value_head:
            algorithm.value_head.module.to(META)
        for layer in loop.model.backbone.modules():
            if hasattr(layer, "stored"):
                layer.stored = layer.stored.to(META)
        with Strict():
            batch = algorithm.collate(examples)
            assert loop.accumulate([batch], batch.count)["loss"].is_meta
        raise Enough

    monkeypatch.setattr(Loop, "compute_gradient", on_meta)
    flags = {name: spaces[name] for name in ("from_weight", "data_path")}
    if stage in ("dpo", "reward", "prm"):
        rows = [(judgements.solution if stage == "prm" else judgements.pair)(rng) for _ in range(9)]
        flags["data_path"] = write_rows(tmp_path / "data.jsonl", rows)
    others = {
        "pretrain": pretraining,
        "grpo": spaces,
        "ppo": spaces,
        "distill": flags | {"teacher": flags["from_weight"]},
    }
    with pytest.raises(Enough):
        kindling(stage, **others.get(stage, flags))


def test_generation_has_no_stray_tensor(elsewhere):
    scheduler = Scheduler(random_model(runtime=elsewhere))
    for prompt in ([1, 2, 3], [1, 2, 3], [4] * 40):
        scheduler.add(prompt, Sampling())
    with torch.no_grad(), Strict():
        scheduler.prefill()
        logits = scheduler.runner.decode([3, 3, 4], [2, 2, 39])
        draws, seen = elsewhere.put(torch.full((4,), 0.5)), elsewhere.put(torch.ones(4, 1, dtype=torch.long))
        for sampling in (Sampling(top_p=1), Sampling(top_k=4, repetition_penalty=1.2)):
            assert next_tokens(logits, sampling, draws, seen).is_meta
        with pytest.raises(AssertionError, match="was given tensors on"):
            logits @ torch.ones(512, 2)


@pytest.mark.slow
def test_importing_initializes_no_accelerator():
    """The benchmarks' peers are left out: they run in processes of their own."""
    code = """
import importlib, pkgutil, torch
def forbid(*_): raise SystemExit("touched an accelerator")
import torch._dynamo, transformers.modeling_utils, gradio
for kind in (torch.cuda, torch.xpu): kind._lazy_init = kind.is_available = kind.device_count = forbid
torch.mps.is_available = torch.backends.mps.is_available = forbid
for layer in ("device", "model", "dataset", "chat", "eval", "trainer", "app"):
    package = importlib.import_module("kindling." + layer)
    for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not found.name.endswith(("__main__", "trl_training", "peer_pretraining")):
            importlib.import_module(found.name)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_outside_device_names_an_accelerator():
    """In code, that is: help texts and comments may."""

    def named(path):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        words = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
        words += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        return [word for word in words if re.fullmatch(r"(is_)?(cuda|mps|xpu|hip|nccl|xccl|gloo)(:\d+)?", word)]

    layers = ("model", "dataset", "chat", "eval", "trainer", "app", "scripts")
    assert {path: found for layer in layers for path in (ROOT / layer).rglob("*.py") if (found := named(path))} == {}
    assert "cuda" in named(ROOT / "device/runtime.py")
