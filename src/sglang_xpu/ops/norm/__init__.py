"""RMS norms, alone and after a residual sum."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.norm import cases, fallback, kernels, reference
from sglang_xpu.ops.norm.spec import Norm, ResidualNorm

OPS = (
    Op(
        "norm.rms",
        reference.rms,
        fallback.rms,
        kernels.rms,
        spec=Norm,
        edges=cases.RMS_EDGES,
        checked=cases.rms_checked,
        work=cases.work,
        timed=cases.rms_timed,
    ),
    Op(
        "norm.add_rms",
        reference.add_rms,
        fallback.add_rms,
        kernels.add_rms,
        spec=ResidualNorm,
        edges=cases.ADD_RMS_EDGES,
        checked=cases.add_rms_checked,
        work=cases.work,
        timed=cases.add_rms_timed,
    ),
)
