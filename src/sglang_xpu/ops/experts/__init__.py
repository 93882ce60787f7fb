"""An MoE layer's experts, in 16 bits or quantised: both products, the activation between them, and the sum."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.experts import cases, fallback, kernels, reference
from sglang_xpu.ops.experts.spec import ExpertLayer

OPS = (
    Op(
        "experts",
        reference.experts,
        fallback.experts,
        kernels.experts,
        spec=ExpertLayer,
        edges=cases.EDGES,
        checked=cases.checked,
        work=cases.work,
    ),
)
