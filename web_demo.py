"""The same as `kindling web`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("web")
