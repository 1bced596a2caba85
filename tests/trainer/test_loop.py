import json
import math
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kindling.dataset.order import shuffled
from kindling.device.distributed.world import SINGLE_PROCESS
from kindling.device.kernels.cross_entropy import IGNORED
from kindling.formats.run import TrainerState
from kindling.model import Sampling, generate, load
from kindling.model.batching.batch import Batch
from kindling.text.renderer import Renderer
from kindling.trainer.algorithm import Loss, MicroBatch
from kindling.trainer.algorithms.sft import SFT, NextTokenPrediction, SftSettings
from kindling.trainer.data import DataSource
from kindling.trainer.loop import Loop
from kindling.trainer.muon import QUICK_ITERATION, Muon, orthogonalize
from kindling.trainer.optimizer import Optimizer
from kindling.trainer.planning.plan import make_plan
from kindling.trainer.planning.schedule import learning_rate_factor
from support import (
    CPU,
    MOE,
    TINY,
    exchange,
    interrupted,
    kindling,
    random_ids,
    random_model,
    read_rows,
    read_run,
    refusal,
    stories,
    tokenizer,
    write_rows,
)


def sft_loop(model, data_path, **flags):
    settings = SftSettings.from_flat({"data_path": (str(data_path),), **flags})
    data = SFT.read_data(settings, DataSource(settings.data, model.tokenizer))
    plan = make_plan(SFT, settings, data, model, world_size=1)
    algorithm = SFT.algorithm(settings, data, model, SINGLE_PROCESS)
    return Loop(plan, model, algorithm, Optimizer(model, plan.optimizer), TrainerState(), SINGLE_PROCESS)


@pytest.mark.parametrize("shape", [{}, MOE], ids=["dense", "moe"])
def test_micro_batch_size_does_not_change_the_gradient(shape, files, tmp_path):
    model, ids = random_model(**shape), random_ids(5, 52)
    loop = sft_loop(model, files / "chats.jsonl")
    labels = ids.roll(-1).masked_fill(torch.arange(52) >= torch.tensor([[1], [2], [9], [30], [50]]), IGNORED)

    def gradient(*steps):
        model.backbone.zero_grad()
        for groups in steps:
            batches = [Batch(ids[rows], labels[rows], torch.ones_like(ids[rows]), True).to(CPU) for rows in groups]
            micro_batches = [MicroBatch(batch, batch.num_labels) for batch in batches]
            loop.accumulate(micro_batches, sum(batch.count for batch in micro_batches))
        return torch.cat([weight.grad.flatten() for weight in model.backbone.parameters()]) / len(steps)

    whole = gradient([[0, 1, 2, 3, 4]])
    assert (gradient([[0], [1], [2], [3], [4]]) - whole).abs().max() < 1e-5
    assert (gradient([[0, 1], [2, 3], [4]]) - whole).abs().max() < 1e-5
    average_of_averages = gradient(*([[row]] for row in range(5)))
    assert (average_of_averages - whole).abs().max() > 1e-2


def test_a_short_last_step_is_not_diluted(files, pretrained, tmp_path):
    data = write_rows(tmp_path / "five.jsonl", read_rows(files / "chats.jsonl")[:5])
    flags = {"data_path": data, "from_weight": pretrained, "epochs": 1, "val_fraction": 0, "max_seq_len": 48}
    norms = []
    for batch, passes in ((5, 1), (1, 5), (1, 8)):
        kindling("sft", **flags, batch_size=batch, accumulation_steps=passes, overwrite=1)
        (step,) = read_rows(tmp_path / "out/full_sft/metrics.jsonl")
        norms.append(step["grad_norm"])
    assert norms == pytest.approx([norms[0]] * 3, rel=1e-5)


def test_48_conversations_are_learnt_word_for_word_and_then_it_stops(files, tmp_path):
    chats = [exchange(f"Story {n}?", " ".join(text.split()[:12])) for n, text in enumerate(stories(48, seed=5))]
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    flags = {"from_weight": "none", "tokenizer": files / "tokenizer", "hidden_size": 64, "num_hidden_layers": 2}
    kindling("sft", **flags, data_path=data, val_fraction=0, max_steps=250, batch_size=4, max_seq_len=128)
    model = load("full_sft")
    prompts = [Renderer(model.tokenizer).prompt(chat[:1]) for chat in chats[::4]]
    replies = generate(model, prompts, Sampling(temperature=0))
    assert [(reply.text, reply.finish) for reply in replies] == [(chat[1]["content"], "stop") for chat in chats[::4]]


