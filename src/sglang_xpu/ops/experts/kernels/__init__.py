"""Triton for the experts."""
