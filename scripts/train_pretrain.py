"""The same as `kindling pretrain`."""

from kindling.app.cli import run

if __name__ == "__main__":
    run("pretrain")
