"""This script is the same as `kindling eval --task toolcall`."""

import sys

from kindling.app.cli import command
from kindling.app.commands.evaluation import EvalSettings, evaluate

if __name__ == "__main__":
    with command("eval", EvalSettings, ["--task", "toolcall", *sys.argv[1:]]) as settings:
        evaluate(settings)
