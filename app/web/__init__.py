"""`kindling web` serves a page for chatting, training, comparing and exporting. The browser contacts no other host."""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # Gradio reads this when it is imported.

from .launch import WebSettings, web

__all__ = ["WebSettings", "web"]
