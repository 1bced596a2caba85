"""The `kindling` command. Each subcommand is imported only when it runs, so `kindling --help` needs no torch."""

import difflib
import errno
import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..device.errors import UserError
from .console import printable, show_logs


class Command(NamedTuple):
    module: str
    settings: str
    action: str  # A function of the settings, or a training stage.
    summary: str


COMMANDS = {
    "quickstart": Command(
        "app.quickstart", "QuickstartSettings", "quickstart", "from text to a chat model in a few minutes"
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


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        listing = "\n".join(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items())
        print(f"usage: kindling COMMAND [flags]\n\n{listing}\n\n`kindling COMMAND --help` lists a command's flags.")
        return
    run(arguments[0], arguments[1:])


def run(name: str, argv: Sequence[str] | None = None) -> None:
    """A user's mistake ends in one message and exit status 2. Anything else is a bug, and keeps its traceback."""
    show_logs()
    try:
        _dispatch(name, sys.argv[1:] if argv is None else argv)
    except UserError as error:
        _fail(str(error))
    except BrokenPipeError:
        sys.exit(141)  # Whoever was reading, such as `head`, has had enough.
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG):
            _fail(
                f"The disk is full ({error}). What was saved before is intact: "
                "free some space, then run again (training: with --from_resume 1)."
            )
        _fail(
            f"{error.filename}: {error.strerror}. Check the path and its permissions." if error.filename else str(error)
        )
    except RuntimeError as error:
        from ..device.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail("Out of memory. Try a smaller --batch_size, --max_seq_len or model, or --gradient_checkpointing 1.")
    except KeyboardInterrupt as stop:
        logging.getLogger("kindling").info(str(stop) or "Stopped.")
        sys.exit(getattr(stop, "exit_status", 130))


def _dispatch(name: str, argv: Sequence[str]) -> None:
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        raise UserError(f"Unknown command {name!r}. {f'Did you mean {close[0]}?' if close else 'See kindling --help.'}")
    from ..device.choice import choose_device
    from ..device.ranks import joined
    from ..trainer.algorithm import Stage
    from ..trainer.train import train
    from .flags import parse

    command = COMMANDS[name]
    module = importlib.import_module(f"..{command.module}", __package__)
    settings = parse(getattr(module, command.settings), argv, f"kindling {name}", command.summary)
    action = getattr(module, command.action)
    if not isinstance(action, Stage):
        action(settings)
        return
    with joined(choose_device(settings.device)) as ranks:
        if not ranks.leads:
            logging.getLogger("kindling").setLevel(logging.ERROR)
        train(action, settings, ranks)


def _fail(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
