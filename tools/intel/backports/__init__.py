"""Makes Intel's Triton 3.3 behave as the Triton that users have (3.6 to 3.8), where our kernels meet a difference.

Only worker.py imports this package, with Intel's Triton on its path. A backport imitates only what the source of those
versions does. Where they differ, it follows 3.8.
"""
