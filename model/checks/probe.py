"""A small model on a device, and checks that compare its results with the plain equations on the CPU."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...device.choice import HOST
from ...device.runtime import Runtime
from ..backbone import Backbone
from ..batching.batch import Batch
from ..batching.shared_prefix import LabeledCompletion, next_token_group
from ..config import ModelConfig
from ..forward import completion_log_probs, forward_in_batches, labeled_states
from ..frozen import FrozenLinear, build_frozen
from ..inference.generation import Decoder
from ..inference.sampling import Sampling, next_tokens
from ..io.folder import LanguageModel
from ..io.weights import build_model, to_hf_weights
from ..lora import adaptable_layers, attach, new_adapter
from ..loss import IGNORED, cross_entropy_sum, label_log_probs
from ..text.tokenizer import Tokenizer
from ..text.vocabulary import MIN_VOCAB_SIZE, train_bpe
from ..transformer import new_model
from .plain import plain_hidden_states

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}  # These bound a relative error.
QUANTIZATION_TOLERANCE = 0.15  # nf4 is off by about a tenth.
SHORT_ROW = 48


class Probe:
    """Each check returns its fault, or None."""

    def __init__(self, config: ModelConfig, runtime: Runtime, base_dtype: str | None = None) -> None:
        """Shrink a config. With `base_dtype`, the model is a LoRA adapter on a base that is stored in that type."""
        self.runtime = runtime
        self.base_dtype = base_dtype
        self.config = _small_config(config, runtime.dtype)
        self.tolerance = TOLERANCE[runtime.dtype]
        generator = torch.Generator().manual_seed(0)
        self.source = new_model(self.config, seed=0)
        with torch.no_grad():
            for weight in self.source.parameters():  # Norms and biases are moved too, so that each one matters.
                weight.add_(0.05 * torch.randn(weight.shape, generator=generator))
        self.model = self.build(self.runtime)
        self.trained = {name: w for name, w in self.model.transformer.named_parameters() if w.requires_grad}
        self.trained_on_cpu = {
            name: w.detach().to(HOST, copy=True).requires_grad_() for name, w in self.trained.items()
        }
        long_row = self.runtime.capabilities.max_masked_length + 64
        self.ids = torch.randint(self.config.vocab_size, (long_row,), generator=generator)

    def check_causality(self) -> str | None:
        """Check with gradients and without, since the kernels differ."""
        ids = self.ids[:SHORT_ROW]
        for training, position in ((True, 21), (False, 21), (False, 34)):
            changed = torch.cat([ids[:position], ids[position:].flip(0)])
            with torch.set_grad_enabled(training):
                moved = _error(self._states(changed)[position - 1], self._states(ids)[position - 1])
            if not moved <= self.tolerance / 4:
                return f"attention sees the future: later tokens moved a position's state by {moved:.2%}"
        return None

    def check_isolation(self) -> str | None:
        """Check in a short row and a long one, since the kernels differ."""
        for ids in (self.ids[:SHORT_ROW], self.ids):
            sequence_ids = 1 + (torch.arange(len(ids)) >= len(ids) - 20).long()
            moved = _error(self._states(ids, sequence_ids)[-20:], self._states(ids[-20:]))
            if not moved <= self.tolerance:
                return f"in a packed row of {len(ids)}, a document differs by {moved:.2%} from itself alone"
        return None

    def check_forward(self) -> str | None:
        for name, layer in self._frozen_layers().items():
            error = _error(layer.dequantize(torch.float32), self.source.get_parameter(f"{name}.weight"))
            if not error <= QUANTIZATION_TOLERANCE:
                return f"{name}, held in {self.base_dtype}, is {error:.0%} away from what was stored"
        ids = self.ids[:SHORT_ROW]
        with self.runtime.autocast():
            logits = self.model.transformer.logits(self._states(ids))
        return self.compare("the logits", logits, self._plain_logits(ids))

    def check_gradients(self) -> str | None:
        """Check a plain row with the loss that pretraining uses, and a packed row with the one that DPO and RL use."""
        ids, head = self.ids[:SHORT_ROW], self.model.transformer.head
        labels, halves = self.runtime.put(ids.flip(0)), torch.arange(SHORT_ROW) // (SHORT_ROW // 2) + 1
        with self.runtime.autocast():
            plain_loss = cross_entropy_sum(self._states(ids), head, labels, 32)
            packed_loss = -label_log_probs(self._states(ids, halves), head, labels, 32).sum()
        for loss, documents in ((plain_loss, [ids]), (packed_loss, ids.chunk(2))):
            logits = torch.cat([self._plain_logits(document) for document in documents])
            if fault := self._compare_gradients(loss, F.cross_entropy(logits, ids.flip(0), reduction="sum")):
                return fault
        return None

    def check_long_rows(self) -> str | None:
        found, expected = self._states(self.ids), self._plain_states(self.ids)
        direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
        return self.compare("the hidden states", found, expected) or self._compare_gradients(
            (found * self.runtime.put(direction)).sum(), (expected * direction).sum()
        )

    @torch.no_grad()
    def check_shared_prompts(self) -> str | None:
        """Check in a short row and a long one. Only each reply's last tokens are scored, which keeps this quick."""
        prompt, replies = self.ids[:20].tolist(), [part.tolist() for part in self.ids[20:].tensor_split(8)]
        for some in ([reply[:20] for reply in replies[:2]], replies):
            completions = [LabeledCompletion(reply, [IGNORED] * (len(reply) - 8) + reply[-8:]) for reply in some]
            found = forward_in_batches(self.model, [next_token_group(prompt, completions)], completion_log_probs)
            expected = torch.stack([self._plain_log_probs(prompt + reply[:-8], reply[-8:]).sum() for reply in some])
            if fault := self.compare("the log-probabilities of replies", found, expected, strictness=0.2):
                return fault
        return None

    @torch.no_grad()
    def check_sampling(self) -> str | None:
        """Check the weights as training holds them and, unless they are frozen, in the type that chatting does."""
        sampling = Sampling(temperature=1, top_p=1, max_new_tokens=6, seed=0)
        logits = self.runtime.put(torch.tensor([0, 0.25, 0, 0.75, 0]).log().repeat(8, 1))
        if next_tokens(logits, sampling, self.runtime.put((torch.arange(8) + 0.5) / 8)).tolist() != [1] * 2 + [3] * 6:
            return "tokens are not drawn by their probabilities"
        models = [self.model]
        if not self.base_dtype:
            weights = to_hf_weights(self.source.state_dict())
            models.append(self._on_device(build_model(self.config, weights, self.runtime.device, self.runtime.dtype)))
        for model in models:
            decoder = Decoder(model, record_log_probs=True)
            completions = [decoder.add(self.ids[:length].tolist(), sampling) for length in (3, 17, 30)]
            while decoder.busy:
                decoder.step()
            found = torch.tensor([value for completion in completions for value in completion.log_probs])
            expected = [self._plain_log_probs(each.prompt, each.ids, len(model.tokenizer)) for each in completions]
            if fault := self.compare("the log-probabilities from the cache", found, torch.cat(expected), 0.25):
                return fault
        return None

    def check_compiling(self) -> str | None:
        """Check the gradients once more, with the blocks compiled."""
        for block in self.model.transformer.blocks:
            block.compile()
        ids = self.ids[:SHORT_ROW]
        with self.runtime.autocast():
            loss = cross_entropy_sum(self._states(ids), self.model.transformer.head, self.runtime.put(ids.flip(0)), 32)
        return self._compare_gradients(loss, F.cross_entropy(self._plain_logits(ids), ids.flip(0), reduction="sum"))

    def build(self, runtime: Runtime) -> LanguageModel:
        weights = to_hf_weights(self.source.state_dict())
        if not self.base_dtype:
            return self._on_device(build_model(self.config, weights, runtime.device, torch.float32), runtime)
        transformer = build_frozen(self.config, weights, runtime, self.base_dtype)
        adapter = new_adapter(self.config, adaptable_layers(self.config), rank=16, alpha=16, dropout=0, seed=0)
        generator = torch.Generator().manual_seed(0)
        for _, b in adapter.matrices.values():  # At zero, B would give A no gradient to check.
            b.normal_(std=0.05, generator=generator)
        attach(transformer, adapter)
        return self._on_device(transformer, runtime)

    def _on_device(self, transformer: Backbone, runtime: Runtime | None = None) -> LanguageModel:
        return LanguageModel(transformer, probe_tokenizer(), runtime or self.runtime)

    def _states(self, ids: Tensor, sequence_ids: Tensor | None = None) -> Tensor:
        is_packed = sequence_ids is not None
        batch = Batch(
            ids[None], ids[None], (torch.ones_like(ids) if sequence_ids is None else sequence_ids)[None], is_packed
        )
        with self.runtime.autocast():
            return labeled_states(self.model, batch.to(self.runtime)).hidden

    def _frozen_layers(self) -> dict[str, FrozenLinear]:
        modules = self.model.transformer.named_modules()
        return {name.removesuffix(".base"): layer for name, layer in modules if isinstance(layer, FrozenLinear)}

    def _plain_weights(self) -> dict[str, Tensor]:
        """Return the weights on the CPU. A frozen matrix is rounded as it is stored, and its adapter is added."""
        if not self.base_dtype:
            return self.trained_on_cpu
        weights = {name: w.to(HOST, torch.float32) for name, w in self.model.transformer.state_dict().items()}
        for name, layer in self._frozen_layers().items():
            update = self.trained_on_cpu[f"{name}.b"] @ self.trained_on_cpu[f"{name}.a"]
            weights[f"{name}.weight"] = layer.dequantize(torch.float32).to(HOST) + update
            if layer.bias is not None:
                weights[f"{name}.bias"] = layer.bias.to(HOST)
        return weights

    def _plain_states(self, ids: Tensor) -> Tensor:
        return plain_hidden_states(self.config, self._plain_weights(), ids)

    def _plain_logits(self, ids: Tensor, last: int | None = None) -> Tensor:
        weights = self._plain_weights()
        hidden = plain_hidden_states(self.config, weights, ids)[-(last or len(ids)) :]
        return torch.cat([hidden @ part.T for part in weights["embed_tokens.weight"].split(8192)], dim=1)

    def _plain_log_probs(self, prompt: list[int], reply: list[int], vocab_size: int | None = None) -> Tensor:
        logits = self._plain_logits(torch.tensor(prompt + reply[:-1]), last=len(reply))[:, :vocab_size]
        return -F.cross_entropy(logits, torch.tensor(reply), reduction="none")

    def _compare_gradients(self, loss: Tensor, plain_loss: Tensor) -> str | None:
        found = torch.autograd.grad(loss, list(self.trained.values()))
        expected = torch.autograd.grad(plain_loss, list(self.trained_on_cpu.values()))
        # The last layer comes first, so that the fault is named where it begins.
        for name, one, other in reversed(list(zip(self.trained, found, expected, strict=True))):
            if fault := self.compare(f"the gradient of {name}", one, other):
                return fault
        return None

    def compare(self, what: str, found: Tensor, expected: Tensor, strictness: float = 1) -> str | None:
        error = _error(found, expected)
        return None if error <= strictness * self.tolerance else f"{what}: {error:.2%} away from the plain equations"


def _small_config(config: ModelConfig, dtype: torch.dtype) -> ModelConfig:
    """Shrink all that does not choose a kernel. In half precision every expert is used, lest rounding choose others."""
    queries_per_key = config.num_attention_heads // config.num_key_value_heads
    kv_heads = 2 if queries_per_key <= 2 else 1
    experts = min(config.num_experts, 4)
    return ModelConfig(
        model_type=config.model_type,
        vocab_size=max(config.vocab_size, MIN_VOCAB_SIZE),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=kv_heads * queries_per_key,
        num_key_value_heads=kv_heads,
        head_dim=config.head_dim,
        intermediate_size=128,
        num_experts=experts,
        num_experts_per_tok=min(experts, 2) if dtype == torch.float32 else experts,
    )


def _error(found: Tensor, expected: Tensor) -> float:
    found, expected = (tensor.detach().float().cpu() for tensor in (found, expected))
    return float((found - expected).norm() / expected.norm())


@cache
def probe_tokenizer() -> Tokenizer:
    return train_bpe(["a"], MIN_VOCAB_SIZE)
