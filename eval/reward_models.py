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
        self._folder, hub_id = locate_config(name, save_dir)
        config = read_json(self._folder / "config.json") if (self._folder / "config.json").is_file() else {}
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
        self._folder, self.fingerprint = download(hub_id, STOCK_FILES) if hub_id else self._folder, self._folder.name

    def score(self, replies: Replies) -> list[float]:
        """A solution is as good as its weakest step."""
        if self.reads_steps:
            steps = score_steps(self._ours, [(prompt, split_steps(reply)) for prompt, reply in replies])
            return [min(chances, default=0) for chances in steps]
        if self.saved:
            return score_replies(self._ours, replies)
        return [score for at in range(0, len(replies), AT_ONCE) for score in self._classify(replies[at : at + AT_ONCE])]

    @cached_property
    def _ours(self) -> LanguageModel:
        assert self.saved
        return self.saved.load(self.runtime)

    @cached_property
    def _stock(self) -> tuple[Any, Any]:
        import transformers

        transformers.logging.disable_progress_bar()
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, **options)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                self._folder, use_safetensors=True, dtype=self.runtime.dtype, **options
            )
        except (OSError, ValueError) as error:
            raise UserError(f"transformers cannot load {self.name}: {error}") from error
        return tokenizer, model.to(self.runtime.device).eval()

    @torch.no_grad()
    def _classify(self, replies: Replies) -> list[float]:
        """With no chat template, question and reply are read as a pair. Two labels give the second's log-odds."""
        tokenizer, model = self._stock
        if tokenizer.chat_template:
            chats = [[*prompt, {"role": "assistant", "content": reply}] for prompt, reply in replies]
            texts = [tokenizer.apply_chat_template(chats, tokenize=False)]
        else:
            texts = [[prompt[-1]["content"] for prompt, _ in replies], [reply for _, reply in replies]]
        longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 4096))
        options = {"padding": True, "truncation": True, "max_length": longest, "return_tensors": "pt"}
        inputs = tokenizer(*texts, add_special_tokens=not tokenizer.chat_template, **options)
        logits = model(**inputs.to(self.runtime.device)).logits.float()
        return list((logits[:, 0] if logits.size(1) == 1 else logits[:, 1] - logits[:, 0]).tolist())
