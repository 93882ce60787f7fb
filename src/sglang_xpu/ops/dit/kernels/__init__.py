"""A diffusion block's fusions in Triton, and the code that launches them."""
