"""Rope as a product of complex numbers, in float64."""

import torch
from torch import Tensor


def rope(q: Tensor, k: Tensor, positions: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    """Each pair is a complex number, multiplied by cos + i sin."""
    turn = torch.complex(*cache[positions].double().chunk(2, -1))[:, None]
    for x in q, k:
        real, imaginary = pairs_of(x, head_size, cache.shape[1], neox)
        turned = torch.complex(real.double(), imaginary.double()) * turn
        real.copy_(turned.real)
        imaginary.copy_(turned.imag)


def pairs_of(x: Tensor, head_size: int, rotary: int, neox: bool) -> tuple[Tensor, Tensor]:
    turned = (x.unflatten(1, (-1, head_size)) if x.dim() == 2 else x)[..., :rotary]
    if neox:
        return turned[..., : rotary // 2], turned[..., rotary // 2 :]
    return turned[..., 0::2], turned[..., 1::2]
