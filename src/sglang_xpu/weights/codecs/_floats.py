"""Decodes the small float types. Intel GPUs have none of them, so their bits are shifted into a wider float."""

import torch
from torch import Tensor

E4M3_NAN = 127  # the lower seven bits of both NaN codes


def e2m1(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Decodes 4-bit floats, which are ±0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    return (((codes << 4).view(torch.int8).short() << 5) & ~0x7000).view(torch.float16).to(dtype).mul_(2**14)


def e4m3(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Decodes the bits of finite 8-bit floats."""
    return ((codes.view(torch.int8).short() << 7) & ~0x4000).view(torch.float16).to(dtype).mul_(2**8)


def e8m0(codes: Tensor) -> Tensor:
    """Decodes exponents s to 2 ** (s - 127) in float32. The least, 0, gives zero."""
    return (codes.int() << 23).view(torch.float32)
