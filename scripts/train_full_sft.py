"""The same as `kindling sft`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("sft")
