"""The arguments that describe layers to the ops of the fused decode step. Every tensor is contiguous."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sglang_xpu.weights.weight import Segment

TOKEN_LIMIT = 16  # each token reads its adapter separately, so `lora`'s tile kernels are faster for more tokens
RANK_LIMIT = 64  # the largest rank of a LoRA pool that the fused kernels take


def token_limit(max_rank: int) -> int:
    """Returns the largest batch that the fused step speeds up, with a LoRA pool of this rank.

    Each program of the norm kernel recomputes the LoRA update, so the kernel's work grows with the square of the rank.
    """
    return TOKEN_LIMIT if max_rank <= 32 else 2


class Linear(NamedTuple):
    """A linear layer. `a` and `b` are its buffers in the LoRA pool, as `lora.kernels.pool` describes them.

    They are used only if the op is given a routing.
    """

    # A quantised weight for our kernels, or a function that runs an external matmul, such as torch's or oneDNN's.
    weight: Segment | Callable[[Tensor], Tensor]
    biased: bool  # whether `weight` adds a bias
    a: Tensor | None = None
    b: Tensor | None = None


class RmsNorm(NamedTuple):
    """An RMS norm that multiplies by shift + weight."""

    weight: Tensor
    eps: float
    shift: float = 0.0


class Rotation(NamedTuple):
    """Rope over whole heads. The qkv projection has `heads` query heads, and `kv_heads` each for keys and values."""

    heads: int
    kv_heads: int
    positions: Tensor  # int64 [tokens]
    cache: Tensor  # the cos/sin cache, [max_positions, head size]
    neox: bool
    q_weight: Tensor | None = None  # with these two weights, each head of q and k gets an RMS norm before rope
    k_weight: Tensor | None = None
    eps: float = 0.0

    @property
    def widths(self) -> tuple[int, int, int]:
        size = self.cache.shape[1]
        return self.heads * size, self.kv_heads * size, self.kv_heads * size
