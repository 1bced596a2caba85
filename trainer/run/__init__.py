"""A run from start to verdict: its folder, what happens between its steps, its logs and its checkpoints."""
