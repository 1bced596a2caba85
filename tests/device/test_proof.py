"""A fast path is used only where it has been proved, and a run that loses one goes on."""

import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from itertools import count, product

import pytest
import torch
import torch.nn.functional as F

from kindling.app import api
from kindling.base.errors import UserError
from kindling.device.kernels.norm import with_norm_kernels
from kindling.device.kernels.x86.library import has_kernels
from kindling.device.proof import trial
from kindling.device.proof.fast_path import MODE_VARIABLE, FastPath, keep_proofs_in
from kindling.device.runtime import Runtime
from kindling.model import load
from kindling.model.batching.shared_prefix import LabeledCompletion, next_token_group
from kindling.model.forward import forward_in_batches, token_log_probs
from kindling.model.inference.scheduler import Scheduler
from kindling.model.loading import save
from plants import OTHER_PLANTS, PLANTS, planted, train
from simulated import simulate
from support import (
    CPU,
    MOE,
    ROOT,
    kindling,
    need,
    random_ids,
    random_model,
    read_run,
    refusal,
    sampled,
    with_capabilities,
)

pytestmark = pytest.mark.plants
FAULTS = pytest.mark.parametrize("fault", ["error", "wrong"])


@pytest.fixture(scope="module")
def lora(tuned, files):
    return {
        "from_weight": tuned,
        "data_path": files / "chats.jsonl",
        "max_steps": 4,
        "batch_size": 2,
        "learning_rate": 0.03,
    }


@pytest.fixture(scope="module")
def plain_run(lora):
    return cache(lambda *flags: train("lora", "none", **lora | dict(flags)))


PLANTS_THAT_RAISE = list(PLANTS)[::6]  # Every path's error is caught by the same code.


@pytest.mark.parametrize(
    ("name", "fault"),
    sampled(product(PLANTS, ("error", "wrong")), lambda name, fault: fault == "wrong" or name in PLANTS_THAT_RAISE),
)
@pytest.mark.slow
def test_a_run_with_a_planted_fault_names_the_path_and_follows_the_plain_run(name, fault, lora, plain_run):
    plant, runs = PLANTS[name], {}
    need("nf4" not in name or find_spec("bitsandbytes"), "bitsandbytes")
    plain = plain_run(*plant.flags.items())
    for mode in ("proved", "all"):
        with planted(plant, fault):
            runs[mode] = train("lora", mode, **lora | plant.flags)
    assert runs["proved"].follows(plain), runs["proved"].said
    (line,) = (line for line in runs["proved"].said.splitlines() if f"Going on without {plant.path} (" in line)
    assert ("a planted error" in line) == (fault == "error")
    assert f"torch {torch.__version__}" in line
    assert not runs["all"].follows(plain)


def use(name, tmp_path):
    """Return numbers that depend on the path."""
    runtime = Runtime(CPU.device, torch.bfloat16 if name == "grouped" else torch.float32)
    shape = MOE | {"num_experts_per_tok": 4} if name == "grouped" else {"hidden_size": 256, "intermediate_size": 512}
    model = random_model(runtime=runtime, **shape)
    if "-bit" in name or name == "x86 blocks":
        save(model, tmp_path / "model")
        model = load(
            tmp_path / "model",
            dtype="float32",
            quantize=f"int{name[0]}" if "-bit" in name else None,
            save_dir=tmp_path / str(len(list(tmp_path.iterdir()))),
        )
    ids = random_ids(1, 12)[0].tolist()
    if name in ("log-probabilities", "grouped"):
        return forward_in_batches(
            model, [next_token_group(ids[:4], [LabeledCompletion(ids[4:], ids[4:])])], token_log_probs
        )[:8]
    runner = Scheduler(model).runner
    if name == "shared prefix":
        runner.share_prefix(ids[:3], 3)
    start = runner.cache.prefix_len
    runner.prefill([0, 1], [ids[start:], ids[start:5]], [start, start])
    return torch.cat([runner.decode(ids[step : step + 2], [12 + step, 5 + step]) for step in range(3)])


