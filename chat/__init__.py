"""Tools, and the conversation in which a model calls them."""

from .calculator import safe_math_eval

__all__ = ["safe_math_eval"]
