"""Run a model with its matrices in 8 bits, for `--quantize int8`."""
