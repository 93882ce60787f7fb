"""Stands in for the kernels until they land."""

from sglang_xpu.ops.quant.fallback import linear

__all__ = ["linear"]
