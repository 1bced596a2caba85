"""The same as `kindling eval --task toolcall`."""

import sys

from kindling.app.cli import run

if __name__ == "__main__":
    run("eval", ["--task", "toolcall", *sys.argv[1:]])
