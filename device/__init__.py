"""The only code that knows cuda, mps, xpu or cpu: choice, precision, random state, memory, kernels and ranks.

Nothing is imported here, so that `kindling --help` starts without torch.
"""
