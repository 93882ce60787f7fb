"""Attention for diffusion models."""

from sglang_xpu.integration.core.feature import Feature

FEATURE = Feature("diffusion attention", families=("attention",))
