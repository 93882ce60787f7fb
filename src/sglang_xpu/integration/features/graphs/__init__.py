"""Decode graphs by default, on the cards where the evidence supports them, and only once they have been checked."""

from sglang_xpu.integration.core.feature import Feature, Part

FEATURE = Feature("decode graphs", parts={"default": Part(instead="decode graphs are off unless a flag turns them on")})
