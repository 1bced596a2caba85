"""A loaded model, as plain data. `loading.py` makes and saves one."""

from dataclasses import dataclass, field

from ..device.runtime import Runtime
from ..formats.adapter import Adapter, BaseModelRef
from ..formats.lineage import Lineage
from ..text.tokenizer import Tokenizer
from .backbone import Backbone
from .prefix_cache import PrefixCache
from .runner import ModelRunner


@dataclass
class LanguageModel:
    """A network that is loaded on a device, with its tokenizer and its training history."""

    backbone: Backbone
    tokenizer: Tokenizer
    runtime: Runtime
    lineage: Lineage = field(default_factory=Lineage)
    lora: tuple[Adapter, BaseModelRef] | None = None  # The attached adapter and its base model.
    prefix_cache: PrefixCache | None = None  # Chat and the server keep earlier conversations' KV cache here.
    quantize: str | None = None  # "int8" or "int4" if it was loaded for generation in so few bits.
    runner_class: type[ModelRunner] = ModelRunner  # The fastest way to decode that gives the plain result.

    @property
    def context(self) -> int:
        """The length of the context window, in tokens."""
        return self.backbone.config.max_position_embeddings
