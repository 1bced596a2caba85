"""The same as `kindling chat`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("chat")
