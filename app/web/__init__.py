"""`kindling web` serves a page for chatting, training, comparing and exporting. The browser contacts no other host."""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # Gradio reads this when it is imported.
# By default Gradio summarizes all of its events after each one. With a page that polls, that would slow training.
os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(1 << 62)

from .launch import WebSettings, web

__all__ = ["WebSettings", "web"]
