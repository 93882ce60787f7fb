"""Applies scales in torch, and makes scales and codes for test cases and dummy weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def scaled(numbers: Tensor, scales: Tensor, span: int, zeros: Tensor | None = None) -> Tensor:
    """Returns (numbers - zeros) * scales, where each scale and zero covers `span` columns. It may change `numbers`."""
    columns = numbers.shape[-1]
    span = span or columns
    if columns % span:
        numbers = F.pad(numbers, (0, -columns % span))
    groups = numbers.unflatten(-1, (-1, span))
    if zeros is not None:
        groups -= zeros[..., None]
    groups *= scales[..., None]
    return groups.flatten(-2)[..., :columns]


def typical_exponent(columns: int, spread: float) -> int:
    """Returns log2 of the scale that gives outputs of about 1, if the unscaled weights have this standard deviation."""
    return round(math.log2(columns**-0.5 / spread))


def make_scales_plausible(scales: Tensor, columns: int, spread: float) -> None:
    """Turns standard normal values into scales of about the typical size, with any mantissa and sign."""
    scales.add_(scales.sign()).mul_(2.0 ** (typical_exponent(columns, spread) - 1))


def isolated(codes: Tensor, zero_codes: Tensor | int, columns: int, bits: int) -> Tensor:
    """Returns a row for each code. The code fills one 32-bit word of the plane, and the row's zero code the rest."""
    per_word, column = 32 // bits, torch.arange(columns)
    word_of_column = column // (8 * per_word) * 8 + column % 16 // 2  # see `layouts.Plane`
    chosen = word_of_column == (torch.arange(len(codes)) // per_word % (word_of_column.max() + 1))[:, None]
    return codes[:, None].where(chosen, zero_codes[:, None] if isinstance(zero_codes, Tensor) else zero_codes)


def levelling_scales(numbers: Tensor, generator: torch.Generator) -> Tensor:
    """Returns [rows, 1] random scales that bring each row's one number to between 1/8 and 1/4."""
    sizes = numbers.abs().where(numbers != 0, 1)
    return ((1 + torch.rand(len(numbers), generator=generator)) / (8 * sizes))[:, None]
