"""One gated delta layer."""

from dataclasses import dataclass

import torch

from sglang_xpu.ops.core.spec import BF16, FP32, QWEN3_5, Spec


@dataclass(frozen=True)
class GatedDelta(Spec):
    heads: tuple[int, int]  # of the keys, then of the values
    sizes: tuple[int, int]  # of a key, then of a value
    conv_width: int
    state_dtype: torch.dtype = FP32
    ring: int = 16  # how many updates a buffered decode lets wait


EXAMPLES = {QWEN3_5: [GatedDelta(BF16, heads=(16, 32), sizes=(128, 128), conv_width=4)]}
