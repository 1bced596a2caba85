"""Find the passages of some documents that answer a question, by their words and by their meaning."""
