"""Gated activations in float64."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def gated(x: Tensor, out: Tensor, function: str) -> None:
    gate, up = x.double().chunk(2, -1)
    out.copy_(FUNCTIONS[function](gate) * up)
