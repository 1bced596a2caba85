"""The same as `kindling serve`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("serve")
