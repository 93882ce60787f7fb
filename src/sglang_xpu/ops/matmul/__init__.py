"""Matmuls with quantised weights. Inputs and outputs stay in the model's dtype.

This family declares the op of a linear layer, `quant.FORMAT`, for each codec. The experts and the fused step build on
its kernels.
"""

from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.matmul import cases, fallback, reference
from sglang_xpu.ops.matmul.kernels import dispatch
from sglang_xpu.ops.matmul.spec import op_name
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.codecs.plain import PLAIN

OPS = tuple(
    Op(op_name(codec), reference.linear, fallback.linear, dispatch.linear, cases.of(qtype), bounds=reference.bounds)
    for qtype, codec in CODECS.items()
    if qtype != PLAIN.name
)
