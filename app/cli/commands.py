"""Every command, by name, with what its --help says first."""

import difflib
import importlib
from typing import Any, NamedTuple, get_type_hints

from ...base.errors import UserError


class Command(NamedTuple):
    module: str
    action: str  # The name of a training stage there, or of a function that takes `settings`.
    summary: str
    example: str  # The arguments of a typical use.
    common_flags: str  # The flags that most people need, which --help lists first.


TUNING = "data_path system from_weight lora_rank epochs minutes learning_rate keep save_weight overwrite from_resume"
RL = "data_path from_weight reward reward_model_path lora_rank max_gen_len max_steps minutes save_weight from_resume"
PUBLIC = "HuggingFaceTB/SmolLM2-135M-Instruct"

GET_STARTED = {
    "quickstart": Command(
        "app.commands.quickstart", "quickstart", "train a small chat model in minutes, or run a recipe",
        "--data_path my_books/", "data_path config minutes save_dir",
    ),
    "inspect": Command(
        "app.commands.inspection", "inspect", "see what a model would be trained on in your data",
        "--data_path chats.jsonl", "data_path columns stage load_from",
    ),
    "synthesize": Command(
        "app.commands.synthesis", "synthesize", "have a teacher write rows from a table, documents or a description",
        "--data_path faq.csv --output rows.jsonl",
        "data_path system teacher decline output test_output minutes",
    ),
    "doctor": Command(
        "app.commands.doctor", "doctor", "check that this device computes correctly, and see what fits on it",
        "--device cuda", "",
    ),
}  # fmt: skip
TRAIN = {
    "tokenizer": Command(
        "trainer.tokenizer", "train_tokenizer", "train a tokenizer on your text",
        "--data_path my_books/ --vocab_size 4096", "data_path vocab_size",
    ),
    "pretrain": Command(
        "trainer.algorithms.pretrain", "PRETRAIN", "pretrain a model on plain text",
        "--data_path my_books/ --minutes 10", "data_path minutes epochs preset save_weight overwrite from_resume",
    ),
    "sft": Command(
        "trainer.algorithms.sft", "SFT", "fine-tune a model on conversations",
        f"--data_path chats.jsonl --from_weight {PUBLIC}", TUNING,
    ),
    "lora": Command(
        "trainer.algorithms.lora", "LORA", "fine-tune a LoRA adapter on conversations, in less memory",
        f"--data_path chats.jsonl --from_weight {PUBLIC}", f"{TUNING} base_dtype",
    ),
    "dpo": Command(
        "trainer.algorithms.dpo", "DPO", "train a model to prefer the chosen reply of each pair",
        "--data_path pairs.jsonl --from_weight full_sft", f"{TUNING} loss_type beta",
    ),
    "reward": Command(
        "trainer.algorithms.reward", "REWARD", "train a reward model, which scores replies",
        "--data_path pairs.jsonl --from_weight full_sft", TUNING,
    ),
    "prm": Command(
        "trainer.algorithms.prm", "PRM", "train a process reward model, which scores each step of a solution",
        "--data_path steps.jsonl --from_weight full_sft", TUNING,
    ),
    "distill": Command(
        "trainer.algorithms.distillation", "DISTILL", "train a student model on a teacher's predictions",
        "--data_path chats.jsonl --teacher full_sft --from_weight pretrain", f"teacher {TUNING}",
    ),
    "grpo": Command(
        "trainer.algorithms.grpo", "GRPO", "reinforce the best of several replies to each prompt",
        "--data_path problems.jsonl --reward answer format:0.2 --max_steps 100", RL,
    ),
    "ppo": Command(
        "trainer.algorithms.ppo", "PPO", "reinforce replies whose reward is higher than a critic expects",
        "--data_path prompts.jsonl --reward_model_path reward --max_steps 100", RL,
    ),
    "agent": Command(
        "trainer.algorithms.agent", "AGENT", "run GRPO over several turns, with real tools",
        "--data_path problems.jsonl --tools_file my_tools.py --max_steps 100", f"{RL} tools_file",
    ),
}  # fmt: skip
MEASURE = {
    "eval": Command(
        "app.commands.evaluation", "evaluate", "evaluate one model or several on a task",
        "--task math --data_path test.jsonl --load_from full_sft grpo", "load_from task data_path limit json",
    ),
    "list": Command(
        "app.commands.runs", "list_command", "list your runs, with their best and final results",
        "--save_dir out", "",
    ),
    "report": Command(
        "app.commands.report", "report", "write a page with runs' curves and results, and compare them",
        "lora lora_rank4 full_sft", "",
    ),
    "bench": Command(
        "benchmarks", "bench", "measure Kindling's speed against other tools on this machine",
        "decode", "benchmark json",
    ),
}  # fmt: skip
USE = {
    "chat": Command(
        "app.commands.chat", "chat", "chat with a model in the terminal",
        '--load_from lora --prompt "Who are you?"', "load_from prompt system temperature",
    ),
    "web": Command(
        "app.web", "web", "chat, train, compare and export in a browser",
        "--port 7860", "load_from save_dir port",
    ),
    "serve": Command(
        "app.server", "serve", "serve a model through an OpenAI-compatible API",
        "--load_from full_sft --port 8998", "load_from port host api_key",
    ),
    "fetch": Command(
        "app.commands.fetch", "fetch", "download a public model, and list it on the web page",
        PUBLIC, "model",
    ),
    "export": Command(
        "app.commands.export", "export", "write a model for llama.cpp, Ollama or transformers",
        "--load_from lora --output my-model.gguf", "load_from format quant minutes output system temperature",
    ),
}  # fmt: skip
SECTIONS = {"Get started": GET_STARTED, "Train": TRAIN, "Measure": MEASURE, "Use a model": USE}
COMMANDS = GET_STARTED | TRAIN | MEASURE | USE


def overview() -> str:
    """Return the text of `kindling --help`."""
    lines = ["usage: kindling COMMAND [flags]", "", "Example:", "  kindling quickstart"]
    for title, commands in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {name:<12}{command.summary}" for name, command in commands.items())]
    lines += ["", "`kindling COMMAND --help` lists a command's flags, and `kindling --version` prints the version."]
    return "\n".join(lines)


def find_command(name: str) -> tuple[Any, Any]:
    """Import a command, and return its settings class and its action."""
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else "See kindling --help."
        raise UserError(f"Unknown command {name!r}. {hint}")
    command = COMMANDS[name]
    action = getattr(importlib.import_module(f"...{command.module}", __package__), command.action)
    return (get_type_hints(action)["settings"] if callable(action) else action.settings), action
