"""This script is the same as `kindling export`."""

from kindling.app.cli import command
from kindling.app.commands.export import ExportSettings, export

if __name__ == "__main__":
    with command("export", ExportSettings) as settings:
        export(settings)
