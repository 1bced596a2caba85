"""Every command, by name. One is imported only when it is wanted, so `kindling --help` needs no torch."""

import difflib
import importlib
from typing import Any, NamedTuple

from ..device.errors import UserError


class Command(NamedTuple):
    module: str
    settings: str
    action: str  # A function of the settings, or a training stage.
    summary: str


COMMANDS = {
    "quickstart": Command(
        "app.quickstart", "QuickstartSettings", "quickstart", "from text to a chat model in minutes; or a recipe"
    ),
    "inspect": Command(
        "app.inspection", "InspectSettings", "inspect", "see what a model would be taught from your data"
    ),
    "tokenizer": Command("trainer.tokenizer", "TokenizerSettings", "train_tokenizer", "train a tokenizer on your text"),
    "pretrain": Command("trainer.pretrain", "PretrainSettings", "PRETRAIN", "teach a model language from plain text"),
    "sft": Command("trainer.sft", "SftSettings", "SFT", "teach a model to chat, from conversations"),
    "lora": Command("trainer.lora", "LoraSftSettings", "LORA", "the same in less memory, by training a small adapter"),
    "dpo": Command("trainer.dpo", "DpoSettings", "DPO", "teach a model which of two replies is better"),
    "reward": Command("trainer.reward", "RewardSettings", "REWARD", "train a model that scores replies"),
    "prm": Command("trainer.prm", "PrmSettings", "PRM", "train a model that scores each step of a solution"),
    "distill": Command("trainer.distillation", "DistillSettings", "DISTILL", "teach a model from a better one"),
    "grpo": Command("trainer.grpo", "GrpoSettings", "GRPO", "reinforce the best of several replies to each prompt"),
    "ppo": Command("trainer.ppo", "PpoSettings", "PPO", "reinforce replies that earn more than a critic expects"),
    "agent": Command("trainer.agent", "AgentSettings", "AGENT", "GRPO over several turns, with real tools"),
    "eval": Command("app.evaluation", "EvalSettings", "evaluate", "measure one model or several on a task"),
    "report": Command("app.report", "ReportSettings", "report", "write a page of each run's curves and results"),
    "export": Command("app.export", "ExportSettings", "export", "write a model for llama.cpp, Ollama or transformers"),
    "chat": Command("app.terminal", "ChatSettings", "chat", "talk to a model in the terminal"),
    "web": Command("app.web", "WebSettings", "web", "chat with your models in a browser, and compare them"),
    "serve": Command("app.server", "ServeSettings", "serve", "serve a model with OpenAI's API"),
    "doctor": Command(
        "app.doctor", "DoctorSettings", "doctor", "check that this device computes rightly, and what fits"
    ),
    "bench": Command("app.bench", "BenchSettings", "bench", "measure Kindling beside a peer on this machine"),
}


def find_command(name: str) -> tuple[Any, Any]:
    """Its class of settings, and its action."""
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        raise UserError(f"Unknown command {name!r}. {f'Did you mean {close[0]}?' if close else 'See kindling --help.'}")
    command = COMMANDS[name]
    module = importlib.import_module(f"..{command.module}", __package__)
    return getattr(module, command.settings), getattr(module, command.action)
