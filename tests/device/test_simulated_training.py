"""Training on each simulated device follows the plain float32 path."""

import math
from itertools import product
from random import Random

import pytest
import torch
from simulated_runs import chat_on, largest_difference, train_on
from torch.utils._python_dispatch import TorchDispatchMode

from kindling.dataset.starter import judgements
from kindling.device.kernels import linear, swiglu
from kindling.device.proof.fast_path import MODE_VARIABLE
from kindling.device.runtime import Runtime
from kindling.model import Sampling, generate
from kindling.model.inference.scheduler import Scheduler
from kindling.trainer.loop import Loop
from simulated import DEVICES, Graph, simulate
from support import CPU, kindling, random_model, read_run, sampled, write_rows

STAGES = ["pretrain", "lora", "dpo", "grpo"]
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 1e-2}


@pytest.fixture(scope="module")
def flags_of(pretraining, spaces, files, tmp_path_factory):
    rng = Random(0)
    pairs = write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", [judgements.pair(rng) for _ in range(4)])
    tuned = {"from_weight": spaces["from_weight"]}
    stages = {
        "pretrain": pretraining,
        "lora": tuned | {"data_path": files / "chats.jsonl"},
        "dpo": tuned | {"data_path": pairs, "learning_rate": 1e-3},
        # With one update for each rollout, the loss would not depend on the weights.
        "grpo": spaces | {"max_steps": 2, "max_gen_len": 6, "updates_per_batch": 2, "learning_rate": 3e-3},
    }
    return {stage: {"max_steps": 3, "batch_size": 4, "val_fraction": 0} | flags for stage, flags in stages.items()}


@pytest.fixture(scope="module")
def plain(flags_of, tmp_path_factory):
    """For each stage, the losses in float32 on the CPU, and the tokens that it sampled."""
    folder, runs = tmp_path_factory.mktemp("plain"), {}
    for stage, flags in flags_of.items():
        tape = []
        runs[stage] = train_on(None, stage, folder / stage, tape, **flags), tape
    return runs


@pytest.mark.parametrize(
    ("stage", "name"),
    sampled(
        product(STAGES, DEVICES),
        lambda stage, name: (
            name == "t4" or (name, stage) in (("m4", "grpo"), ("m1", "lora"), ("rtx4090", "lora"), ("rx6600", "lora"))
        ),
    ),
)
def test_the_loss_follows_the_plain_one_and_the_model_chats(stage, name, flags_of, plain, tmp_path):
    expected, tape = plain[stage]
    losses = train_on(name, stage, tmp_path / "run", tape, **flags_of[stage])
    assert largest_difference(losses, expected) <= TOLERANCE[read_run(tmp_path / "run")["settings"]["dtype"]]
    assert chat_on(name, tmp_path / "run", "Once upon a time", max_new_tokens=4)


@pytest.mark.parametrize("stage", STAGES)
def test_a_wrong_gradient_would_not_follow_it(stage, flags_of, plain, tmp_path, monkeypatch):
    monkeypatch.setenv(MODE_VARIABLE, "all")
    backward = swiglu._SwiGLUFunction.backward
    monkeypatch.setattr(swiglu._SwiGLUFunction, "backward", staticmethod(lambda ctx, grad: backward(ctx, -grad)))
    expected, tape = plain[stage]
    losses = train_on("m4", stage, tmp_path / "run", tape, **flags_of[stage])
    assert largest_difference(losses, expected) > TOLERANCE["bfloat16"]


@pytest.mark.parametrize("name", ["m4", "rtx4090", "a770"])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_dpo_starts_at_ln_2_in_bfloat16(name, lora_rank, flags_of, tmp_path):
    """A beta this large would show the least difference in rounding between the policy and the reference."""
    flags = flags_of["dpo"] | {"max_steps": 1, "batch_size": 2, "accumulation_steps": 2, "beta": 5}
    (first,) = train_on(name, "dpo", tmp_path / "run", [], **flags, lora_rank=lora_rank)
    assert read_run(tmp_path / "run")["settings"]["dtype"] == "bfloat16"
    assert first == pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.filterwarnings("error:MPS")
def test_growing_the_kv_cache_does_not_warn_on_a_mac():
    with simulate("m4"):
        (completion,) = generate(random_model(), [[5, 6, 7]], Sampling(temperature=0, max_new_tokens=2))
        with pytest.raises(UserWarning, match="padding"):
            torch.nn.functional.pad(torch.ones(1, 1, 1, 1), [1] * 8)
    assert completion.ids


def test_an_expanded_tensor_is_pinned(caplog):
    expanded = torch.arange(3).expand(2, 3)
    with simulate("rtx4090"):
        assert CPU.put(expanded).equal(expanded) and not caplog.text
        with pytest.raises(RuntimeError, match="single memory location"):
            expanded.pin_memory()


def test_cuda_graphs_are_kept_from_one_rl_step_to_the_next(flags_of, monkeypatch):
    step, captures = Loop.step, []

    def counted(loop, learning_rate):
        before, metrics = Graph.captures, step(loop, learning_rate)
        captures.append(Graph.captures - before)
        return metrics

    monkeypatch.setattr(Loop, "step", counted)
    with simulate("rtx4090"):
        kindling("grpo", **flags_of["grpo"] | {"max_steps": 3, "max_gen_len": 2, "updates_per_batch": 1})
    assert captures[0] > 0
    assert captures[1:] == [0, 0]


def test_a_kept_graph_samples_from_the_updated_weights():
    def sample(scheduler):
        completion = scheduler.add([5, 6, 7], Sampling(temperature=0, max_new_tokens=4))
        while scheduler.busy:
            scheduler.step()
        return completion.log_probs

    with simulate("rtx4090"):
        model = random_model(runtime=Runtime(CPU.device, torch.bfloat16))
        kept = Scheduler(model, record_log_probs=True)
        sample(kept)
        with torch.no_grad():
            for weight in model.backbone.parameters():
                weight.mul_(1.2)
        expected, captures = sample(Scheduler(model, record_log_probs=True, use_graphs=False)), Graph.captures
        assert sample(kept) != pytest.approx(expected, abs=1e-2)
        kept.runner.sync_weights()
        assert (sample(kept), Graph.captures) == (expected, captures)


def test_a_rollout_casts_each_weight_once_and_gives_linear_layers_2d_inputs(monkeypatch):
    """On MPS, an input of [rows, 1, width] is several times slower."""
    product, dimensions, casts = linear.linear, set(), []
    monkeypatch.setattr(linear, "linear", lambda x, *rest: dimensions.add(x.dim()) or product(x, *rest))
    with simulate("m4"):
        model = random_model(runtime=Runtime(CPU.device, torch.bfloat16))
        matrices = {weight.data_ptr() for weight in model.backbone.blocks.parameters() if weight.dim() == 2}

        class Casts(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, arguments=(), options=None):
                if operator is torch.ops.aten._to_copy.default and arguments[0].data_ptr() in matrices:
                    casts.append(arguments[0].data_ptr())
                return operator(*arguments, **options or {})

        with Casts():
            (completion,) = generate(model, [[5, 6, 7]], Sampling(temperature=0, max_new_tokens=6))
    assert (len(completion.ids), sorted(casts), dimensions) == (6, sorted(matrices), {2})
