"""Build transformers' module for a config, and find its parts by their structure rather than by their names."""

import copy
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

# transformers advises on padding masks and optional CUDA kernels, which a user of Kindling cannot act on.
transformers.logging.set_verbosity_error()


class CausalLM(NamedTuple):
    """A causal language model whose parameters are on the meta device."""

    module: PreTrainedModel
    decoder_name: str  # The child that turns token ids into hidden states, such as "model" or "transformer".
    blocks_name: str  # The list of layers within the decoder, such as "layers" or "h".
    linear_layers: list[str]  # The blocks' layers that compute a plain product, by their names in the decoder.
    transposed: frozenset[str]  # The names of the matrices that checkpoints store as [inputs, outputs].

    @property
    def decoder(self) -> nn.Module:
        return self.module.get_submodule(self.decoder_name)

    @property
    def blocks(self) -> nn.Module:
        return self.decoder.get_submodule(self.blocks_name)

    def common_name(self, name: str) -> str:
        """Return a tensor's name with the decoder called "model", as it is in most families and all over Kindling."""
        first, dot, rest = name.partition(".")
        common = {self.decoder_name: "model", "head": "lm_head"}  # `Backbone` has another use for the name "head".
        return common.get(first, first) + dot + rest

    def own_name(self, common_name: str) -> str:
        """Undo `common_name`."""
        first, dot, rest = common_name.partition(".")
        own = {self.common_name(child): child for child, _ in self.module.named_children()}
        return own.get(first, first) + dot + rest


def parse_config(fields: dict[str, Any]) -> PreTrainedConfig:
    """Return transformers' own config for the contents of a config.json. It never looks for remote code."""
    config_class = CONFIG_MAPPING[fields["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(fields)))


def build_causal_lm(config: PreTrainedConfig) -> CausalLM:
    """Return transformers' own class for the config, with GPT-2's transposed layers made ordinary ones."""
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        module = model_class._from_config(config, dtype=torch.float32).eval()
    # Buffers such as RoPE's frequencies are in no checkpoint. transformers computes them when it initializes weights.
    for name, buffer in module.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    module.initialize_weights()
    module.tie_weights()

    lists = {name: each for name, each in module.named_modules() if isinstance(each, nn.ModuleList)}
    path = max(lists, key=lambda name: count_parameters(lists[name]))
    decoder_name, _, blocks_name = path.partition(".")
    linear_layers, transposed = [], set()
    for name, layer in list(lists[path].named_modules(prefix=blocks_name)):
        if isinstance(layer, Conv1D):
            transposed.add(f"{decoder_name}.{name}.weight")
            module.set_submodule(f"{decoder_name}.{name}", nn.Linear(layer.nx, layer.nf, device="meta"))
        if isinstance(layer, Conv1D) or (_is_plain_linear(layer) and not is_router(name)):
            linear_layers.append(name)
    # The decoder comes first, so that a tied matrix is known by its name there.
    module._modules = {decoder_name: module.get_submodule(decoder_name)} | module._modules
    return CausalLM(module, decoder_name, blocks_name, linear_layers, frozenset(transposed))


def _is_plain_linear(layer: nn.Module) -> bool:
    """Return whether a layer is `nn.Linear`, or a subclass that only computes the same product in another way."""
    return type(layer).__init__ is nn.Linear.__init__ and type(layer).__name__.endswith("Linear")


def is_router(name: str) -> bool:
    """Return whether a layer or a weight chooses experts. A small change to it changes the output by a jump."""
    return bool({"router", "gate"} & set(name.split(".")))


def is_stacked_experts(name: str, weight: Tensor) -> bool:
    return weight.dim() == 3 and "conv" not in name and min(weight.shape) > 1


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
