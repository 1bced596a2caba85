"""The same as `kindling distill`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("distill")
