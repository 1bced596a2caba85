"""One file or folder for each command that does not train."""
