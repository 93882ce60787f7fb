"""The ops of the fused step in vectorised torch, built from the fallbacks of the ops that they combine.

A server never calls these: if it cannot use the fused kernels, it runs SGLang's layers one by one.
"""

from sglang_xpu.ops.activation import fallback as activation
from sglang_xpu.ops.fused.reference import Steps
from sglang_xpu.ops.lora import fallback as lora
from sglang_xpu.ops.matmul import fallback as quant
from sglang_xpu.ops.norm import fallback as norm
from sglang_xpu.ops.rope import fallback as rope

STEPS = Steps(quant.linear, lora.linear, norm.add_rms, rope.rope, rope.qk_norm_rope, activation.gated)
