"""The programs that are timed. Each runs in a process of its own."""
