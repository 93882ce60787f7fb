"""A module for each thing that we change in the diffusion runtime. Each exports `SEAMS`."""
