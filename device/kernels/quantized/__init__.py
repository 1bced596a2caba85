"""Matrices in 8 or 4 bits, their products, and the layers that hold them."""
