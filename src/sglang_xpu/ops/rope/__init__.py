"""Rotary position embedding of q and k."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.rope import cases, fallback, kernels, reference
from sglang_xpu.ops.rope.spec import Rope

OPS = (
    Op(
        "rope",
        reference.rope,
        fallback.rope,
        kernels.rope,
        spec=Rope,
        edges=cases.EDGES,
        checked=cases.checked,
        work=cases.work,
        timed=cases.timed,
    ),
)
