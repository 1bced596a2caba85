"""Every device's attention gives the same result, in memory that grows with the tokens and not with a row's length."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kindling.device.kernels import attention, packed
from kindling.device.runtime import Runtime
from kindling.model.transformer import new_model
from simulated import simulate
from support import CPU, config, random_ids, random_model, with_capabilities

SEQUENCES = torch.tensor([[1] * 300 + [2] * 200 + [0] * 12, [3] * 40 + [4] * 472]).numpy()
COMPLETIONS = torch.tensor(
    [[0] * 100 + [1] * 150 + [2] * 50 + [0] * 212, [3] * 40 + [0] * 400 + [4] * 70 + [5] * 2]
).numpy()


def states_and_gradient(model, attend=None):
    hidden = model(random_ids(2, 512), attend).hidden
    return hidden, torch.autograd.grad(hidden.sin().sum(), model.head)


def test_long_packed_rows_get_no_mask_and_the_same_result(monkeypatch):
    model, results = random_model().backbone, []
    for longest in (512, 256):
        with_capabilities(monkeypatch, max_masked_length=longest)
        results.append(states_and_gradient(model, packed.packed_layout(SEQUENCES, COMPLETIONS, CPU)()))
        monkeypatch.setattr(packed, "additive_mask", lambda *_: pytest.fail("a mask"))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("window", [None, 40])
def test_a_cpu_takes_long_sequences_where_they_lie_with_the_same_result(window):
    model, sequences = random_model().backbone, packed.unpack(SEQUENCES, None)
    in_place = packed.separate_attention(sequences, CPU, window)
    assert not isinstance(in_place, packed.BucketedAttention)
    expected = states_and_gradient(model, packed.BucketedAttention(sequences, CPU, window))
    torch.testing.assert_close(states_and_gradient(model, in_place), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_recomputed_in_tiles_gives_the_same_gradient(is_packed, monkeypatch):
    monkeypatch.setattr(attention, "RECOMPUTED_TILE", 200)
    model, results = random_model().backbone, []
    for device in (nullcontext(), simulate("m1")):
        with device:
            attend = packed.packed_layout(SEQUENCES, COMPLETIONS, CPU)() if is_packed else None
            results.append(states_and_gradient(model, attend))
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def test_heads_that_flash_attention_does_not_take_are_packed_all_the_same(caplog):
    heads = torch.randn(3, SEQUENCES.size, 2, 264, generator=torch.Generator().manual_seed(0))
    expected = packed.packed_layout(SEQUENCES, None, CPU)()(*heads)
    with simulate("rtx4090"):
        attend = packed.packed_layout(SEQUENCES, None, Runtime(CPU.device, torch.bfloat16))()
        torch.testing.assert_close(attend(*heads.bfloat16()).float(), expected, atol=0.05, rtol=0)
        with pytest.raises(RuntimeError, match="at most 256"):
            packed.VARLEN_ATTENTION.fast(*heads.bfloat16(), attend._offsets, 512)
    assert not caplog.text


class PeakMemory(TorchDispatchMode):
    """It measures the most bytes that the tensors made under it hold at once, saved and temporary alike."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            storages = (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.live.update({storage: storage.nbytes() for storage in storages})
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_activations(shape, runtime, rows, length):
    """Return the peak bytes of a forward and a backward pass through the blocks."""
    model, ids = new_model(shape, seed=0), random_ids(rows, length)
    with runtime.autocast():
        model(ids)  # The first pass has the trials.
    attention._shared_causal_mask.cache_clear()
    with PeakMemory() as memory:
        with runtime.autocast():
            hidden = model(ids).hidden
        hidden.sum().backward()
    return memory.peak


def long_row_ratio(shape, name, **changes):
    with simulate(name, **changes):
        runtime = Runtime.choose("cpu", training_width=shape.hidden_size)
        return peak_activations(shape, runtime, 1, 4096) / peak_activations(shape, runtime, 4, 1024)


@pytest.mark.parametrize("name", ["m1", "m4"])
@pytest.mark.slow
def test_on_a_mac_a_long_row_takes_little_more_memory_than_as_many_tokens_in_short_rows(name):
    assert long_row_ratio(config(num_hidden_layers=1), name) <= 1.3


def test_torchs_own_attention_would_take_several_times_more_there(monkeypatch):
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")
    assert long_row_ratio(config(num_hidden_layers=1), "m1") > 3
