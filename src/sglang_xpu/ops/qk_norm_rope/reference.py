"""The per-head RMS norm and then rope, in float64."""

from torch import Tensor

from sglang_xpu.ops.rope import reference as rope


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cache: Tensor, neox: bool, eps: float
) -> None:
    def normed(x: Tensor, weight: Tensor) -> Tensor:
        return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

    new_q, new_k = normed(q.double(), q_weight), normed(k.double(), k_weight)
    rope.rope(new_q, new_k, positions, cache, q.shape[2], neox)
    q.copy_(new_q)
    k.copy_(new_k)
