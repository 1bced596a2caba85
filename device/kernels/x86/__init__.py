"""Kernels in C++ for x86 processors with AVX2, under Linux."""
