"""Paged attention in Triton, and the code that launches it."""
