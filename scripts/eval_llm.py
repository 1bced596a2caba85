"""The same as `kindling eval`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("eval")
