"""From messages to a reply, with tools, schemas, labels and documents. The path is in `conversation.py`."""

from .calculator import safe_math_eval

__all__ = ["safe_math_eval"]
