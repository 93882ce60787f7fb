"""Quantised matmuls in torch. The weight is dequantised a slab of rows at a time, for torch's own matmul."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment

WEIGHTS_AT_ONCE = 1 << 23  # dequantising each needs up to 12 bytes of temporaries


def unpack(weight: Segment, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
    """Returns these rows of the weight, dequantised, as [..., rows, columns]."""
    return weight.decode(rows, dtype if weight.codec == PLAIN else torch.float32).to(dtype)


def linear(x: Tensor, weight: Segment) -> Tensor:
    x = x if weight.order is None else x.index_select(-1, weight.order)
    out, step = x.new_empty(*x.shape[:-1], weight.outputs), max(WEIGHTS_AT_ONCE // weight.columns, 1)
    for first in range(0, weight.outputs, step):
        rows = slice(first, first + step)
        out[..., rows] = F.linear(x, unpack(weight, x.dtype, rows), None if weight.bias is None else weight.bias[rows])
    return out
