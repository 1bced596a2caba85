"""Score replies with a reward model, a process reward model, or any transformers sequence classifier."""

import hashlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from ..base.errors import UserError
from ..base.files import read_json
from ..dataset.labeled import classification_group, steps_group
from ..dataset.records import Solution
from ..dataset.tokenizing import tokenize_record
from ..device.runtime import Runtime
from ..formats.adapter import fingerprint
from ..formats.config import ARCHITECTURES
from ..formats.hub import download
from ..formats.lookup import locate_config, open_model
from ..formats.run import read_run
from ..formats.saved_model import SavedModel
from ..model.forward import forward_in_batches, labeled_scores
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from ..text.messages import Message
from ..text.renderer import Renderer

EXAMPLE_REWARD_MODEL = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
CLASSIFIER_BATCH_SIZE = 16
CLASSIFIER_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja")

Replies = Sequence[tuple[list[Message], str]]  # Each item is a prompt and a reply to it.


def score_replies(model: LanguageModel, replies: Replies) -> list[float]:
    """Return a reward model's score for each reply.

    Consecutive replies to the same prompt share its computation. A conversation that is longer than the context is
    truncated on the left.
    """
    renderer = Renderer(model.tokenizer)
    groups = []
    for prompt, group in groupby(replies, key=lambda pair: pair[0]):
        sequences = [renderer.encode_chat([*prompt, {"role": "assistant", "content": reply}]) for _, reply in group]
        groups.append(classification_group([ids[-model.context :] for ids in sequences], renderer))
    return forward_in_batches(model, groups, labeled_scores).tolist()


def split_steps(reply: str) -> list[str]:
    """Split a reply into steps, one for each line that is not blank."""
    return [line for line in reply.splitlines() if line.strip()]


def score_steps(model: LanguageModel, solutions: Sequence[tuple[list[Message], list[str]]]) -> list[list[float]]:
    """Return, for each solution, the probability that each step is correct. Steps past the context get 0."""
    renderer = Renderer(model.tokenizer)
    groups = []
    steps_in_context = []
    for prompt, steps in solutions:
        # Every step is labeled as correct, only to mark the token where it ends.
        record = tokenize_record(Solution(prompt, steps, [True] * len(steps)), renderer)[0]
        count = sum(record.loss_mask[: model.context])
        steps_in_context.append(count)
        if count:
            groups.append(steps_group(record, model.context))
    per_solution = forward_in_batches(model, groups, labeled_scores).sigmoid().split(steps_in_context)
    return [
        probs.tolist() + [0.0] * (len(steps) - len(probs))
        for probs, (_, steps) in zip(per_solution, solutions, strict=True)
    ]


class RewardModel:
    """A model that scores replies. Creating one checks it, and it takes no device memory until it first scores.

    Kindling runs its own architectures and the models that it has trained, and transformers runs the rest.
    """

    def __init__(self, name: str, save_dir: Path) -> None:
        self.name = name
        self.saved: SavedModel | None = None  # This stays None if transformers runs the model.
        self.is_process_reward = False
        self._loaded: dict[Runtime, LanguageModel] = {}

        folder, hub_id = locate_config(name, save_dir)
        config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
        if "auto_map" in config:
            raise UserError(
                f"{name} needs code of its own to run (trust_remote_code), which Kindling never runs. "
                f"Choose a standard sequence classifier, such as {EXAMPLE_REWARD_MODEL}."
            )
        is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
        # transformers does not write the labels if they are its default two.
        num_labels = len(config.get("id2label", ())) or config.get("num_labels", 2)
        is_ours = config.get("model_type") in ARCHITECTURES or read_run(folder) is not None
        is_supported = is_ours and (num_labels == 1 or not is_classifier)

        if is_supported or not config:  # An adapter has no config.json.
            saved = open_model(name, save_dir)
            self.is_process_reward = saved.config.task == "steps"
            self.saved = saved.require("steps" if self.is_process_reward else "reward").merged()
            self.fingerprint = fingerprint(self.saved.weights)
        elif is_classifier and num_labels <= 2:
            self._classifier = TransformersClassifier(download(hub_id, CLASSIFIER_FILES) if hub_id else folder)
            # A folder from the Hub is named after its commit.
            self.fingerprint = folder.name if hub_id else _hash_weight_files(folder)
        else:
            raise UserError(f"{name} is not a sequence classifier with one or two labels. Choose a reward model.")

    def score(self, replies: Replies, runtime: Runtime) -> list[float]:
        """Return a score for each reply. A process reward model gives the score of the reply's weakest step."""
        if self.saved is None:
            return self._classifier.score(replies, runtime)
        if runtime not in self._loaded:
            self._loaded[runtime] = load_saved(self.saved, runtime)
        model = self._loaded[runtime]
        if self.is_process_reward:
            step_scores = score_steps(model, [(prompt, split_steps(reply)) for prompt, reply in replies])
            return [min(scores, default=0) for scores in step_scores]
        return score_replies(model, replies)


class TransformersClassifier:
    """A reward model of an architecture that Kindling lacks, such as DeBERTa."""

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
        batch_size = CLASSIFIER_BATCH_SIZE if can_pad else 1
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


def _hash_weight_files(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
