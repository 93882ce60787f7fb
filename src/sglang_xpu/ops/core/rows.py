"""Shapes for the kernels that stream over rows."""

from typing import Any

from torch import Tensor

from sglang_xpu.ops.core.tiles import Tiles, next_power_of_2


def matrix(x: Tensor) -> Tensor:
    """`x` as [rows, width] with adjacent columns. Never a copy, so it can be written to."""
    if x.stride(-1) != 1 and x.shape[-1] != 1:
        raise ValueError(f"The last dimension must be contiguous, but the strides are {x.stride()}.")
    return x if x.dim() == 2 else x.view(-1, x.shape[-1])


def block(table: Tiles, width: int) -> dict[str, Any]:
    """A table's ELEMENTS as ROWS x COLUMNS: part of a wide row, or several narrow ones."""
    tiles = table.pick()
    elements = tiles.pop("ELEMENTS")
    columns = min(next_power_of_2(width), elements)
    return tiles | {"ROWS": elements // columns, "COLUMNS": columns}
