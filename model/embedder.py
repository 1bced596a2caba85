"""An embedding model turns a text into a unit vector, so that texts of like meaning have a high dot product."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError

from ..base.errors import UserError
from ..device.kernels.attention import torch_attention_is_sound
from ..device.settings import DeviceSettings
from ..device.turns import device_turn
from ..formats.encoder import SavedEncoder

MAX_TOKENS = 2048  # Attention's cost grows with the square of this.
MAX_CHARS = 20 * MAX_TOKENS  # What lies past this could not fit, and is not tokenized.

Vectors = NDArray[np.float32]  # [texts, width]


class Embedder:
    """Threads may share it."""

    def __init__(self, saved: SavedEncoder, hardware: DeviceSettings) -> None:
        self.saved = saved
        self._tokenizer, self._network = _load(saved)
        config = self._network.config
        self.width: int = config.hidden_size
        self.max_tokens = min(MAX_TOKENS, saved.max_tokens or self._tokenizer.model_max_length)
        with device_turn():
            # Whole passages are computed as in training, so training's precision suits them.
            runtime = hardware.runtime(training_width=self.width)
            self.runtime = runtime = runtime.proved_for(self.width, 4 * self.width, training=False)
            head_dim = self.width // config.num_attention_heads
            if not torch_attention_is_sound(runtime.device, runtime.dtype, head_dim, min(self.max_tokens, 256)):
                self._network.set_attn_implementation("eager")
            self._network.to(runtime.device)
        self.batch_tokens = runtime.capabilities.micro_batch_tokens

    def tokenize(self, texts: Sequence[str], cut: bool = True) -> list[list[int]]:
        """Return each text's tokens. With `cut`, those past `max_tokens` are left out."""
        encodable = [text[:MAX_CHARS].encode(errors="replace").decode() for text in texts]
        limit = self.max_tokens if cut else None
        with device_turn():  # The tokenizer stores its options for each call, so threads take turns with it too.
            return list(self._tokenizer(encodable, truncation=cut, max_length=limit)["input_ids"]) if texts else []

    def queries(self, texts: Sequence[str]) -> Vectors:
        return self.embed(self.tokenize([self.saved.query_prompt + text for text in texts]))

    def documents(self, texts: Sequence[str]) -> Vectors:
        return self.embed(self.tokenize([self.saved.document_prompt + text for text in texts]))

    def embed(self, rows: Sequence[list[int]]) -> Vectors:
        """Return the vector of each row of tokens."""
        vectors = np.empty((len(rows), self.width), np.float32)
        for batch in self.batches(rows):
            vectors[batch] = self._pooled([rows[index] for index in batch])
        if not np.isfinite(vectors).all():
            raise UserError(f"{self.saved.name} gave vectors that are not numbers. Try --dtype float32.")
        return vectors

    def batches(self, rows: Sequence[list[int]]) -> Iterator[list[int]]:
        """Yield the indices of each batch's rows. Rows of like length go together, so that little is padding."""
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while waiting:
            size = max(1, self.batch_tokens // self._padded(len(rows[waiting[0]])))
            yield waiting[:size]
            del waiting[:size]

    def _padded(self, length: int) -> int:
        multiple = self.runtime.row_multiple
        return min(math.ceil(max(1, length) / multiple) * multiple, self.max_tokens)

    def _pooled(self, rows: list[list[int]]) -> Vectors:
        length = self._padded(max(map(len, rows)))
        ids = np.array([row + [self._tokenizer.pad_token_id or 0] * (length - len(row)) for row in rows])
        positions, ends = np.arange(length), np.array([[len(row)] for row in rows])
        is_token = positions < ends
        pooled = {"mean": is_token, "cls": is_token & (positions == 0), "lasttoken": positions == ends - 1}
        with device_turn(), torch.inference_mode():
            inputs, mask, weights = map(self.runtime.put, (ids, is_token, pooled[self.saved.pooling]))
            with self.runtime.autocast():
                hidden = self._network(input_ids=inputs, attention_mask=mask).last_hidden_state  # [rows, length, width]
            return F.normalize(hidden.float().where(weights[..., None], 0).sum(dim=1), dim=-1).cpu().numpy()


def _load(saved: SavedEncoder) -> tuple[Any, Any]:
    """Return transformers' tokenizer and network. Neither remote code nor a pickle is ever run."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    local: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved.folder, split_special_tokens=True, **local)
        network, report = transformers.AutoModel.from_pretrained(
            saved.folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **local
        )
    except (ValueError, OSError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The embedding model {saved.name} cannot be loaded: {reason} Choose another.") from None
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise UserError(f"The embedding model {saved.name} lacks the tensor {missing[0]}. Download it again.")
    return tokenizer, network
