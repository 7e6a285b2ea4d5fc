"""Kernels in C, for the few operations in which torch leaves a CPU far from its limit."""
