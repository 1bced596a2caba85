"""Read Word and PowerPoint files, by writing what they show as HTML for `html_text.py`."""
