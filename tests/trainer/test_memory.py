import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kindling.app.commands.doctor.capacity import what_fits
from kindling.device.capabilities import KNOWN
from kindling.device.runtime import Runtime
from kindling.trainer.algorithms.sft import NextTokenPrediction
from kindling.trainer.optimizer import OPTIMIZERS, Optimizer, OptimizerConfig
from kindling.trainer.planning import fitting
from kindling.trainer.planning.memory import MemoryEstimator, MicroBatching
from simulated import detected
from support import (
    CPU,
    MOE,
    ROOT,
    interrupted,
    kindling,
    program,
    public_model,
    random_ids,
    random_model,
    read_rows,
    refusal,
    stock_model,
)


def losses(folder):
    return [row["loss"] for row in read_rows(folder / "metrics.jsonl")]


@pytest.fixture
def flags(pretraining, tmp_path):
    given = pretraining | {"batch_size": 8, "max_steps": 4, "log_interval": 1, "num_hidden_layers": 8}
    kindling("pretrain", **given, save_weight="roomy")
    return given


@pytest.mark.parametrize("shape", [{}, {"model_type": "llama"}, MOE], ids=["qwen3", "llama", "moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_blocks_estimate_is_near_what_autograd_keeps(shape, dtype):
    def kept(layers):
        runtime, sizes = Runtime(CPU.device, dtype), {}
        model = random_model(
            runtime=runtime, num_hidden_layers=layers, hidden_size=64, head_dim=16, intermediate_size=192, **shape
        )

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), runtime.autocast():
            output = model.backbone(random_ids(8, 128))
        assert output.hidden.requires_grad
        return sum(sizes.values()), MemoryEstimator(model.backbone.config, runtime, 128).saved_activations(
            MicroBatching(8, False)
        )

    (one, estimate_of_one), (two, estimate_of_two) = kept(1), kept(2)
    assert estimate_of_two - estimate_of_one == pytest.approx(two - one, rel=0.15)


@pytest.mark.parametrize(
    ("batching", "said"), [(MicroBatching(2, False), r"has 2 rows\."), (MicroBatching(1, True), "recomputes")]
)
def test_passes_are_cut_to_fit_with_the_same_gradient(batching, said, flags, tmp_path, monkeypatch):
    def just_enough(estimator, weights_loaded):
        return sum(estimator.estimate(batching).values()) / 0.9 + 1

    monkeypatch.setattr(fitting, "available_memory", just_enough)
    assert re.search(said, kindling("pretrain", **flags).err)
    assert losses(tmp_path / "out/pretrain") == pytest.approx(losses(tmp_path / "out/roomy"), abs=1e-5)


@pytest.mark.parametrize("most", [2, 0])
def test_running_out_of_memory_halves_the_pass_and_repeats_the_step(most, flags, tmp_path, monkeypatch):
    loss, sizes = NextTokenPrediction.loss, []

    def short_of_memory(algorithm, batch):
        sizes.append(len(batch.tokens.input_ids))
        value = loss(algorithm, batch)
        if (
            len(sizes) > 1
            and len(batch.tokens.input_ids) > most
            and not algorithm.model.backbone.gradient_checkpointing
        ):
            value.total.backward()  # Part of a gradient is there already, and must not be counted twice.
            raise RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)")
        return value

    monkeypatch.setattr(NextTokenPrediction, "loss", short_of_memory)
    assert "Out of memory at step 2" in interrupted(monkeypatch, "pretrain", 3, **flags).err
    assert "Out of memory" not in kindling("pretrain", from_resume=1).err
    assert sizes[:4] + sizes[-1:] == [8, 8, 4, 2, most or 1]
    assert losses(tmp_path / "out/pretrain") == pytest.approx(losses(tmp_path / "out/roomy"), abs=1e-5)


def test_passes_of_unequal_size_are_still_compiled(pretraining, monkeypatch):
    stances, set_stance = [], torch.compiler.set_stance
    monkeypatch.setattr(fitting, "require_memory", lambda *_, **__: MicroBatching(2, False))
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _: None)
    monkeypatch.setattr(torch.compiler, "set_stance", lambda name: stances.append(name) or set_stance(name))
    program("g++")
    kindling("pretrain", **pretraining | {"batch_size": 3, "max_steps": 3, "use_compile": 1})
    assert stances.count("default") == 2


