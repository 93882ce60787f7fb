"""The gated delta rule in vectorised torch."""

from sglang_xpu.ops.gdn.fallback.chunked import prefill
from sglang_xpu.ops.gdn.fallback.recurrent import buffered, decode, step, verify

__all__ = ["buffered", "decode", "prefill", "step", "verify"]
