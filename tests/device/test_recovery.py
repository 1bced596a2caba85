"""A run outlives a compiler that fails, and a pass that runs out of memory."""

from functools import partialmethod
from itertools import count
from pathlib import Path

import pytest
import torch

from kindling.device.kernels.attention import has_fused_attention
from kindling.device.proof import fast_path
from kindling.device.proof.fast_path import keep_proofs_in
from kindling.device.runtime import Runtime
from kindling.formats.lookup import open_model
from kindling.model.loading import load_saved
from kindling.trainer.algorithms.grpo import Grpo
from kindling.trainer.compiling import prove_compiling
from simulated import simulate
from support import CPU, kindling, public_model, read_rows, refusal, stories, with_capabilities

pytestmark = pytest.mark.plants
COMPILE = torch.nn.Module.compile


def logged(folder, name):
    return [row[name] for row in read_rows(folder / "metrics.jsonl")]


@pytest.fixture
def broken_compiler(monkeypatch):
    """Every run is long enough to compile. torch traces the blocks, and then its code generator fails."""

    def backend(graph, inputs):
        raise RuntimeError("no code for this device")

    with_capabilities(monkeypatch, compile_obstacle=None, compile_pays_after=0)
    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend=backend))
    torch.compiler.reset()


def test_when_an_automatic_compile_fails_the_run_goes_on_uncompiled(broken_compiler, pretraining, tmp_path):
    flags = pretraining | {"max_steps": 4, "batch_size": 2, "log_interval": 1}
    kindling("pretrain", **flags, use_compile=0, save_weight="plain")
    said = kindling("pretrain", **flags).err
    assert said.count("Going on without torch.compile") == 1
    assert "no code for this device" in said
    assert logged(tmp_path / "out/pretrain", "loss") == logged(tmp_path / "out/plain", "loss")


def test_a_compiler_that_gives_wrong_numbers_is_dropped_too(broken_compiler, pretraining, tmp_path, monkeypatch):
    def backend(graph, inputs):
        return lambda *arguments: [1.5 * result for result in graph(*arguments)]

    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(COMPILE, backend=backend))
    flags = pretraining | {"max_steps": 3, "batch_size": 2, "log_interval": 1}
    kindling("pretrain", **flags, use_compile=0, save_weight="plain")
    assert "away from the right one" in kindling("pretrain", **flags).err
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")
    kindling("pretrain", **flags, save_weight="unproved")
    plain, proved, unproved = (logged(tmp_path / "out" / name, "loss") for name in ("plain", "pretrain", "unproved"))
    assert proved == plain != pytest.approx(unproved, rel=1e-3)


def test_when_a_compile_that_was_asked_for_fails_the_run_stops_and_can_be_resumed(broken_compiler, pretraining):
    said = refusal("pretrain", **pretraining, max_steps=4, batch_size=2, use_compile=1)
    assert "torch.compile failed" in said
    assert "--from_resume 1 --use_compile 0" in said
    assert "Resuming from step 1" in kindling("pretrain", from_resume=1, use_compile=0).err


def test_a_pass_that_is_repeated_after_running_out_of_memory_counts_once(spaces, tmp_path, monkeypatch):
    flags = spaces | {"max_steps": 1, "batch_size": 2, "accumulation_steps": 2, "val_fraction": 0}
    flags |= {"updates_per_batch": 2, "learning_rate": 0.01}
    kindling("grpo", **flags, save_weight="roomy")
    loss, calls = Grpo.loss, count(1)

    def loss_that_fails_once(algorithm, batch):
        if next(calls) == 4:  # The second update has counted its first pass by now, with some clipped tokens.
            raise torch.OutOfMemoryError("out of memory")
        return loss(algorithm, batch)

    monkeypatch.setattr(Grpo, "loss", loss_that_fails_once)
    assert "Out of memory at step 1" in kindling("grpo", **flags).err
    for name in ("clipped", "loss", "tokens", "grad_norm"):
        expected = logged(tmp_path / "out/roomy", name)
        assert logged(tmp_path / "out/grpo", name) == pytest.approx(expected, rel=1e-3) != [0]


def test_the_compilers_trial_does_not_overflow_float16_on_real_weights():
    """The compiler is left out here, so the two sides must agree."""
    with simulate("t4"):
        model = load_saved(open_model(public_model(), Path()), Runtime(CPU.device, torch.float16), torch.float32)
        ids = torch.tensor([model.tokenizer.encode(" ".join(stories(12)))[:512]])
        assert prove_compiling(model, lambda: model.backbone(ids)).outcome == "passed"


def test_what_another_command_found_in_another_type_does_not_change_a_compiled_run():
    with simulate("t4"):
        for dtype in (torch.bfloat16, torch.float16):
            keep_proofs_in("out")
            assert has_fused_attention(CPU.device, dtype) == (dtype == torch.float16)
        assert fast_path._has_never_failed("fused attention")
