"""Weights that do not fit the GPU, and wait in the CPU's memory."""

from sglang_xpu.integration.core.feature import Feature

FEATURE = Feature("offloading")
