"""Kernels in Triton. Importing one of these modules needs Triton, so that is done at first use."""
