"""The lookup of tokens in a quantised embedding, in any codec."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.embedding import cases, fallback, kernels, reference

OPS = (Op("embedding", reference.lookup, fallback.lookup, kernels.lookup, cases.CASES, bounds=reference.bounds),)
