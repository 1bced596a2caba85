"""The Train and Runs tabs. They build a command line and run it as a job, and hold no training logic."""
