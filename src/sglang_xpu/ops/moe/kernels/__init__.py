"""Routing, the align and the sum in Triton."""
