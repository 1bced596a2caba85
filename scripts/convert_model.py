"""The same as `kindling export`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("export")
