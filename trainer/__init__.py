"""One loop, its optimizers and checkpoints, and one short file for each algorithm."""
