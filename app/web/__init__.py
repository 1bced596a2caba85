"""`kindling web`: chat with the saved models in a browser. It contacts no other host."""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # Read when gradio is imported.

from .launch import WebSettings, web

__all__ = ["WebSettings", "web"]
