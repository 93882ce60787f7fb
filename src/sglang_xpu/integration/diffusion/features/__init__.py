"""What we change in the diffusion runtime. `core.feature` says what a feature holds."""
