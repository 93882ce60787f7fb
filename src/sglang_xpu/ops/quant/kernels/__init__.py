"""Triton for quantised weights. The experts' kernels are built on `row` and `tile` too."""
