"""Products with quantised weights in torch: a slab of rows at a time is unpacked for the 16-bit product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.quant.layout import NIBBLES, Weight

SLAB = 1 << 23  # weights; each takes up to 12 bytes on its way


def _numbers(code: str, codes: Tensor) -> Tensor:
    """In float32. Bits are moved into a float16, as an Intel GPU has no fp8 or fp4."""
    if code in NIBBLES:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if code == "fp8":
        return ((codes.view(torch.int8).short() << 7) & ~0x4000).view(torch.float16).float().mul_(2**8)
    if code == "mxfp4":
        return (((codes << 4).view(torch.int8).short() << 5) & ~0x7000).view(torch.float16).float().mul_(2**14)
    return codes.float()


def unpack(weight: Weight, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
    """[..., outputs, columns]."""
    code, columns, codes = weight.format.code, weight.columns, weight.codes[..., rows, :]
    if weight.scales is None:
        return codes
    group, numbers = weight.format.group or columns, _numbers(code, codes)
    numbers = (F.pad(numbers, (0, -columns % group)) if columns % group else numbers).unflatten(-1, (-1, group))
    if code == "int4" or weight.zeros is not None:
        numbers -= 8 if weight.zeros is None else weight.zeros[..., rows].mT[..., None]
    scales = weight.scales[..., rows].mT[..., None]
    numbers *= (scales.int() << 23).view(torch.float32) if code == "mxfp4" else scales
    return numbers.flatten(-2)[..., :columns].to(dtype)


def linear(x: Tensor, weight: Weight) -> Tensor:
    x = x if weight.order is None else x.index_select(-1, weight.order)
    out, step = x.new_empty(*x.shape[:-1], weight.outputs), max(SLAB // weight.columns, 1)
    for first in range(0, weight.outputs, step):
        rows = slice(first, first + step)
        out[..., rows] = F.linear(x, unpack(weight, x.dtype, rows), None if weight.bias is None else weight.bias[rows])
    return out
