"""Whether a device computes the right numbers. A tiny model runs there, and its plain equations on the CPU."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dataset.packing import Batch
from ..dataset.trees import Branch, continuations
from ..device.errors import UserError
from ..device.packed import LONGEST_MASKED_ROW
from ..device.runtime import Runtime
from ..model.config import ModelConfig
from ..model.folder import LanguageModel
from ..model.generation import Decoder
from ..model.loss import cross_entropy_sum
from ..model.presets import with_experts
from ..model.sampling import Sampling, next_tokens
from ..model.tokenizer import Tokenizer
from ..model.transformer import new_model
from ..model.vocabulary import SMALLEST_VOCABULARY, train_bpe
from .branches import branch_log_probs, measure_all
from .likelihood import labelled_states
from .plain import plain_logits

CONFIG = ModelConfig(SMALLEST_VOCABULARY, 64, 2, 4, 2, 32, 128)
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}  # Of a relative error.
LENGTH = 48


class Finding(NamedTuple):
    check: str
    fault: str | None  # None where it passed.


def require_sound(runtime: Runtime, experts: bool) -> None:
    """The short form, which runs before training."""
    for check, fault in examine(runtime, experts):
        if fault:
            raise UserError(
                f"{runtime} fails the {check} check: {fault}. Training would learn from wrong numbers. "
                "Try --dtype float32 or a newer torch, and see `kindling doctor`."
            )


def examine(runtime: Runtime, experts: bool = False) -> Iterator[Finding]:
    """In half precision every expert is visited, since rounding could otherwise change which are."""
    config = with_experts(CONFIG, 4, 2 if runtime.dtype == torch.float32 else 4) if experts else CONFIG
    probe = cache(partial(Probe, config, runtime))
    checks = {
        "causality": Probe.causality,
        "packed isolation": Probe.isolation,
        "forward": Probe.forward,
        "gradients": Probe.gradients,
        "shared prompts": Probe.shared_prompts,
        "sampling": Probe.sampling,
    }
    for name, check in checks.items():
        yield attempt(name, lambda: check(probe()))  # noqa: B023  It is called at once.


def attempt(name: str, check: Callable[[], str | None]) -> Finding:
    try:
        return Finding(name, check())
    except Exception as error:  # noqa: BLE001  A missing kernel or driver can raise anything, and is to be reported.
        return Finding(name, f"it raised {type(error).__name__}: {str(error)[:300]}")


class Probe:
    """Each check returns what is wrong, or None."""

    def __init__(self, config: ModelConfig, runtime: Runtime) -> None:
        transformer, generator = new_model(config, seed=0), torch.Generator().manual_seed(0)
        with torch.no_grad():
            for weight in transformer.parameters():  # So that each one matters.
                weight.add_(0.05 * torch.randn(weight.shape, generator=generator))
        self.weights = {name: weight.clone().requires_grad_() for name, weight in transformer.state_dict().items()}
        self.model = LanguageModel(transformer.to(runtime.device), probe_tokenizer(), runtime)
        self.ids = torch.randint(config.vocab_size, (LONGEST_MASKED_ROW + 64,), generator=generator)
        self.config, self.runtime, self.tolerance = config, runtime, TOLERANCE[runtime.dtype]

    def causality(self) -> str | None:
        """With gradients and without, since the kernels differ."""
        ids = self.ids[:LENGTH]
        for training, place in ((True, 21), (False, 21), (False, 34)):
            changed = torch.cat([ids[:place], ids[place:].flip(0)])
            with torch.set_grad_enabled(training):
                moved = _error(self._states(changed)[place - 1], self._states(ids)[place - 1])
            if not moved <= self.tolerance / 4:
                return f"attention sees the future: later tokens moved a position's state by {moved:.2%}"
        return None

    def isolation(self) -> str | None:
        """In a short row and a long one, since the kernels differ."""
        for ids in (self.ids[:LENGTH], self.ids):
            documents = 1 + (torch.arange(len(ids)) >= len(ids) - 20).long()
            moved = _error(self._states(ids, documents)[-20:], self._states(ids[-20:]))
            if not moved <= self.tolerance:
                return f"in a packed row of {len(ids)}, a document differs by {moved:.2%} from itself alone"
        return None

    def forward(self) -> str | None:
        with self.runtime.autocast():
            logits = self.model.transformer.logits(self._states(self.ids[:LENGTH]))
        return self._compare("the logits", logits, self._plain(self.ids[:LENGTH]))

    def gradients(self) -> str | None:
        """Of a plain row and of a packed one."""
        ids, transformer = self.ids[:LENGTH], self.model.transformer
        for documents in (None, torch.arange(LENGTH) // (LENGTH // 2) + 1):
            with self.runtime.autocast():
                loss = cross_entropy_sum(
                    self._states(ids, documents), transformer.head, self.runtime.put(ids.flip(0)), 32
                )
            found = torch.autograd.grad(loss, list(transformer.parameters()))
            logits = torch.cat([self._plain(part) for part in ids.chunk(1 if documents is None else 2)])
            right = torch.autograd.grad(
                F.cross_entropy(logits, ids.flip(0), reduction="sum"), list(self.weights.values())
            )
            for name, one, other in reversed(list(zip(self.weights, found, right, strict=True))):
                if fault := self._compare(f"the gradient of {name}", one, other):
                    return fault
        return None

    def shared_prompts(self) -> str | None:
        prompt, replies = self.ids[:20].tolist(), [part.tolist() for part in self.ids[20:].split(60)]
        for some in (replies[:2], replies):  # A short row and a long one.
            found = measure_all(self.model, [continuations(prompt, [Branch(r, r) for r in some])], branch_log_probs)
            right = torch.stack([self._plain_log_probs(prompt, reply).sum() for reply in some])
            if fault := self._compare("the log-probabilities of replies", found, right, 0.1):
                return fault
        return None

    def sampling(self) -> str | None:
        decoder = Decoder(self.model, record_log_probs=True)
        sampling = Sampling(temperature=1, top_p=1, max_new_tokens=6, seed=0)
        completions = [decoder.add(self.ids[:length].tolist(), sampling) for length in (3, 17, 30)]
        while decoder.busy:
            decoder.step()
        found = torch.tensor([value for completion in completions for value in completion.log_probs])
        right = torch.cat([self._plain_log_probs(completion.prompt, completion.ids) for completion in completions])
        chances = self.runtime.put(torch.tensor([0, 0.25, 0, 0.75, 0]).log().expand(8, 5).contiguous())
        if next_tokens(chances, sampling, [], [(n + 0.5) / 8 for n in range(8)]).tolist() != [1] * 2 + [3] * 6:
            return "tokens are not drawn by their probabilities"
        return self._compare("the log-probabilities from the cache", found, right, 0.25)

    def _states(self, ids: Tensor, documents: Tensor | None = None) -> Tensor:
        numbers = torch.ones_like(ids) if documents is None else documents
        batch = Batch(ids[None], ids[None], numbers[None], isolated=documents is not None)
        with self.runtime.autocast():
            return labelled_states(self.model, batch).hidden

    def _plain(self, ids: Tensor) -> Tensor:
        return plain_logits(self.config, self.weights, ids)

    def _plain_log_probs(self, prompt: list[int], reply: list[int]) -> Tensor:
        logits = self._plain(torch.tensor(prompt + reply))[len(prompt) - 1 : -1, : len(self.model.tokenizer)]
        return -F.cross_entropy(logits, torch.tensor(reply), reduction="none")

    def _compare(self, what: str, found: Tensor, right: Tensor, strictness: float = 1) -> str | None:
        error = _error(found, right)
        return None if error <= strictness * self.tolerance else f"{what}: {error:.2%} away from the plain equations"


def _error(found: Tensor, right: Tensor) -> float:
    found, right = (tensor.detach().float().cpu() for tensor in (found, right))
    return float((found - right).norm() / right.norm())


@cache
def probe_tokenizer() -> Tokenizer:
    return train_bpe(["a"], SMALLEST_VOCABULARY)
