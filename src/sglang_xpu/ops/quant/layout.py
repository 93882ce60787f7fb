"""How a layer's weights lie on the device. Every checkpoint format becomes one of these at load.

A weight is (code - zero) * scale. For N outputs and K columns, in groups of G columns:

code    codes                                        scales [ceil(K / G), N]      zeros, like the scales
int4    uint8 [N, K / 2], the low nibble first       the model's type             int8; without them, 8
int8    int8 [N, K]                                  float32 or the model's type  int8; without them, 0
fp8     uint8 [N, K], the bits of finite e4m3        float32
mxfp4   uint8 [N, K / 2] of e2m1, low nibble first   uint8 s, for 2 ** (s - 127)
plain   the model's type [N, K]

int4 is also the layout of oneDNN's product. Experts put their number before each tensor's shape. All are contiguous.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

GROUPS = (0, 32, 64, 128)
NIBBLES = ("int4", "mxfp4")


@dataclass(frozen=True)
class Format:
    """All about a weight that picks a kernel, but its size."""

    code: str
    group: int = 0  # one of GROUPS; 0 is a whole row. The last group may be short.
    zeros: bool = False
    ordered: bool = False  # whether it has an `order`

    def __str__(self) -> str:
        return self.code + f"/{self.group}" * bool(self.group) + "+zeros" * self.zeros + "+order" * self.ordered

    def scale_type(self, dtype: torch.dtype) -> torch.dtype:
        """For a model of this type. A whole row's scale and fp8's have too few to be worth rounding."""
        if self.code == "mxfp4":
            return torch.uint8
        return dtype if self.code == "int4" or (self.code == "int8" and self.group) else torch.float32


PLAIN = Format("plain")


class Weight(NamedTuple):
    format: Format
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # int32 [K]: the input that each column multiplies. An input may be named twice.
    bias: Tensor | None = None  # [N], of the model's type

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def columns(self) -> int:
        """A multiple of 8."""
        return self.codes.shape[-1] * (2 if self.format.code in NIBBLES else 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self[1:] if tensor is not None)

    def of_experts(self, which: int | slice | Tensor) -> "Weight":
        return Weight(self.format, self.codes[which], *(None if each is None else each[which] for each in self[2:]))
