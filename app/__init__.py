"""The user interfaces: the command line, the Python API, chat, the server, the web page and the benchmarks."""
