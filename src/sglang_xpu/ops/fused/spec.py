"""The stretches of a model that the fused ops serve."""

from dataclasses import dataclass

import torch

from sglang_xpu.ops.core.spec import BF16, FP16, FP32, LLAMA_1B, LLAMA_8B, QWEN3_MOE, Spec
from sglang_xpu.ops.quant.layout import Format


@dataclass(frozen=True)
class Projection:
    size: int  # the side that is not the model's width
    format: Format | None = None  # None if someone else computes the product
    bias: bool = False
    rank: int = 0  # the LoRA pool's, or 0 if the layer has no place there

    def __str__(self) -> str:
        return f"{self.size}:{self.format or 'given'}" + "+bias" * self.bias + f"+rank{self.rank}" * bool(self.rank)


@dataclass(frozen=True)
class Stretch(Spec):
    width: int
    shift: float
    before: Projection | None
    adds: bool  # whether there is a residual yet


@dataclass(frozen=True)
class FusedNorm(Stretch):
    pass


@dataclass(frozen=True)
class FusedSwiglu(Stretch):
    after: Projection  # its size is that of the gate alone


@dataclass(frozen=True)
class FusedQkv(Stretch):
    after: Projection
    heads: tuple[int, int]
    neox: bool
    normed: bool
    cache_dtype: torch.dtype


def _llama(dtype: torch.dtype, width: int, inner: int, qkv: int, form: Format | None, rank: int) -> list[Spec]:
    attended, inside, projected = (Projection(size, form, rank=rank) for size in (width, inner, qkv))
    return [
        FusedQkv(dtype, width, 0.0, inside, True, projected, (32, 8), True, False, FP32),
        FusedSwiglu(dtype, width, 0.0, attended, True, inside),
    ]


_INT4 = Format("int4", 128)
EXAMPLES = {
    LLAMA_8B: _llama(FP16, 4096, 14336, 6144, _INT4, 16),
    LLAMA_1B: _llama(BF16, 2048, 8192, 3072, None, 64),
    QWEN3_MOE: [
        FusedQkv(BF16, 2048, 0.0, None, True, Projection(5120, _INT4), (32, 4), True, True, FP32),
        FusedNorm(BF16, 2048, 0.0, Projection(4096, _INT4), True),
    ],
}
