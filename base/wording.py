"""Wording that messages share."""

import re
import shlex
import subprocess
import sys
from functools import cache

import psutil


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    """Return a count with its noun, such as "1 step" or "2,048 steps". `nouns` is for an irregular plural."""
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def quoted(word: object) -> str:
    """Return one argument of a command, as it has to be typed in the user's shell."""
    text, shell = str(word), _shell()
    if shell == "posix":
        return shlex.quote(text)
    if re.fullmatch(r"--[\w-]+|-\w+|[\w./\\:][\w./\\:+=-]*", text):
        return text
    if shell == "powershell" and re.search(r'[$`"“”„\n]|\\$', text):  # It reads these otherwise than cmd.exe does.
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", text) + "'"
    inside = subprocess.list2cmdline([f" {text}"])[2:-1].replace('\\"', '""')  # The space makes it add the quotes.
    if shell == "cmd":  # It expands %NAME% even between quotes, and has no way to type a line break.
        inside = re.sub(r"(\\*)%", r'\1\1"^%"', inside).replace("\n", " ")
    return f'"{inside}"'


def shell_line(*words: object) -> str:
    """Return a command that can be pasted into the user's shell."""
    line = " ".join(map(quoted, words))
    return f"& {line}" if line[0] in "\"'" and _shell() == "powershell" else line


@cache
def _shell() -> str:
    """Return the kind of shell that started this process."""
    if sys.platform != "win32":
        return "posix"
    kinds = {"cmd.exe": "cmd", "powershell.exe": "powershell", "pwsh.exe": "powershell", "bash.exe": "posix"}
    names = {process.pid: process.info["name"] or "" for process in psutil.process_iter(["name"])}
    parents = (names.get(parent.pid, "").lower() for parent in psutil.Process().parents())
    return next((kinds[name] for name in parents if name in kinds), "powershell")
