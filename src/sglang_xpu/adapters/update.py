"""What an adapter does to one module."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Update:
    """weight += scale * b @ a. Routed experts have a leading axis in both factors."""

    name: str  # the module, as transformers calls it
    a: torch.Tensor  # [..., rank, inputs]
    b: torch.Tensor  # [..., outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]
