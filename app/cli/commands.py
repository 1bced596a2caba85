"""Every command, by name, with what its --help says first."""

import difflib
import importlib
from typing import Any, NamedTuple

from ...base.errors import UserError


class Command(NamedTuple):
    summary: str
    module: str
    settings: str
    action: str  # A function of the settings, or a training stage.
    example: str  # The arguments of a typical use.
    common_flags: str  # The flags that most people need, which --help lists first.


TUNING = "data_path system from_weight lora_rank epochs minutes learning_rate keep save_weight overwrite from_resume"
RL = "data_path from_weight reward reward_model_path lora_rank max_gen_len max_steps minutes save_weight from_resume"
PUBLIC = "HuggingFaceTB/SmolLM2-135M-Instruct"

GET_STARTED = {
    "quickstart": Command(
        "train a small chat model in minutes, or run a recipe",
        "app.commands.quickstart", "QuickstartSettings", "quickstart",
        "--data_path my_books/", "data_path config minutes save_dir",
    ),
    "inspect": Command(
        "see what a model would be trained on in your data",
        "app.commands.inspection", "InspectSettings", "inspect",
        "--data_path chats.jsonl", "data_path columns stage load_from",
    ),
    "synthesize": Command(
        "have a teacher model write questions and answers about your documents",
        "app.commands.synthesis", "SynthesizeSettings", "synthesize",
        "--data_path my_notes/ --teacher ibm-granite/granite-4.0-350m --output pairs.jsonl",
        "data_path teacher output test_output minutes",
    ),
    "doctor": Command(
        "check that this device computes correctly, and see what fits on it",
        "app.commands.doctor", "DoctorSettings", "doctor",
        "--device cuda", "",
    ),
}  # fmt: skip
TRAIN = {
    "tokenizer": Command(
        "train a tokenizer on your text",
        "trainer.tokenizer", "TokenizerSettings", "train_tokenizer",
        "--data_path my_books/ --vocab_size 4096", "data_path vocab_size",
    ),
    "pretrain": Command(
        "pretrain a model on plain text",
        "trainer.algorithms.pretrain", "PretrainSettings", "PRETRAIN",
        "--data_path my_books/ --minutes 10", "data_path minutes epochs preset save_weight overwrite from_resume",
    ),
    "sft": Command(
        "fine-tune a model on conversations",
        "trainer.algorithms.sft", "SftSettings", "SFT",
        f"--data_path chats.jsonl --from_weight {PUBLIC}", TUNING,
    ),
    "lora": Command(
        "fine-tune a LoRA adapter on conversations, in less memory",
        "trainer.algorithms.lora", "LoraSftSettings", "LORA",
        f"--data_path chats.jsonl --from_weight {PUBLIC}", f"{TUNING} base_dtype",
    ),
    "dpo": Command(
        "train a model to prefer the chosen reply of each pair",
        "trainer.algorithms.dpo", "DpoSettings", "DPO",
        "--data_path pairs.jsonl --from_weight full_sft", f"{TUNING} loss_type beta",
    ),
    "reward": Command(
        "train a reward model, which scores replies",
        "trainer.algorithms.reward", "RewardSettings", "REWARD",
        "--data_path pairs.jsonl --from_weight full_sft", TUNING,
    ),
    "prm": Command(
        "train a process reward model, which scores each step of a solution",
        "trainer.algorithms.prm", "PrmSettings", "PRM",
        "--data_path steps.jsonl --from_weight full_sft", TUNING,
    ),
    "distill": Command(
        "train a student model on a teacher's predictions",
        "trainer.algorithms.distillation", "DistillSettings", "DISTILL",
        "--data_path chats.jsonl --teacher full_sft --from_weight pretrain", f"teacher {TUNING}",
    ),
    "grpo": Command(
        "reinforce the best of several replies to each prompt",
        "trainer.algorithms.grpo", "GrpoSettings", "GRPO",
        "--data_path problems.jsonl --reward answer format:0.2 --max_steps 100", RL,
    ),
    "ppo": Command(
        "reinforce replies whose reward is higher than a critic expects",
        "trainer.algorithms.ppo", "PpoSettings", "PPO",
        "--data_path prompts.jsonl --reward_model_path reward --max_steps 100", RL,
    ),
    "agent": Command(
        "run GRPO over several turns, with real tools",
        "trainer.algorithms.agent", "AgentSettings", "AGENT",
        "--data_path problems.jsonl --tools_file my_tools.py --max_steps 100", f"{RL} tools_file",
    ),
}  # fmt: skip
MEASURE = {
    "eval": Command(
        "evaluate one model or several on a task",
        "app.commands.evaluation", "EvalSettings", "evaluate",
        "--task math --data_path test.jsonl --load_from full_sft grpo", "load_from task data_path limit json",
    ),
    "list": Command(
        "list your runs, with their best and final results",
        "app.commands.runs", "ListSettings", "list_command",
        "--save_dir out", "",
    ),
    "report": Command(
        "write a page with runs' curves and results, and compare them",
        "app.commands.report", "ReportSettings", "report",
        "lora lora_rank4 full_sft", "",
    ),
    "bench": Command(
        "measure Kindling's speed against other tools on this machine",
        "benchmarks", "BenchSettings", "bench",
        "decode", "benchmark json",
    ),
}  # fmt: skip
USE = {
    "chat": Command(
        "chat with a model in the terminal",
        "app.commands.chat", "ChatSettings", "chat",
        '--load_from lora --prompt "Who are you?"', "load_from prompt system temperature",
    ),
    "web": Command(
        "chat, train, compare and export in a browser",
        "app.web", "WebSettings", "web",
        "--port 7860", "load_from save_dir port",
    ),
    "serve": Command(
        "serve a model through an OpenAI-compatible API",
        "app.server", "ServeSettings", "serve",
        "--load_from full_sft --port 8998", "load_from port host api_key",
    ),
    "fetch": Command(
        "download a public model, and list it on the web page",
        "app.commands.fetch", "FetchSettings", "fetch",
        PUBLIC, "model",
    ),
    "export": Command(
        "write a model for llama.cpp, Ollama or transformers",
        "app.commands.export", "ExportSettings", "export",
        "--load_from lora --output my-model.gguf", "load_from format quant output system temperature",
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
    module = importlib.import_module(f"...{command.module}", __package__)
    return getattr(module, command.settings), getattr(module, command.action)
