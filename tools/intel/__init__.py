"""Compile the kernels with Intel's own compilers, with no GPU. See docs/intel-compiler.md."""
