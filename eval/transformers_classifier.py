"""Run a reward model with transformers, for an architecture that Kindling lacks, such as DeBERTa."""

from pathlib import Path
from typing import Any

import torch

from ..base.errors import UserError
from ..device.runtime import Runtime
from .scores import Replies

BATCH_SIZE = 16


class TransformersClassifier:
    def __init__(self, folder: Path) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **options)
            self._model = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, use_safetensors=True, **options
            )
        except (OSError, ValueError) as error:
            raise UserError(f"transformers cannot load the reward model in {folder}: {error}") from error

    @torch.no_grad()
    def score(self, replies: Replies, runtime: Runtime) -> list[float]:
        """Return each reply's logit. For a model with two labels, return the log-odds of the second."""
        model = self._model.to(runtime.device, runtime.dtype).eval()
        can_pad = self._tokenizer.pad_token_id is not None and model.config.pad_token_id is not None
        batch_size = BATCH_SIZE if can_pad else 1
        scores = []
        for start in range(0, len(replies), batch_size):
            inputs = self._tokenize(replies[start : start + batch_size]).to(runtime.device)
            logits = model(**inputs).logits.float()
            batch_scores = logits[:, 0] if logits.size(1) == 1 else logits[:, 1] - logits[:, 0]
            scores += batch_scores.tolist()
        return scores

    def _tokenize(self, replies: Replies) -> Any:
        """Tokenize each conversation with the chat template. Without one, question and reply are a text pair."""
        chats = []
        for prompt, reply in replies:
            chat = [{"role": turn["role"], "content": self._escape(turn["content"])} for turn in prompt]
            chats.append([*chat, {"role": "assistant", "content": self._escape(reply)}])

        tokenizer = self._tokenizer
        max_length = min(tokenizer.model_max_length, getattr(self._model.config, "max_position_embeddings", 4096))
        options = {"padding": len(chats) > 1, "truncation": True, "max_length": max_length, "return_tensors": "pt"}
        if tokenizer.chat_template:
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
            return tokenizer(texts, add_special_tokens=False, **options)
        questions = [chat[-2]["content"] for chat in chats]
        answers = [chat[-1]["content"] for chat in chats]
        return tokenizer(questions, answers, add_special_tokens=True, **options)

    def _escape(self, content: str) -> str:
        """Break up special tokens in the text, so that a policy cannot write the reward model's own."""
        for token in self._tokenizer.all_special_tokens:
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content
