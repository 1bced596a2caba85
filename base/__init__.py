"""What every other folder builds on: errors, settings, wording, atomic files and signals. It needs no torch."""
