"""The transformer, its tokenizer and chat template, generation, and loading and saving."""

from .folder import LanguageModel
from .generation import generate
from .lookup import load
from .sampling import Sampling

__all__ = ["LanguageModel", "Sampling", "generate", "load"]
