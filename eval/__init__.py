"""Every metric, task, baseline and statistical test. `tasks.py` has those of `kindling eval`."""
