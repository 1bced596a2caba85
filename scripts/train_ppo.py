"""The same as `kindling ppo`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("ppo")
