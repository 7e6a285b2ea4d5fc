"""Kernels in Triton, and their plans. A module that needs Triton is imported only at its first use."""
