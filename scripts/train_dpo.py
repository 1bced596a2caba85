"""The same as `kindling dpo`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("dpo")
