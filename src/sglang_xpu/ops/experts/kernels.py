"""Stands in for the kernels until they land."""

from sglang_xpu.ops.experts.fallback import experts

__all__ = ["experts"]
