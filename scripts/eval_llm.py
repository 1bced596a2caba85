"""This script is the same as `kindling eval`."""

from kindling.app.cli import command
from kindling.app.commands.evaluation import EvalSettings, evaluate

if __name__ == "__main__":
    with command("eval", EvalSettings) as settings:
        evaluate(settings)
