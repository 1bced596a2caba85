"""FSDP2: each rank keeps a shard of every block's weights, gradients and optimizer state.

A block's weights are gathered only while it runs. What is saved is unsharded, so it loads on any number of ranks.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..kernels.optimizers import has_foreach
from .world import World


def shard(model: nn.Module, blocks: nn.ModuleList, device: torch.device, world: World) -> None:
    """Shard the blocks. The other weights are replicated, since the head is used outside the forward pass."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(world.group, device.type)
    replicated = set(model.parameters()) - set(blocks.parameters())
    for block in blocks:
        sharded = fully_shard(block, mesh=mesh)
        sharded.set_gradient_divide_factor(1)  # Each rank's loss is its part of the mean already.
        sharded.set_force_sum_reduction_for_comms(True)
    fully_shard(model, mesh=mesh, ignored_params=replicated)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def gather_to_main(tensors: Mapping[str, Any], world: World) -> dict[str, Tensor]:
    """Return the full tensors on the main rank, and nothing on the others. Every rank must call this together."""
    full = ((name, tensor.full_tensor().cpu() if is_sharded(tensor) else tensor) for name, tensor in tensors.items())
    return {name: tensor for name, tensor in full if world.is_main}


def placed_like(whole: Tensor, weight: Any) -> Tensor:
    """Move a tensor to the weight's device. If it has the shape of a sharded weight, shard it the same way."""
    whole = whole.to(weight.device, copy=True)
    if not is_sharded(weight) or whole.shape != weight.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


def local_shard(tensor: Any) -> Tensor:
    own: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return own


@torch.no_grad()
def total_norm(tensors: Iterable[Tensor], world: World) -> Tensor:
    """Return the L2 norm of all the tensors together, whether they are replicated or sharded."""
    tensors = list(tensors)
    norm = _norm([tensor for tensor in tensors if not is_sharded(tensor)])
    if shards := [local_shard(tensor) for tensor in tensors if is_sharded(tensor)]:
        squares = _norm(shards).square()
        dist.all_reduce(squares, group=world.group)
        return (norm.square() + squares).sqrt()
    return norm


def _norm(tensors: list[Tensor]) -> Tensor:
    if not tensors or has_foreach(tensors[0].device):
        return nn.utils.get_total_norm(tensors)
    # An Apple GPU gives each result of a reduction to only one of its cores, so the rows' norms come first.
    row_norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    total: Tensor = torch.linalg.vector_norm(torch.cat(row_norms))
    return total
