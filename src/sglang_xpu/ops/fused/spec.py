"""The specs of the parts of a model that the ops of the fused step serve."""

from dataclasses import dataclass

import torch

from sglang_xpu.ops.core.spec import BF16, FP16, FP32, LLAMA_1B, LLAMA_8B, QWEN3_5, QWEN3_MOE, Spec
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.plain import PLAIN


@dataclass(frozen=True)
class Projection:
    inputs: int
    widths: tuple[int, ...]  # of the output's slices, such as q, k and v
    # The codec of each segment of the weight, and how many slices it holds. Empty if torch or oneDNN multiplies.
    segments: tuple[tuple[Codec, int], ...] = ()
    bias: bool = False
    rank: int = 0  # the LoRA pool's maximum rank, or 0 if the layer has no buffers in the pool

    @classmethod
    def of(
        cls, inputs: int, widths: tuple[int, ...], codec: Codec | None, bias: bool = False, rank: int = 0
    ) -> "Projection":
        """Returns a projection whose weight is one segment, or whose matmul is external if `codec` is None."""
        return cls(inputs, widths, ((codec, len(widths)),) if codec else (), bias, rank)

    @property
    def is_quantised(self) -> bool:
        """Whether our kernels run a quantised matmul for it."""
        return any(codec != PLAIN for codec, _ in self.segments)

    def __str__(self) -> str:
        widths = "+".join(map(str, self.widths))
        codecs = "|".join(str(codec) for codec, _ in self.segments) or "given"
        bias, rank = "+bias" if self.bias else "", f"+rank{self.rank}" if self.rank else ""
        return f"{self.inputs}x{widths}:{codecs}{bias}{rank}"


@dataclass(frozen=True)
class FusedBlockSpec(Spec):
    """The fields that all the ops have. They describe the `Pending` hidden state and the norm."""

    hidden: int
    shift: float  # the norm multiplies by shift + weight
    out_proj: Projection | None
    addends: int  # the tensors added to out_proj's result: 0 at the first norm, 1 (the residual), or 2 (`routed` too)

    @property
    def projections(self) -> dict[str, Projection]:
        """The op's projections, by the names of their fields."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Projection)}

    @property
    def is_quantised(self) -> bool:
        return any(projection.is_quantised for projection in self.projections.values())


@dataclass(frozen=True)
class FusedNorm(FusedBlockSpec):
    pass


@dataclass(frozen=True)
class FusedQkv(FusedBlockSpec):
    qkv_proj: Projection
    head_size: int
    rotary: int  # the columns of a head that rotate
    neox: bool = True
    qk_shift: float | None = None  # the QK norm's shift, or None if there is no QK norm
    gated: bool = False  # see `Rope.gated`
    cache_dtype: torch.dtype = FP32  # of the cos/sin cache


@dataclass(frozen=True)
class FusedGdn(FusedBlockSpec):
    qkvz_proj: Projection
    ba_proj: Projection


@dataclass(frozen=True)
class FusedSwiglu(FusedBlockSpec):
    gate_up_proj: Projection


@dataclass(frozen=True)
class FusedMoe(FusedBlockSpec):
    router: Projection
    shared_proj: Projection | None  # the shared expert's gate and up projection


def _mlp(hidden: int, inner: int, codec: Codec | None, rank: int) -> tuple[Projection, Projection]:
    gate_up_proj = Projection.of(hidden, (inner, inner), codec, rank=rank)
    return gate_up_proj, Projection.of(inner, (hidden,), codec, rank=rank)


def _llama(dtype: torch.dtype, hidden: int, inner: int, codec: Codec | None, rank: int) -> list[Spec]:
    qkv_proj = Projection.of(hidden, (hidden, hidden // 4, hidden // 4), codec, rank=rank)
    o_proj = Projection.of(hidden, (hidden,), codec, rank=rank)
    gate_up_proj, down_proj = _mlp(hidden, inner, codec, rank)
    return [
        FusedQkv(dtype, hidden, 0.0, down_proj, 1, qkv_proj, head_size=hidden // 32, rotary=hidden // 32),
        FusedSwiglu(dtype, hidden, 0.0, o_proj, 1, gate_up_proj),
    ]


def _qwen3_moe(codec: Codec) -> list[Spec]:
    qkv_proj, o_proj = Projection.of(2048, (4096, 512, 512), codec), Projection.of(4096, (2048,), codec)
    return [
        FusedQkv(BF16, 2048, 0.0, None, 1, qkv_proj, head_size=128, rotary=128, qk_shift=0.0),
        FusedMoe(BF16, 2048, 0.0, o_proj, 1, Projection.of(2048, (128,), PLAIN), None),
    ]


def _qwen3_5(codec: Codec, rank: int) -> list[Spec]:
    qkv_proj = Projection.of(2560, (8192, 1024, 1024), codec, rank=rank)
    qkvz_proj = Projection.of(2560, (2048, 2048, 4096, 4096), codec, rank=rank)
    ba_proj, (_, down_proj) = Projection.of(2560, (32, 32), PLAIN, rank=rank), _mlp(2560, 9216, codec, rank)
    return [
        FusedQkv(BF16, 2560, 1.0, down_proj, 1, qkv_proj, head_size=256, rotary=64, qk_shift=1.0, gated=True),
        FusedGdn(BF16, 2560, 1.0, down_proj, 1, qkvz_proj, ba_proj),
        FusedNorm(BF16, 2560, 1.0, down_proj, 1),
    ]


EXAMPLES = {
    LLAMA_8B: _llama(FP16, hidden=4096, inner=14336, codec=Int4(128), rank=16),
    LLAMA_1B: _llama(BF16, hidden=2048, inner=8192, codec=None, rank=64),
    QWEN3_MOE: _qwen3_moe(Int4(128)),
    QWEN3_5: _qwen3_5(Int4(128), rank=16),
}
