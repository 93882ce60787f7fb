"""The reference is already vectorised and never waits for the device, so it is the fallback too."""

from sglang_xpu.ops.dit.reference import gated_residual, norm_modulate, qk_norm_rope, silu_mul

__all__ = ["gated_residual", "norm_modulate", "qk_norm_rope", "silu_mul"]
