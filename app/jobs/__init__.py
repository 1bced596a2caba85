"""Run a command in a process of its own, which outlives the web page that started it."""
