"""Two small C kernels for decoding on a CPU, where a step is a few rows and library calls fit it badly."""
