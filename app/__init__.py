"""What a person faces: the command line, the terminal chat, the quickstart and the benchmarks."""
