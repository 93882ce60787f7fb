"""The rope of one attention layer."""

from dataclasses import dataclass

import torch

from sglang_xpu.ops.core.spec import BF16, FP16, FP32, LLAMA_1B, LLAMA_8B, Spec


@dataclass(frozen=True)
class Heads(Spec):
    """What every kind of rope needs to know of a layer."""

    heads: tuple[int, int]  # of q, then of k
    size: int  # of a head
    strides: tuple[int, int]  # from one token to the next: of q, then of k
    neox: bool  # whether a pair is (i, i + rotary / 2), and not (2i, 2i + 1)
    cache_dtype: torch.dtype  # of the cosines and sines


@dataclass(frozen=True)
class Rope(Heads):
    rotary: int  # how much of a head is turned


EXAMPLES = {
    LLAMA_8B: [Rope(FP16, (32, 8), 128, (6144, 6144), True, FP32, rotary=128)],
    LLAMA_1B: [Rope(BF16, (32, 8), 64, (3072, 3072), True, FP32, rotary=64)],
}
