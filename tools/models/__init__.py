"""Writes docs/models.md from what `sglang-xpu check`'s own code finds: python -m tools.models [NAME...]"""
