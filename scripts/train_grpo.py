"""The same as `kindling grpo`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("grpo")
