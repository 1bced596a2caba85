"""The benchmarks that run `kindling serve`, and measure it from outside."""
