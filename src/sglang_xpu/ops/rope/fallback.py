"""Rope in torch."""

from torch import Tensor

from sglang_xpu.ops.rope.reference import pairs_of


def rope(q: Tensor, k: Tensor, positions: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    cos, sin = cache[positions][:, None].float().chunk(2, -1)
    for x in q, k:
        first, second = pairs_of(x, head_size, cache.shape[1], neox)
        new_first, new_second = first * cos - second * sin, second * cos + first * sin
        first.copy_(new_first)
        second.copy_(new_second)
