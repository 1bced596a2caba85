"""The only code that knows cuda, mps, xpu or cpu: choice, precision, random state, memory, kernels and ranks."""