@FAULTS
@pytest.mark.parametrize("name", OTHER_PLANTS)
def test_generating_and_scoring_outlive_a_planted_fault_too(name, fault, tmp_path, monkeypatch, caplog):
    plant = OTHER_PLANTS[name]
    if "x86" not in plant.path:
        with_capabilities(monkeypatch, x86_kernels=False)
    elif not has_kernels(CPU.device):
        pytest.skip("the kernel is for x86")
    if name == "4-bit tiles":  # torch's kernel would take its place, and round to bfloat16.
        with_capabilities(monkeypatch, int4_dtypes=(), int8_kernel=None)
    if name == "8-bit blocks":
        with_capabilities(monkeypatch, int8_kernel="blocks")

    def result(mode):
        monkeypatch.setenv(MODE_VARIABLE, mode)
        keep_proofs_in(None)
        return use(name, tmp_path)

    expected = result("none")
    with planted(plant, fault):
        assert torch.allclose(result("proved"), expected, atol=0.1)
        assert f"Going on without {plant.path} (" in caplog.text
        if fault == "wrong":
            assert not torch.allclose(result("all"), expected, atol=0.1)
        else:
            with pytest.raises(RuntimeError, match="planted"):
                result("all")


def test_every_fast_path_has_a_plant():
    """The compiler's is in test_recovery.py, two in test_x86*.py, and TF32's and the plain form's below."""
    files = (path for layer in ("device", "model", "trainer") for path in (ROOT / layer).rglob("*.py"))
    names = {name for path in files for name in re.findall(r'FastPath\(\s*"(.+?)"', path.read_text(encoding="utf-8"))}
    planted_paths = {plant.path for plant in (PLANTS | OTHER_PLANTS).values()}
    elsewhere = {"torch.compile", "TF32", "float32 arithmetic", "products in integers", "attention for x86"}
    assert names == planted_paths | elsewhere


def test_an_edited_equation_is_what_runs_with_or_without_gradients(caplog):
    def without_weight(x, weight, eps, dtype):
        return F.rms_norm(x, weight.shape, eps=eps) + 0 * weight

    edited, inputs = with_norm_kernels(without_weight), (torch.randn(3, 8), torch.randn(8), 1e-6, torch.float32)
    for is_training in (True, False):
        with torch.set_grad_enabled(is_training):
            assert torch.equal(edited(*inputs), without_weight(*inputs))
    assert "Going on without the one-pass norm" in caplog.text


