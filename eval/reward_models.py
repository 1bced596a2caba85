"""A model that judges replies: a reward model, a process reward model, or any stock sequence classifier."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..device.errors import UserError
from ..device.runtime import Runtime
from ..model.adapter_folder import fingerprint
from ..model.config_json import ARCHITECTURES
from ..model.folder import LanguageModel, SavedModel
from ..model.hub import download
from ..model.messages import Message
from ..model.reference import locate_config, open_model
from ..model.storage import read_json
from .judges import score_replies, score_steps, split_steps

STOCK_REWARD_MODEL = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
STOCK_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja")
AT_ONCE = 16

Replies = Sequence[tuple[list[Message], str]]  # Each with its prompt.


class RewardModel:
    """It is checked when it is made, and loaded onto `runtime` when it is first used."""

    runtime: Runtime

    def __init__(self, name: str, save_dir: Path) -> None:
        self.name, self.reads_steps = name, False
        self.saved: SavedModel | None = None
        folder, hub_id = locate_config(name, save_dir)
        config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
        if "auto_map" in config:
            raise UserError(
                f"{name} needs code of its own to run, and Kindling runs none. "
                f"Name a stock sequence classifier, such as {STOCK_REWARD_MODEL}."
            )
        if not config or config.get("model_type") in ARCHITECTURES:
            saved = open_model(name, save_dir)
            self.reads_steps = saved.config.task == "steps"
            self.saved = saved.require("steps" if self.reads_steps else "reward").merged()
            self.fingerprint = fingerprint(self.saved.weights)
            return
        if "ForSequenceClassification" not in str(config.get("architectures")) or len(config.get("id2label", ())) > 2:
            raise UserError(f"{name} is not a sequence classifier with one or two labels. Name a reward model.")
        self._stock = StockClassifier(download(hub_id, STOCK_FILES) if hub_id else folder)
        self.fingerprint = folder.name  # On the Hub, that is the commit.

    def score(self, replies: Replies) -> list[float]:
        """A solution is as good as its weakest step."""
        if self.reads_steps:
            steps = score_steps(self._ours, [(prompt, split_steps(reply)) for prompt, reply in replies])
            return [min(chances, default=0) for chances in steps]
        if self.saved:
            return score_replies(self._ours, replies)
        return self._stock.score(replies, self.runtime)

    @cached_property
    def _ours(self) -> LanguageModel:
        assert self.saved
        return self.saved.load(self.runtime)


class StockClassifier:
    """An architecture that Kindling does not have, such as DeBERTa, run by transformers."""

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
        """Two labels give the second's log-odds."""
        model, scores = self._model.to(runtime.device, runtime.dtype).eval(), []
        size = 1 if None in (self._tokenizer.pad_token_id, model.config.pad_token_id) else AT_ONCE
        for at in range(0, len(replies), size):
            logits = model(**self._inputs(replies[at : at + size]).to(runtime.device)).logits.float()
            scores += (logits[:, 0] if logits.size(1) == 1 else logits[:, 1] - logits[:, 0]).tolist()
        return scores

    def _inputs(self, replies: Replies) -> Any:
        """With no chat template, the question and the reply are read as a pair."""
        tokenizer = self._tokenizer
        turns = (
            [*((turn["role"], turn["content"]) for turn in prompt), ("assistant", reply)] for prompt, reply in replies
        )
        chats = [[{"role": role, "content": self._as_text(content)} for role, content in chat] for chat in turns]
        if tokenizer.chat_template:
            texts = [tokenizer.apply_chat_template(chats, tokenize=False)]
        else:
            texts = [[chat[place]["content"] for chat in chats] for place in (-2, -1)]
        longest = min(tokenizer.model_max_length, getattr(self._model.config, "max_position_embeddings", 4096))
        options = {"padding": len(chats) > 1, "truncation": True, "max_length": longest, "return_tensors": "pt"}
        return tokenizer(*texts, add_special_tokens=not tokenizer.chat_template, **options)

    def _as_text(self, content: str) -> str:
        """A policy must not be able to write the judge's control tokens."""
        for token in self._tokenizer.all_special_tokens:
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content
