"""The launches of each op of the fused step, in order. `reference` says what each op computes.

A projection is a matmul, a LoRA shrink (low = a @ x), and an epilogue that sums the matmul's split-K parts and adds the
LoRA expand (b @ low). To save launches, the shrink and the epilogue run inside neighbouring kernels:

| Step | Launches | What it computes |
|---|---|---|
| `out_matmul` | 1, or 2 with an external matmul and LoRA | The output projection's matmul and shrink |
| `add_norm` | 1 | Its epilogue, the residual add, the norm, and the input projections' shrinks |
| `rope`, `swiglu`, `linear` | 1 with our row kernel inside it, else 2 | An input projection's matmul and epilogue |

`rope` and `linear` repeat their launches for each segment of a weight.
"""

from torch import Tensor

from sglang_xpu.ops.fused.kernels import epilogues
from sglang_xpu.ops.fused.kernels.matmuls import out_matmul
from sglang_xpu.ops.fused.kernels.norm import add_norm
from sglang_xpu.ops.fused.layout import Linear, Pending, RmsNorm, Rope, SharedExpert
from sglang_xpu.ops.lora.layout import Routing


def norm(pending: Pending, norm: RmsNorm, routing: Routing | None) -> tuple[Tensor, Tensor]:
    product = out_matmul(pending, routing)
    normed, residual = add_norm(product, pending, norm, routing)
    return normed.x, residual


def qkv(
    pending: Pending, norm: RmsNorm, routing: Routing | None, qkv_proj: Linear, rope: Rope, positions: Tensor
) -> tuple[Tensor, Tensor]:
    product = out_matmul(pending, routing)
    normed, residual = add_norm(product, pending, norm, routing, qkv_proj)
    return epilogues.rope(normed, qkv_proj, rope, positions), residual


def gdn(
    pending: Pending, norm: RmsNorm, routing: Routing | None, qkvz_proj: Linear, ba_proj: Linear
) -> tuple[Tensor, Tensor, Tensor]:
    product = out_matmul(pending, routing)
    normed, residual = add_norm(product, pending, norm, routing, qkvz_proj, ba_proj)
    qkvz = epilogues.linear(normed, qkvz_proj)
    ba = epilogues.linear(normed.for_second_projection(), ba_proj)
    return qkvz, ba, residual


def swiglu(pending: Pending, norm: RmsNorm, routing: Routing | None, gate_up_proj: Linear) -> tuple[Tensor, Tensor]:
    product = out_matmul(pending, routing)
    normed, residual = add_norm(product, pending, norm, routing, gate_up_proj)
    return epilogues.swiglu(normed, gate_up_proj), residual


def moe(
    pending: Pending, norm: RmsNorm, routing: Routing | None, router: Linear, shared: SharedExpert | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    product = out_matmul(pending, routing)
    # The routed experts read the norm's output too, and they cannot correct its RMS factor.
    normed, residual = add_norm(product, pending, norm, routing, router, shared and shared.gate_up_proj, exact=True)
    logits = epilogues.linear(normed, router)
    activation = shared and epilogues.swiglu(normed.for_second_projection(), shared.gate_up_proj, shared.gate)
    return normed.x, logits, activation, residual