@pytest.mark.parametrize("is_sound", [True, False])
def test_tf32_is_tried(is_sound, monkeypatch):
    from kindling.device.proof.arithmetic import TF32, layer_case

    linear = F.linear
    monkeypatch.setattr(
        F,
        "linear",
        lambda *inputs: linear(*inputs) * (1.1 if torch.backends.cuda.matmul.allow_tf32 and not is_sound else 1),
    )
    assert TF32.works(layer_case(CPU.device, torch.float32)) == is_sound
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("name", ["adamw", "8-bit rows"])
def test_a_path_that_is_much_slower_than_the_plain_form_is_dropped(name, lora, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(trial, "TIMING_SECONDS", 0)
    plant = (PLANTS | OTHER_PLANTS)[name]
    with planted(plant, "slow"):
        if name == "adamw":
            said = train("lora", "proved", **lora).said
        else:
            said = kindling("chat", load_from=lora["from_weight"], quantize="int8", prompt="a", max_new_tokens=1).err
    assert re.search(rf"Going on without {plant.path} \(.*times as long as the plain form", said)


def test_a_fault_at_other_sizes_than_the_runs_is_neither_met_nor_missed(lora, pretraining):
    plant = PLANTS["attention on a CPU"]._replace(
        applies=lambda query, *_, **__: query.size(-1) == 24 and query.size(2) > 150
    )
    flags = pretraining | {"hidden_size": 48, "num_attention_heads": 2, "max_steps": 1, "batch_size": 1}
    with planted(plant, "wrong"):
        assert "Going on without" not in train("pretrain", "proved", **flags).said
        assert "head_dim 24, queries 264" in train("pretrain", "proved", **flags | {"max_seq_len": 200}).said


def test_attention_that_sees_three_tokens_ahead_in_half_precision_is_found(lora, monkeypatch):
    """MPS did this, up to torch 2.12."""
    sdpa = F.scaled_dot_product_attention

    def leaking(query, key, value, mask=None, is_causal=False, **options):
        if is_causal:
            mask = torch.ones(query.size(2), key.size(2), dtype=torch.bool).tril(
                0 if query.dtype == torch.float32 else 3
            )
        return sdpa(query, key, value, mask, **options)

    from kindling.device.kernels.attention import FUSED_ATTENTION

    monkeypatch.setattr(F, "scaled_dot_product_attention", leaking)
    for dtype, is_sound in ((torch.float32, True), (torch.bfloat16, False)):
        heads = torch.zeros(1, 2, 100, 16, dtype=dtype)
        assert FUSED_ATTENTION.prove(FUSED_ATTENTION.case_of(heads, heads, heads, None)).is_fault != is_sound


@FAULTS
def test_a_precision_that_was_asked_for_and_fails_is_an_error(fault, lora, tmp_path):
    with planted(PLANTS["half precision"], fault):
        assert "--dtype bfloat16 cannot work here" in refusal("lora", **lora, dtype="bfloat16")
        assert "--dtype bfloat16 cannot work here" in refusal(
            "chat", load_from=lora["from_weight"], prompt="a", dtype="bfloat16"
        )
    assert not (tmp_path / "out/lora").exists()


@pytest.mark.parametrize("command", ["chat", "lora"])
def test_a_model_that_overflows_float16_runs_in_float32(command, files, tmp_path):
    model = random_model()
    model.backbone.layers[0].mlp.down_proj.weight.data *= 2e5
    save(model, tmp_path / "large")
    flags = {"from_weight": "large", "data_path": files / "chats.jsonl", "max_steps": 2}
    if command == "chat":
        flags = {"load_from": "large", "prompt": "a", "max_new_tokens": 2}
    with simulate("t4"):
        assert "Going on without half precision (float16, this qwen3 model)" in kindling(command, **flags).err
        assert "not finite" in refusal(command, **flags, dtype="float16", save_dir="other")
    if command == "lora":
        settings = read_run(tmp_path / "out/lora")["settings"]
        assert (settings["dtype"], settings["base_dtype"]) == ("float32", "float32")


@pytest.mark.parametrize("operator", ["linear", "embedding"])
def test_only_a_device_that_gets_the_plain_form_wrong_stops_the_run(operator, lora, tmp_path, monkeypatch):
    kernel = getattr(F, operator)
    with monkeypatch.context() as patch:
        patch.setattr(
            F,
            operator,
            lambda x, weight, *rest: kernel(x, weight, *rest) * (1.1 if weight.dtype == torch.float32 else 1),
        )
        assert "cannot be trusted" in refusal("lora", **lora)
    assert not (tmp_path / "out/lora").exists()
    kindling("lora", **lora)  # The failure was not stored, since a repair need not change the driver.


@pytest.fixture
def trials(monkeypatch):
    tried, run = [], trial.Trial.run
    monkeypatch.setattr(trial.Trial, "run", lambda self: tried.append(self.path.name) or run(self))
    return tried


@pytest.mark.parametrize("command", ["lora", "chat"])
def test_a_second_run_tries_nothing_and_still_says_what_is_off(command, lora, trials):
    flags = (
        lora | {"overwrite": 1}
        if command == "lora"
        else {"load_from": lora["from_weight"], "prompt": "a", "max_new_tokens": 2}
    )
    with planted(PLANTS["norm"], "wrong"):
        kindling(command, **flags)
        assert "the fused norm" in trials
        trials.clear()
        assert "Going on without the fused norm" in kindling(command, **flags).err
    assert trials == []


def test_the_python_api_keeps_its_proofs_too(tuned, trials, tmp_path):
    for _ in range(2):
        trials.clear()
        api.generate(api.load(tuned, save_dir=tmp_path / "mine"), "a", max_new_tokens=2)
    assert (trials, len(list(tmp_path.glob("mine/.cache/fast-paths-*")))) == ([], 1)


DOUBLING = FastPath("doubling", lambda x: x + x, lambda x: 2 * x, lambda draw: (draw(4, 4),), max_slowdown=float("inf"))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "9.0"),
        ("kindling.device.proof.ledger", "driver_name", lambda device: "newer"),
        ("kindling.device.proof.ledger", "device_name", lambda device: "another"),
    ],
)
def test_another_torch_driver_or_device_is_tried_again(owner, name, value, trials, monkeypatch):
    for changed in (False, False, True):
        if changed:
            monkeypatch.setattr(*([f"{owner}.{name}"] if isinstance(owner, str) else [owner, name]), value)
        keep_proofs_in("out")
        DOUBLING(torch.ones(1))
    assert trials == ["doubling"] * 2


def test_a_damaged_or_unwritable_cache_costs_only_the_trials(trials, tmp_path):
    keep_proofs_in("out")
    DOUBLING(torch.ones(1))
    (file,) = tmp_path.glob("out/.cache/*")
    file.write_bytes(b'[]\n\xff\n{"path": 1}\n' + file.read_bytes()[:-9])
    (tmp_path / "a file").touch()
    for save_dir in ("out", "out", "a file"):
        keep_proofs_in(save_dir)
        assert DOUBLING(torch.ones(1)) == 2
    assert len(trials) == 3


