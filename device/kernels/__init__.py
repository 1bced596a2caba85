"""Every fast path and handwritten gradient. Each is proved against a plain form before it is used.

The plain forms of RMSNorm, RoPE and SwiGLU are the network's own equations, which `model/` passes in. So whoever edits
one of those gets the edited network, and a notice that its fast path is off.
"""
