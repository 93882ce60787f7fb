"""Expert LoRA in Triton."""
