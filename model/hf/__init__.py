"""The second kind of backbone: any causal language model that transformers has.

Only `config` is light. The other modules import transformers, which takes seconds, so they are imported on first use.
"""
