"""The fusions of a diffusion transformer's block."""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.dit import cases, fallback, reference
from sglang_xpu.ops.dit.kernels import dispatch
from sglang_xpu.ops.dit.spec import DitBlock

OPS = (
    Op(
        "dit.qk_norm_rope",
        reference.qk_norm_rope,
        fallback.qk_norm_rope,
        dispatch.qk_norm_rope,
        spec=DitBlock,
        edges=cases.QK_NORM_ROPE_EDGES,
        checked=cases.qk_norm_rope_checked,
        work=cases.qk_norm_rope_work,
        timed=cases.qk_norm_rope_timed,
    ),
    Op(
        "dit.silu_mul",
        reference.silu_mul,
        fallback.silu_mul,
        dispatch.silu_mul,
        spec=DitBlock,
        edges=cases.SILU_MUL_EDGES,
        checked=cases.silu_mul_checked,
        work=cases.silu_mul_work,
        timed=cases.silu_mul_timed,
    ),
    Op(
        "dit.norm_modulate",
        reference.norm_modulate,
        fallback.norm_modulate,
        dispatch.norm_modulate,
        spec=DitBlock,
        edges=cases.NORM_MODULATE_EDGES,
        checked=cases.norm_modulate_checked,
        work=cases.norm_modulate_work,
        timed=cases.norm_modulate_timed,
    ),
    Op(
        "dit.gated_residual",
        reference.gated_residual,
        fallback.gated_residual,
        dispatch.gated_residual,
        spec=DitBlock,
        edges=cases.GATED_RESIDUAL_EDGES,
        checked=cases.gated_residual_checked,
        work=cases.gated_residual_work,
        timed=cases.gated_residual_timed,
    ),
)
