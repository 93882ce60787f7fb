"""Reads NVFP4's tensors, which compressed-tensors and ModelOpt store alike, under different names.

The codes are uint8 [N, K / 2] with the low nibble first, and weight_scale is e4m3 [N, K / 16].
"""

import torch
from torch import Tensor

from sglang_xpu.weights.codecs._floats import E4M3_NAN
from sglang_xpu.weights.layouts import unpack_nibbles
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.stored import BYTES, StoredModule


def read(stored: StoredModule, codes_suffix: str, global_suffix: str, divides: bool) -> Matrix:
    """With `divides`, a weight is code * scale / global scale. Otherwise the global scale multiplies it."""
    data = stored.get(codes_suffix, BYTES, None, None)
    outputs, inputs = len(data), 2 * data.shape[1]
    scales = stored.get("weight_scale", (torch.float8_e4m3fn,), outputs, stored.group_count(inputs)).view(torch.uint8)
    stored.require("weight_scale", scales.max() < E4M3_NAN, "holds NaN or a negative number")

    given = stored.tensors[global_suffix][1]
    shape = given.shape if given.numel() == 1 else (outputs, 1)  # stacked experts have had theirs repeated by row
    global_scales = stored.scales(global_suffix, *shape).float().reshape(-1, 1)
    row_scales = global_scales.reciprocal() if divides else global_scales
    stored.require(global_suffix, row_scales.isfinite().all(), "is zero")

    def codes(rows: slice, device: torch.device) -> Tensor:
        return unpack_nibbles(data[rows].to(device))

    return stored.matrix(inputs, codes, scales=scales, row_scales=row_scales.expand(outputs, 1))
