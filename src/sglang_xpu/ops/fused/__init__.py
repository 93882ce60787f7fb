"""The ops of the fused step, which runs a decoder layer for a few tokens in as few launches as possible.

A layer has two blocks, such as attention and an MLP. Each op crosses the boundary between two blocks. It runs the
output projection of the first, adds the residual, applies the RMS norm, and runs the input projections of the second.
Every projection includes its LoRA update. The ops are named after the block that they open:

norm     stops after the norm, for the final norm or a block that is not fused.
qkv      runs the qkv projection, the QK norm if there is one, and rope.
gdn      runs the two input projections of a gated delta net.
swiglu   runs the gate and up projection, and silu(gate) * up.
moe      runs the router's projection, and the shared expert's SwiGLU and gate if there is a shared expert.
"""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.fused import cases, fallback, reference
from sglang_xpu.ops.fused.kernels import dispatch

OPS = tuple(
    Op(
        f"fused.{name}",
        getattr(reference.STEPS, name),
        getattr(fallback.STEPS, name),
        getattr(dispatch, name),
        cases.of(name),
        bounds=reference.BOUNDS[name],
    )
    for name in ("norm", "qkv", "gdn", "swiglu", "moe")
)
