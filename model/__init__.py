"""The network, in `transformer.py`, and the ways to load it, run it on a batch and generate with it."""

from .inference.sampling import Sampling
from .inference.scheduler import generate
from .language_model import LanguageModel
from .loading import load

__all__ = ["LanguageModel", "Sampling", "generate", "load"]
