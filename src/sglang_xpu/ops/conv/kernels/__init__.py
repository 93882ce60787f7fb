"""The causal convolution in Triton."""
