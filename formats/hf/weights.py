"""Convert between a checkpoint's tensors and those of transformers' module, a few at a time.

The two differ for many families. For example, experts are stored one by one and run stacked. transformers has the
rules for each family, but applies them only to a whole model in memory.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ...base.errors import UserError
from ..config import Config
from ..weights import LazyWeights, Weights, check_tensors, stored_tensors
from .modules import CausalLM

# Where multimodal checkpoints keep their text model, and what that is called on its own.
TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.": "",
    "lm_head.": "lm_head.",
}
OLD_BUFFERS = r"\.(inv_freq|masked_bias|(attn|attention)\.bias)$"  # Older checkpoints store these constants.

Converter = Callable[[Weights], Weights]  # It reads some of the given tensors, and returns those that it makes of them.


def from_checkpoint(causal_lm: CausalLM, config: Config, stored: Weights, source: object) -> Weights:
    """Return the tensors that the model needs, by their common names. Raise `UserError` if `stored` does not match."""
    stored = _text_model_weights(stored) if config.text_model_of else stored
    shapes = {name: tensor.to("meta") for name, tensor in stored.items()}
    converters = _converters(causal_lm, stored)
    converted = _convert_lazily(converters, stored, shapes)
    converted_shapes = _convert_lazily(converters, shapes, shapes)

    expected = dict(stored_tensors(causal_lm.module))
    source_of = _resolve_ties(causal_lm, converted, source)
    if config.task != "text":
        expected = {name: tensor for name, tensor in expected.items() if name.startswith(causal_lm.decoder_name)}
        expected |= config.zero_score_head()
    ignored = re.compile("|".join([OLD_BUFFERS, *(causal_lm.module._keys_to_ignore_on_load_unexpected or ())]))
    source_of = {name: found for name, found in source_of.items() if name in expected or not ignored.search(name)}

    def read(weights: Weights, name: str) -> Tensor:
        tensor = weights[source_of[name]]
        return tensor.T if name in causal_lm.transposed else tensor

    check_tensors(expected, LazyWeights(source_of, partial(read, converted_shapes)), source, "its config")
    return LazyWeights(map(causal_lm.common_name, expected), lambda name: read(converted, causal_lm.own_name(name)))


def to_checkpoint(causal_lm: CausalLM, config: Config, weights: Weights) -> Weights:
    """Return the tensors as transformers saves them."""
    shapes = {causal_lm.common_name(name): tensor.detach() for name, tensor in stored_tensors(causal_lm.module)}
    shapes |= config.zero_score_head()

    def revert(names: list[str], tensors: Weights) -> Weights:
        own = {causal_lm.own_name(name): tensors[name] for name in names}
        own = {name: tensor.T if name in causal_lm.transposed else tensor for name, tensor in own.items()}
        return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(causal_lm.module, own).items()}

    groups = defaultdict(list)  # No rule reaches from one block into another.
    for name in filter(shapes.__contains__, weights):
        block = re.match(r".*?\.\d+\.", name)
        groups[block[0] if block else name].append(name)
    return _convert_lazily([partial(revert, names) for names in groups.values()], weights, shapes)


def _convert_lazily(converters: Iterable[Converter], weights: Weights, shapes: Weights) -> Weights:
    """Return what the converters make of `weights`. `shapes` has the same tensors on the meta device."""
    converter_of = {name: converter for converter in converters for name in converter(shapes)}
    convert = lru_cache(maxsize=1)(lambda converter: converter(weights))
    return LazyWeights(converter_of, lambda name: convert(converter_of[name])[name])


def _text_model_weights(stored: Weights) -> Weights:
    """Return the text model of a multimodal checkpoint. A checkpoint that holds nothing else is returned as it is."""
    if not any("language_model." in name or "text_model." in name for name in stored):
        return stored
    names = {}
    for name in stored:
        if prefix := next((prefix for prefix in TEXT_PREFIXES if name.startswith(prefix)), None):
            names[TEXT_PREFIXES[prefix] + name.removeprefix(prefix)] = name
    return LazyWeights(names, lambda name: stored[names[name]])


def _converters(causal_lm: CausalLM, stored_names: Iterable[str]) -> list[Converter]:
    """Return one converter for each group of stored tensors that become the module's together."""
    module = causal_lm.module
    state = module.state_dict()
    rules = get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    operations = [rule for rule in rules if isinstance(rule, WeightConverter)]
    operation_of = {pattern: rule for rule in operations for pattern in rule.source_patterns}
    groups: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for name in sorted(stored_names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, operations, module.base_model_prefix, state)
        if name in state and target not in state:
            target, pattern = name, None
        groups[target].append((name, pattern))

    def convert(target: str, tensors: Weights) -> Weights:
        first_name, first_pattern = groups[target][0]
        if first_pattern is None:
            return {target: tensors[first_name]}
        operation = copy.deepcopy(operation_of[first_pattern])
        for name, pattern in groups[target]:
            operation.add_tensor(target, name, pattern, tensors[name])  # type: ignore[arg-type]
        results = operation.convert(target, model=module, config=module.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    return [partial(convert, target) for target in groups]


def _resolve_ties(causal_lm: CausalLM, weights: Weights, source: object) -> dict[str, str]:
    """Return the name under which each weight is found. A tied one may be stored under any of its names, or all."""
    state = causal_lm.module.state_dict(keep_vars=True)
    first_name = {id(tensor): name for name, tensor in stored_tensors(causal_lm.module)}
    source_of: dict[str, str] = {}
    for name in weights:
        first = first_name[id(state[name])] if name in state else name
        if first in source_of and not weights[source_of[first]].equal(weights[name]):
            raise UserError(f"{source}: its config ties {name} to {source_of[first]}, but they differ.")
        source_of.setdefault(first, name)
    return source_of
