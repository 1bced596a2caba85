"""The same as `kindling prm`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("prm")
