"""The transformer, its tokenizer and chat template, generation, and loading and saving."""

from .folder import LanguageModel
from .generation import generate
from .reference import load
from .sampling import Sampling

__all__ = ["LanguageModel", "Sampling", "generate", "load"]
