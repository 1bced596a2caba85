"""A mixture of experts (Shazeer et al. 2017; Fedus et al. 2021): each token visits a few of several SwiGLU layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.kernels import grouped_linear
from .config import ModelConfig
from .swiglu import swiglu


class Experts(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        experts, width, inner = config.num_experts, config.hidden_size, config.intermediate_size
        self.per_token, self.renormalise = config.num_experts_per_tok, config.norm_topk_prob
        self.router = nn.Parameter(torch.empty(experts, width))
        self.gate_proj = nn.Parameter(torch.empty(experts, inner, width))
        self.up_proj = nn.Parameter(torch.empty(experts, inner, width))
        self.down_proj = nn.Parameter(torch.empty(experts, width, inner))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the router's probabilities [rows, length, experts]."""
        probabilities = F.linear(x, self.router).float().softmax(dim=-1)
        gates, chosen = probabilities.flatten(0, 1).topk(self.per_token)  # [tokens, per_token]
        if self.renormalise:
            # A lone gate renormalises to 1 and would have no gradient. p / p.detach() is 1 too, but has one.
            gates = gates / (gates.detach() if self.per_token == 1 else gates.sum(dim=-1, keepdim=True))

        order = chosen.flatten().argsort(stable=True)  # Visits sorted by expert, so that each gets one product.
        counts = _one_hot(chosen.flatten(), len(self.router)).sum(0)
        visits = x.flatten(0, 1).index_select(0, order // self.per_token)
        inner = swiglu(grouped_linear(visits, self.gate_proj, counts), grouped_linear(visits, self.up_proj, counts))
        outputs = grouped_linear(inner, self.down_proj, counts).index_select(0, order.argsort())
        mixed = (outputs.unflatten(0, gates.shape) * gates.unsqueeze(-1).to(outputs.dtype)).sum(1)
        return mixed.view(x.shape).to(x.dtype), probabilities


def balance_loss(probabilities: Tensor, real: Tensor, per_token: int) -> Tensor:
    """Fedus et al. 2021, eq. 4: experts x sum over experts of (share of visits x mean probability). 1 when even.

    `probabilities` is [layers, rows, length, experts] and `real` is [rows, length]. The result is one value per row,
    averaged over layers: taken over the whole batch it would depend on the micro-batch size.
    """
    experts = probabilities.size(-1)
    weights = (real / real.sum(dim=1, keepdim=True)).unsqueeze(-1)
    visited = _one_hot(probabilities.topk(per_token).indices, experts).sum(-2) / per_token
    return experts * ((visited * weights).sum(2) * (probabilities * weights).sum(2)).sum(-1).mean(0)


def _one_hot(indices: Tensor, count: int) -> Tensor:
    return indices.unsqueeze(-1) == torch.arange(count, device=indices.device)
