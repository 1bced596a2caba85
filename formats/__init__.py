"""Convert between files and a config with named tensors: folders, adapters, GGUF, MLX, MiniMind and the Hub.

Nothing here runs a network. `lookup.py` finds the model that a user names, and returns a `SavedModel`.
"""
