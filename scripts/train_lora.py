"""The same as `kindling lora`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("lora")
