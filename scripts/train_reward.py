"""The same as `kindling reward`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("reward")
