"""Weights that are not quantised. They are in the model's dtype, as torch lays them out."""

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.decoding import Decoder
from sglang_xpu.weights.layouts import ROWS


class Plain(Codec):
    name, bits = "plain", 16

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        return {"codes": Part(dtype, 1, ROWS)}

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return parts["codes"].to(dtype)

    @property
    def decoder(self) -> Decoder:
        return Decoder(planes=())

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        tensors["codes"].mul_(columns**-0.5)

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        """Nothing is decoded, so there are no rows."""
        return {"codes": torch.empty(0, columns)}


PLAIN = Plain()
