"""The same as `kindling agent`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("agent")
