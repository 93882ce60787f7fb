"""The lookup in torch, which dequantises only the rows that it needs."""

import torch
from torch import Tensor

from sglang_xpu.weights.weight import Segment


def lookup(ids: Tensor, weight: Segment, dtype: torch.dtype) -> Tensor:
    rows = weight.decode(ids.flatten().long()).to(dtype)
    if weight.order is not None:
        rows = torch.empty_like(rows).index_copy_(1, weight.order.long(), rows)
    return rows.reshape(*ids.shape, weight.columns)
