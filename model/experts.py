"""A mixture of experts (Shazeer et al. 2017; Fedus et al. 2021): each token visits a few of several SwiGLU layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.kernels.grouped import ExpertGroups, has_grouped_kernel
from ..device.kernels.swiglu import Activation
from ..formats.config import ModelConfig


class Experts(nn.Module):
    def __init__(self, config: ModelConfig, activation: Activation) -> None:
        super().__init__()
        experts = config.num_experts
        width = config.hidden_size
        inner = config.intermediate_size
        self.activation = activation
        self.top_k = config.num_experts_per_tok
        self.renormalize = config.norm_topk_prob
        self.router = nn.Parameter(torch.empty(experts, width))
        self.gate_proj = nn.Parameter(torch.empty(experts, inner, width))
        self.up_proj = nn.Parameter(torch.empty(experts, inner, width))
        self.down_proj = nn.Parameter(torch.empty(experts, width, inner))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the router's probabilities [tokens, experts]."""
        probabilities = F.linear(x, self.router).float().softmax(dim=-1)
        gates, chosen = probabilities.topk(self.top_k)  # [tokens, top_k]
        if self.renormalize:
            # A lone gate renormalizes to 1 and would have no gradient. p / p.detach() is 1 too, but has one.
            gates = gates / (gates.detach() if self.top_k == 1 else gates.sum(dim=-1, keepdim=True))

        expert_ids = chosen.flatten()
        counts = _one_hot(expert_ids, len(self.router)).sum(0)
        groups = ExpertGroups(expert_ids, counts, has_grouped_kernel(x, self.gate_proj))
        inputs = x.index_select(0, groups.order // self.top_k)
        inner = self.activation(groups.linear(inputs, self.gate_proj), groups.linear(inputs, self.up_proj))
        outputs = groups.linear(inner, self.down_proj).index_select(0, groups.places)
        mixed = (outputs.unflatten(0, gates.shape) * gates.unsqueeze(-1).to(outputs.dtype)).sum(1)
        return mixed.to(x.dtype), probabilities


def balance_loss(probabilities: Tensor, attention_mask: Tensor, top_k: int) -> Tensor:
    """Return each row's load-balancing loss, averaged over the layers (Fedus et al. 2021, eq. 4). It is 1 when even.

    It is the number of experts times the sum over experts of (share of tokens x mean probability). `probabilities` is
    [layers, rows, length, experts]. Taken over the whole batch, the loss would depend on the micro-batch size.
    """
    experts = probabilities.size(-1)
    weights = (attention_mask / attention_mask.sum(dim=1, keepdim=True)).unsqueeze(-1)
    visited = _one_hot(probabilities.topk(top_k).indices, experts).sum(-2) / top_k
    return experts * ((visited * weights).sum(2) * (probabilities * weights).sum(2)).sum(-1).mean(0)


def _one_hot(indices: Tensor, count: int) -> Tensor:
    return indices.unsqueeze(-1) == torch.arange(count, device=indices.device)
