"""This script is the same as `kindling chat`."""

from kindling.app.cli import command
from kindling.app.commands.chat import ChatSettings, chat

if __name__ == "__main__":
    with command("chat", ChatSettings) as settings:
        chat(settings)
