"""Gradients that are added in place equal those that autograd accumulates."""

import pytest
import torch

from kindling.device.kernels.accumulation import accumulating_in_place
from kindling.device.kernels.cross_entropy import cross_entropy_sum
from support import random_ids, random_model


def loss_of(transformer, ids, chunk=16):
    return cross_entropy_sum(transformer(ids).hidden.flatten(0, 1), transformer.head, ids.flatten().flip(0), chunk)


def gradients_after(transformer, weights, chunk):
    transformer.zero_grad()
    with accumulating_in_place(weights):
        for ids in random_ids(3, 24).split(1):
            (0.3 * loss_of(transformer, ids, chunk)).backward()
    return {name: weight.grad for name, weight in transformer.named_parameters()}


@pytest.mark.parametrize("chunk", [5, 16])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": False}, {"model_type": "qwen2"}])
def test_accumulating_in_place_does_not_change_the_gradient(changes, checkpointing, chunk):
    transformer = random_model(**changes).backbone
    transformer.gradient_checkpointing = checkpointing
    in_place = gradients_after(transformer, transformer.parameters(), chunk)
    torch.testing.assert_close(in_place, gradients_after(transformer, [], chunk), atol=1e-4, rtol=1e-4)


def test_autograd_is_bypassed_only_inside_the_context():
    transformer, ids = random_model().backbone, random_ids(1, 24)
    weights = [transformer.head, transformer.layers[0].mlp.up_proj.weight]
    with accumulating_in_place(weights):
        assert torch.autograd.grad(loss_of(transformer, ids), weights, allow_unused=True) == (None, None)
    returned = torch.autograd.grad(loss_of(transformer, ids), weights)
    torch.testing.assert_close(list(returned), [weight.grad for weight in weights], atol=1e-4, rtol=1e-4)
