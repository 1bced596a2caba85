"""What a person faces: the command line, chat, the server, the web page, export, the quickstart and the benchmarks."""
