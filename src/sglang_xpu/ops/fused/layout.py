"""The arguments that describe layers to the ops of the fused step. Every tensor is contiguous."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sglang_xpu.weights.weight import Weight

TOKEN_LIMIT = 16  # each token reads its adapter separately, so `lora`'s tile kernels are faster for more tokens
RANK_LIMIT = 64  # the largest rank of a LoRA pool that the fused kernels take


def token_limit(max_rank: int) -> int:
    """Returns the largest batch with adapters that the fused step speeds up, with a LoRA pool of this rank.

    Each program of the norm kernel recomputes the LoRA update, so the kernel's work grows with the square of the rank.
    """
    return TOKEN_LIMIT if max_rank <= 32 else 2


class Linear(NamedTuple):
    """A linear layer. `a` and `b` are its buffers in the LoRA pool, as `lora.kernels.pool` describes them.

    They are used only if the op is given a routing.
    """

    # A weight for our kernels, or a function that runs an external matmul, such as torch's or oneDNN's. Our kernels
    # read a wholly unquantised weight once for each token, which suits only a narrow layer, such as a router.
    weight: Weight | Callable[[Tensor], Tensor]
    widths: tuple[int, ...]  # of the output's slices, such as q, k and v
    biased: bool = False  # whether `weight` adds a bias
    a: Tensor | None = None
    b: Tensor | None = None


class Pending(NamedTuple):
    """The hidden state after a block, which the next op sums: out_proj(x) + residual + routed.

    A model's first op gets only x, which holds the embeddings.
    """

    x: Tensor
    out_proj: Linear | None = None  # o_proj, out_proj or down_proj. None if x is already the block's output.
    residual: Tensor | None = None
    routed: Tensor | None = None  # the routed experts' output, where x belongs to a shared expert


class RmsNorm(NamedTuple):
    """An RMS norm that multiplies by shift + weight."""

    weight: Tensor
    eps: float
    shift: float = 0.0


class Rope(NamedTuple):
    """Everything that happens to the heads between the qkv projection and attention."""

    head_size: int
    cache: Tensor  # the cos/sin cache, [max_positions, rotary]. The first `rotary` columns of a head rotate.
    neox: bool
    q_norm: RmsNorm | None = None  # these two come before the rotation, and have the same eps and shift
    k_norm: RmsNorm | None = None
    # Whether each head of q is followed by its output gate, as in Qwen3.5. The op then returns [q, k, v, gate].
    gated: bool = False


class SharedExpert(NamedTuple):
    """The start of a shared expert, whose output is multiplied by sigmoid(x @ gate.T).

    The op applies that factor to the SwiGLU, which is the same as long as down_proj has no bias.
    """

    gate_up_proj: Linear
    gate: Tensor  # [1, hidden size]
