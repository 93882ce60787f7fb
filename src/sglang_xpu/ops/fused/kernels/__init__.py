"""The fused ops in Triton."""
