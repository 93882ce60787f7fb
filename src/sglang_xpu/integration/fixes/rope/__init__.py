"""Gives each layer the rope that transformers gives it."""

from sglang_xpu.integration.core.feature import Feature

FEATURE = Feature("rope that is right", found_in=("1.0.1",))
