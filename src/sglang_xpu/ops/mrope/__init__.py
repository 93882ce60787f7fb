"""Rope for text and images together, where a token has a position in time, height and width."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.mrope import cases, fallback, kernels, reference
from sglang_xpu.ops.mrope.spec import MultimodalRope

OPS = (
    Op(
        "mrope",
        reference.mrope,
        fallback.mrope,
        kernels.mrope,
        spec=MultimodalRope,
        edges=cases.EDGES,
        checked=cases.checked,
        work=cases.work,
        timed=cases.timed,
    ),
)
