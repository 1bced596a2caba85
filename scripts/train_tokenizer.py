"""The same as `kindling tokenizer`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("tokenizer")
