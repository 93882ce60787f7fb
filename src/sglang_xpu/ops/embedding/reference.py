"""The lookup, from the whole weight in float64."""

import torch
from torch import Tensor

from sglang_xpu.ops.core.estimate import rounding_error
from sglang_xpu.weights.weight import Segment


def lookup(ids: Tensor, weight: Segment, dtype: torch.dtype) -> Tensor:
    """Maps token ids of any shape to their rows, [..., columns]. The weight's `order` must be a permutation."""
    rows = weight.decode(dtype=torch.float64)[ids.long()].to(dtype)
    return rows if weight.order is None else rows[..., weight.order.argsort()]


def bounds(ids: Tensor, weight: Segment, dtype: torch.dtype) -> Tensor:
    """Allows one rounding here and one in a kernel, plus float32's error where a zero point cancels a code."""
    rows = lookup(ids, weight, torch.float32)
    return 2 * rounding_error(rows, dtype) + 2**-20 * rows.abs().amax(-1, keepdim=True)