def test_a_kernel_that_aborts_the_process_is_left_out_of_the_next_run():
    code = """
import logging, os, torch
from dataclasses import replace
from kindling.device import capabilities
from kindling.device.proof.fast_path import FastPath, keep_proofs_in
capabilities.KNOWN[torch.device("cpu")] = capabilities.GPU
keep_proofs_in("out")
print(FastPath("doubling", lambda x: os._exit(134), lambda x: 2 * x, lambda draw: (draw(4),))(torch.ones(())).item())
"""
    first, second = (subprocess.run([sys.executable, "-c", code], capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, second.returncode, second.stdout) == (134, 0, "2.0\n")
    assert "an earlier run ended during its trial (to try it again, delete .cache/fast-paths-" in second.stderr


@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), torch.OutOfMemoryError("out of memory")])
def test_an_interrupted_trial_counts_against_no_path(interruption, monkeypatch):
    def interrupted(x):
        raise interruption

    with_capabilities(monkeypatch, accelerator=True)
    starts = count()  # The process that wrote the file then seems to have ended.
    monkeypatch.setattr("kindling.device.proof.ledger._process", lambda pid: [pid, next(starts)])
    keep_proofs_in("out")
    with pytest.raises(type(interruption)):
        FastPath("doubling", interrupted, DOUBLING.plain, DOUBLING.example)(torch.ones(1))
    keep_proofs_in("out")
    assert DOUBLING.works(DOUBLING.case_of(torch.ones(1)))


def test_a_kernel_that_raises_after_passing_is_dropped_and_a_callers_mistake_is_not_its_fault(caplog):
    def picky(x):
        if len(x) == 5:
            raise RuntimeError("no kernel for five")
        return x @ torch.ones(4)

    path = FastPath("summing", picky, lambda x: x @ torch.ones(4), DOUBLING.example, max_slowdown=float("inf"))
    with pytest.raises(RuntimeError, match="size mismatch"):
        path(torch.ones(2, 3))
    assert path.works(path.case_of(torch.ones(2, 4))) and not caplog.text
    assert path(torch.ones(5, 4)).tolist() == [4] * 5
    assert "no kernel for five" in caplog.text


@pytest.mark.parametrize("checkpointing", [0, 1])
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_kernel_that_raises_only_in_the_real_pass_is_found_and_dropped(method, checkpointing, lora, plain_run):
    calls = count()
    plant = PLANTS["swiglu"]._replace(attribute=method, applies=lambda _, x, *rest: len(x) > 100 and next(calls) > 0)
    with planted(plant, "error"):
        run = train("lora", "proved", **lora, gradient_checkpointing=checkpointing)
    assert run.follows(plain_run()), run.said
    assert re.findall(r"Going on without (.*?) \(", run.said) == [plant.path]


def test_an_error_that_no_path_explains_keeps_its_traceback(lora, monkeypatch):
    def broken(algorithm, batch):
        raise RuntimeError("a bug")

    monkeypatch.setattr("kindling.trainer.algorithms.sft.NextTokenPrediction.loss", broken)
    with pytest.raises(RuntimeError, match="a bug"):
        kindling("lora", **lora)


def test_a_kernel_that_leaves_the_device_unusable_is_left_out_of_the_next_run(monkeypatch):
    def unusable(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def poison(x):
        patch.setattr(torch.Tensor, "item", unusable)
        unusable()

    path = FastPath("doubling", poison, DOUBLING.plain, DOUBLING.example)
    keep_proofs_in("out")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Run the command again"):
        path(torch.ones(1))
    keep_proofs_in("out")
    assert path(torch.ones(1)) == 2


def test_a_right_kernel_is_kept_where_the_plain_form_does_not_fit():
    def plain(x):
        if x.dtype == torch.float16:
            raise torch.OutOfMemoryError("out of memory")
        return 2 * x

    assert FastPath("doubling", DOUBLING.fast, plain, DOUBLING.example)(torch.ones(1).half()) == 2


@pytest.mark.parametrize("flags", [{}, {"gradient_checkpointing": 1, "lora_dropout": 0.2}])
def test_trials_change_no_bit_of_a_run(flags, lora):
    assert train("lora", "proved", **lora | flags).losses == train("lora", "all", **lora | flags).losses


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv(MODE_VARIABLE, "0")
    with pytest.raises(UserError, match="proved, all or none"):
        Runtime.choose("cpu")
