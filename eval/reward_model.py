"""Score replies with a reward model, a process reward model, or any transformers sequence classifier."""

import hashlib
from pathlib import Path

from ..base.errors import UserError
from ..base.files import read_json
from ..device.runtime import Runtime
from ..formats.adapter import fingerprint
from ..formats.config import ARCHITECTURES
from ..formats.hub import download
from ..formats.lineage import read_run
from ..formats.lookup import locate_config, open_model
from ..formats.saved_model import SavedModel
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from .scores import Replies, score_replies, score_steps, split_steps
from .transformers_classifier import TransformersClassifier

EXAMPLE_REWARD_MODEL = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
CLASSIFIER_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja")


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


def _hash_weight_files(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