def test_a_pass_on_a_mac_stays_where_its_gradients_are_right(monkeypatch):
    monkeypatch.setattr(fitting, "available_memory", lambda *_: 1e12)
    config = random_model().backbone.config
    monkeypatch.setitem(KNOWN, torch.device("mps"), detected("m1"))
    estimators = [MemoryEstimator(config, Runtime(torch.device(kind), torch.float32), 512) for kind in ("mps", "cpu")]
    assert [fitting.require_memory(each, None, 128, weights_loaded=True).size for each in estimators] == [31, 128]


def test_when_no_pass_fits_the_run_ends_with_one_message(pretraining, monkeypatch):
    monkeypatch.setattr(NextTokenPrediction, "loss", lambda *_: torch.empty(1 << 55))
    assert "Out of memory" in refusal("pretrain", **pretraining)


def test_what_cannot_fit_is_refused_before_it_is_loaded_with_what_would(files, monkeypatch):
    monkeypatch.setattr("kindling.trainer.starting_model.load_saved", lambda *_: pytest.fail("it was loaded"))
    monkeypatch.setattr(fitting, "held_memory", lambda device: 0)
    said = refusal("sft", from_weight=public_model(), data_path=files / "chats.jsonl", max_memory=1)
    assert re.search(
        r"at least 2\.\d+ GB \(weights 0\.54.*1\.00 GB is free(?s:.*)--lora_rank 16 --base_dtype int4", said
    )


def test_the_first_memory_check_counts_the_optimizer_that_the_plan_will_choose(pretraining, monkeypatch):
    checked, require_memory = [], fitting.require_memory

    def noted(estimator, *rest, **more):
        checked.append(estimator.optimizer)
        return require_memory(estimator, *rest, **more)

    monkeypatch.setattr("kindling.trainer.starting_model.require_memory", noted)
    for flags in ({}, {"optimizer": "adamw"}):
        kindling("pretrain", **pretraining | flags, max_steps=1, overwrite=1)
    stock_model("llama", Path("public"))
    kindling(
        "pretrain", from_weight="public", data_path=pretraining["data_path"], max_steps=1, batch_size=1, overwrite=1
    )
    assert checked == ["muon", "adamw", "adamw"]


def test_the_peak_is_printed_beside_the_estimate(pretraining, tmp_path):
    assert re.search(
        r"Peak memory: [\d.]+ GB; the estimate was [\d.]+ GB", kindling("pretrain", **pretraining, max_steps=1).err
    )


def test_the_table_in_the_manual_is_what_the_estimate_gives(monkeypatch):
    monkeypatch.setitem(KNOWN, torch.device("cuda", 0), detected("rtx4090"))
    card = Runtime(torch.device("cuda", 0), torch.bfloat16)
    columns = [what_fits(card, 1024**3 * (size - 1)) for size in (8, 12, 16, 24)]
    manual = (ROOT / "docs/devices.md").read_text(encoding="utf-8").replace("`", "")
    rows = [
        f"| {way} | {' | '.join(column[way].removeprefix('--preset ') for column in columns)} |" for way in columns[0]
    ]
    assert "\n".join(rows) in manual


def test_one_entry_adds_an_optimizer_to_the_step_and_to_the_estimate(monkeypatch):
    def build(matrices, config, runtime):
        return torch.optim.SGD(matrices, config.learning_rate)

    monkeypatch.setitem(OPTIMIZERS, "sgd", replace(OPTIMIZERS["adamw"], build=build, moments=0))
    model = random_model()
    for name in OPTIMIZERS:
        optimizer = Optimizer(model, OptimizerConfig(name, 0.01))
        model.backbone(random_ids()).hidden.sum().backward()
        optimizer.step(0.01)
        kept = sum(tensor.nbytes for tensor in optimizer.state_dict().values() if tensor.dim())
        estimate = MemoryEstimator(model.backbone.config, CPU, 24, optimizer=name).estimate(MicroBatching(1, False))
        assert estimate["optimizer"] == pytest.approx(kept, rel=0.01)
