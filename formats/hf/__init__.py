"""The configs and checkpoints of the families that transformers runs. Importing these takes seconds."""
