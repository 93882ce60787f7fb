"""The layers that the fused ops are given. Every tensor is contiguous."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sglang_xpu.ops.quant.layout import Weight

MOST_TOKENS = 16  # each token reads its adapter for itself, so for more the tiles of `lora` are faster
MOST_RANK = 64


def most_tokens(max_rank: int) -> int:
    """The largest batch that fusion speeds up, with a LoRA pool of this rank.

    Each of the norm's programs works out the update again, so its work grows with the square of the rank.
    """
    return MOST_TOKENS if max_rank <= 32 else 2


class Linear(NamedTuple):
    """`a` and `b` are its place in the LoRA pool, as `lora.kernels.pool` describes. They count only with a routing."""

    weight: Weight | Callable[[Tensor], Tensor]  # for our kernels to multiply by, or someone else's product
    biased: bool
    a: Tensor | None = None
    b: Tensor | None = None


class Gain(NamedTuple):
    """An RMS norm that multiplies by shift + weight."""

    weight: Tensor
    eps: float
    shift: float = 0.0


class Rotation(NamedTuple):
    """Rope over whole heads. The projection gives `heads` queries, and then `kv_heads` keys and as many values."""

    heads: int
    kv_heads: int
    positions: Tensor  # int64 [tokens]
    cache: Tensor  # [positions, cos | sin]
    neox: bool
    q_weight: Tensor | None = None  # with these two, each head is normed first
    k_weight: Tensor | None = None
    eps: float = 0.0

    @property
    def widths(self) -> tuple[int, int, int]:
        size = self.cache.shape[1]
        return self.heads * size, self.kv_heads * size, self.kv_heads * size
