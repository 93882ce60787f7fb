"""Dense LoRA in Triton. `dispatch` picks the kernels for a batch."""