def test_a_model_whose_padding_is_its_end_token_learns_to_stop(tmp_path):
    replace(tokenizer(), roles={"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}).save(tmp_path / "same")
    data = write_rows(tmp_path / "ping.jsonl", [{"messages": exchange("ping", "pong")}])
    kindling("sft", **TINY, from_weight="none", tokenizer="same", data_path=data)
    assert kindling("chat", prompt="ping", temperature=0).out == "pong\n"


def test_counted_tokens_equal_real_tokens(files, pretrained, tmp_path):
    kindling("sft", data_path=files / "chats.jsonl", from_weight=pretrained, epochs=2, val_fraction=0, batch_size=3)
    renderer = Renderer(tokenizer())
    real = sum(len(renderer.examples(row["messages"])[0].input_ids) for row in read_rows(files / "chats.jsonl"))
    assert read_rows(tmp_path / "out/full_sft/metrics.jsonl")[-1]["tokens"] == 2 * real


def test_the_reloaded_model_has_the_recorded_held_out_loss(tuned, files, tmp_path):
    model, run = load(tuned), read_run(tuned)
    algorithm = sft_loop(model, files / "chats.jsonl", val_fraction=0.2).algorithm
    assert algorithm.evaluate(2).metrics == pytest.approx(run["after"], rel=1e-4)
    assert run["after"]["val_loss"] < 0.95 * run["before"]["val_loss"]


def test_the_schedule_stays_between_0_and_1_and_ends_at_0():
    rates = [learning_rate_factor(step / 100) for step in range(130)]
    assert (min(rates), max(rates), rates[100]) == (0, 1, 0)


def test_a_run_of_one_step_moves(pretraining, tmp_path):
    kindling("pretrain", **pretraining, max_steps=1)
    run = read_run(tmp_path / "out/pretrain")
    assert run["after"]["val_loss"] < run["before"]["val_loss"]


def test_a_timed_run_chooses_its_size_and_ends_fully_decayed(pretraining, tmp_path, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) * 0.25)  # So that the test is not timed.
    flags = {name: value for name, value in pretraining.items() if name not in ("hidden_size", "num_hidden_layers")}
    kindling("pretrain", **flags, minutes=1, log_interval=1)
    run, rates = read_run(tmp_path / "out/pretrain"), read_rows(tmp_path / "out/pretrain/metrics.jsonl")
    assert run["settings"]["preset"] == "1m"
    assert 50 < run["position"]["clock"] <= 61
    assert 0 <= rates[-1]["lr"] < 0.05 * max(row["lr"] for row in rates)


def test_each_epoch_visits_every_row_in_a_new_order():
    first, second = shuffled(50, 0, 0, 50), shuffled(50, 0, 50, 100)
    assert sorted(first) == sorted(second) == list(range(50))
    assert second != first != shuffled(50, 1, 0, 50)


def test_muon_steps_when_one_of_several_weights_of_one_shape_has_no_gradient():
    used, unused = (torch.nn.Parameter(torch.ones(4, 4)) for _ in range(2))
    used.grad = torch.eye(4)
    Muon([unused, used], lr=0.1, weight_decay=0.1, runtime=CPU).step()
    assert (unused == 1).all() and (used != 1).all()


def test_muon_brings_every_singular_value_near_1():
    matrices = torch.randn(3, 32, 96, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    singular = u.mT @ orthogonalize(matrices * 1e-3) @ vh.mT
    assert (singular - torch.eye(32)).abs().max() < 0.25


@pytest.mark.parametrize("shape", [(2, 32, 96), (2, 96, 32)])
def test_muon_on_the_gram_matrix_equals_the_plain_iteration_in_float64(shape):
    generator = torch.Generator().manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    matrices = u * torch.logspace(0, -6, 32) @ vh  # A gradient's singular values span many orders of magnitude.
    assert (QUICK_ITERATION.fast(matrices) - orthogonalize(matrices.double())).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("shape", "block_size", "block"),
    [
        ((512, 640), 256, (256, 640)),
        ((2, 640, 512), 255, (640, 128)),
        ((192, 256), 255, (192, 256)),
        ((256, 256), 0, (256, 256)),
    ],
)
def test_muon_orthogonalizes_each_block_of_a_wide_matrix_alone(shape, block_size, block):
    def blocks(matrix):
        return torch.stack([part for strip in matrix.split(block[0], -2) for part in strip.split(block[1], -1)])

    weight = torch.zeros(shape)
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = -0.2 * math.sqrt(max(shape)) * orthogonalize(blocks(weight.grad).flatten(0, -3))
    Muon([weight], lr=1, weight_decay=0, runtime=CPU, block_size=block_size).step()
    torch.testing.assert_close(blocks(weight).flatten(0, -3), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("batch_size", "side"), [(1, 128), (16, 256)])
def test_pretraining_cuts_matrices_into_blocks_only_for_a_small_step(batch_size, side, pretraining, monkeypatch):
    sides = set()
    monkeypatch.setattr("kindling.trainer.muon.QUICK_ITERATION", lambda x: sides.add(min(x.shape[1:])) or x)
    flags = {"hidden_size": 256, "num_hidden_layers": 1, "max_seq_len": 64, "max_steps": 1, "val_fraction": 0}
    kindling("pretrain", **pretraining | flags, batch_size=batch_size)
    assert max(sides) == side


@pytest.mark.parametrize(("is_stored", "side"), [(True, 128), (False, 256)])
def test_a_run_resumes_with_its_blocks_and_an_older_one_with_none(is_stored, side, pretraining, tmp_path, monkeypatch):
    flags = {"hidden_size": 256, "num_hidden_layers": 1, "max_seq_len": 64, "batch_size": 1, "val_fraction": 0}
    interrupted(monkeypatch, "pretrain", 1, **pretraining | flags, max_steps=3)
    for path in [] if is_stored else (tmp_path / "out").rglob("run.json"):
        run = json.loads(path.read_text())
        del run["settings"]["muon_block_size"]
        path.write_text(json.dumps(run))
    sides = set()
    monkeypatch.setattr("kindling.trainer.muon.QUICK_ITERATION", lambda x: sides.add(min(x.shape[1:])) or x)
    kindling("pretrain", from_resume=1)
    assert max(sides) == side


def test_float16_backs_off_and_then_steps(pretraining, tmp_path, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **options: scaler(*args, 2.0**24, **options))
    kindling("pretrain", **pretraining, dtype="float16", max_steps=16, batch_size=1, log_interval=1)
    folder = tmp_path / "out/pretrain"
    stepped = ["grad_norm" in row for row in read_rows(folder / "metrics.jsonl")]
    assert (stepped[0], stepped[-1]) == (False, True)
    assert read_run(folder)["after"]["val_loss"] < read_run(folder)["before"]["val_loss"] - 0.05
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {torch.float32}


def test_a_loss_that_turns_nan_leaves_the_last_checkpoint_intact(pretraining, tmp_path, monkeypatch):
    loss, calls = NextTokenPrediction.loss, iter(range(1, 99))
    with monkeypatch.context() as patch:
        patch.setattr(
            NextTokenPrediction, "loss", lambda *args: Loss(loss(*args).total * (math.nan if next(calls) == 6 else 1))
        )
        said = refusal("pretrain", **pretraining, max_steps=9, batch_size=2, save_interval=2)
        assert "at step 6: the loss is no longer a number (NaN)" in said
    (checkpoint,) = (tmp_path / "out/pretrain/checkpoints").iterdir()
    assert checkpoint.name.endswith("04")
    assert all(weight.isfinite().all() for weight in load(checkpoint).backbone.parameters())


def test_metrics_reach_wandb_and_tensorboard(pretraining, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    kindling("pretrain --use_wandb --use_tensorboard", **pretraining, max_steps=3, wandb_project="my-project")
    folder = tmp_path / "out/pretrain"
    logged = [row["loss"] for row in read_rows(folder / "metrics.jsonl")]
    shown = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in shown] == pytest.approx(logged)
    stored = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(text.encode() in stored for text in ("my-project", json.dumps(logged[-1])))


def test_a_missing_extra_is_named_before_any_work(pretraining, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert '"kindling-lm[wandb]"' in refusal("pretrain --use_wandb", **pretraining)
    assert not (tmp_path / "out").exists()
