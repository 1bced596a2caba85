"""Generating tokens. `scheduler.py` drives it: `prefill.py` reads prompts, and `decode.py` adds a token to each."""
