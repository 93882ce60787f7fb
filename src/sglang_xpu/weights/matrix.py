"""Defines `Matrix`, which is what a reader makes of one quantised module, whichever tool wrote it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.weight import row_chunks

CPU = torch.device("cpu")


@dataclass(eq=False)
class Matrix:
    """One module's quantised weights. They stay packed, on the CPU, until `read` unpacks some rows on a device."""

    name: str
    codec: Codec  # as the checkpoint has it, so its group may have any size
    outputs: int
    inputs: int
    read: Callable[[slice, torch.device], Parts]
    groups: Tensor | None = None  # with act-order: the group of each input column
    experts: int = 0  # if not 0, the number of experts whose rows are concatenated here
    uses: set[str] = field(default_factory=set)  # "codes" if a slot has taken its parts, and "values" if it was decoded

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            (self.experts, self.outputs // self.experts, self.inputs) if self.experts else (self.outputs, self.inputs)
        )

    def positions(self, span: int) -> Tensor:
        """Returns, for each input column, the index of its value (such as its scale) in a part with this span."""
        if self.groups is not None and span == self.codec.group:
            return self.groups
        return torch.arange(self.inputs) // (span or self.inputs)

    def values(self, dtype: torch.dtype) -> Tensor:
        """Returns the dequantised weights, on the CPU."""
        self.uses.add("values")
        out = torch.empty(self.outputs, self.inputs, dtype=dtype)
        for rows in row_chunks(self.outputs, 1024):
            codec, parts = self.codec, self.read(rows, CPU)
            if self.groups is not None:  # a group's columns are not adjacent, so each column gets a group to itself
                grouped = (name for name, part in codec.parts(dtype).items() if part.span == codec.group)
                parts = parts | {name: parts[name][:, self.groups] for name in grouped}
                codec = dataclasses.replace(codec, group=1)
            out[rows] = codec.decode(parts)
        return out.view(self.shape)
