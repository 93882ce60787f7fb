"""The specs of the parts of a model that the ops of the fused decode step serve."""

from dataclasses import dataclass

import torch

from sglang_xpu.ops.core.spec import BF16, FP16, FP32, LLAMA_1B, LLAMA_8B, QWEN3_MOE, Spec
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.int4 import Int4


@dataclass(frozen=True)
class Projection:
    size: int  # the dimension that is not the hidden size: the inputs before the norm, or the outputs after it
    format: Codec | None = None  # None if the matmul is external, such as torch's
    bias: bool = False
    rank: int = 0  # the LoRA pool's maximum rank, or 0 if the layer has no buffers in the pool

    def __str__(self) -> str:
        bias, rank = "+bias" if self.bias else "", f"+rank{self.rank}" if self.rank else ""
        return f"{self.size}:{self.format or 'given'}{bias}{rank}"


@dataclass(frozen=True)
class FusedBlockSpec(Spec):
    """The fields that all three ops have: the norm, and the projection before it."""

    width: int  # the hidden size
    shift: float  # the norm multiplies by shift + weight
    before: Projection | None
    adds: bool  # whether there is a residual to add, which there is not before a model's first norm


@dataclass(frozen=True)
class FusedNorm(FusedBlockSpec):
    pass


@dataclass(frozen=True)
class FusedSwiglu(FusedBlockSpec):
    after: Projection  # its size is the width of the gate alone, without up


@dataclass(frozen=True)
class FusedQkv(FusedBlockSpec):
    after: Projection
    heads: tuple[int, int]  # the number of q heads, and of KV heads
    neox: bool
    normed: bool  # whether there is a QK norm
    cache_dtype: torch.dtype


def _llama(dtype: torch.dtype, width: int, inner: int, qkv: int, form: Codec | None, rank: int) -> list[Spec]:
    o_proj, mlp, qkv_proj = (Projection(size, form, rank=rank) for size in (width, inner, qkv))
    return [
        FusedQkv(dtype, width, 0.0, mlp, True, qkv_proj, heads=(32, 8), neox=True, normed=False, cache_dtype=FP32),
        FusedSwiglu(dtype, width, shift=0.0, before=o_proj, adds=True, after=mlp),
    ]


_INT4 = Int4(128)
EXAMPLES = {
    LLAMA_8B: _llama(FP16, width=4096, inner=14336, qkv=6144, form=_INT4, rank=16),
    LLAMA_1B: _llama(BF16, width=2048, inner=8192, qkv=3072, form=None, rank=64),
    QWEN3_MOE: [
        FusedQkv(
            BF16, 2048, 0.0, None, True, Projection(5120, _INT4), (32, 4), neox=True, normed=True, cache_dtype=FP32
        ),
        FusedNorm(BF16, 2048, shift=0.0, before=Projection(4096, _INT4), adds=True),
    ],
}
