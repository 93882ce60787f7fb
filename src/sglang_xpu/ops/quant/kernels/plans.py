"""The tiles of the quantised matmuls, and the parts of each launch that do not depend on the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles, cdiv
from sglang_xpu.ops.quant.kernels.linear import quant_merge, quant_row, quant_tile, quant_unpack
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.weight import Segment

MOST_SPLITS = 8
SHORTEST_SPLIT = 1024  # columns
DEQUANTISE_ROWS = 256  # from this many rows of x, dequantising once for torch's matmul beats the tile kernel
WITHOUT_DOT = 32  # DEQUANTISE_ROWS for a GPU that has no matrix units

ROW_SPACE = {"OUTPUTS": (2, 4, 8, 16), "SPANS": (32, 64, 128), "num_warps": (1, 2, 4, 8)}
TILE_SPACE = {
    "OUTPUTS": (32, 64, 128, 256),
    "COLUMNS": (32, 64, 128, 256),
    "num_warps": (4, 8, 16),
    "num_stages": (2, 3, 4),
}
INTEL_ROW = {"OUTPUTS": 2, "SPANS": 64, "num_warps": 4, "warp_size": 16}
INTEL_TILE = {"OUTPUTS": 64, "COLUMNS": 128, "num_warps": 8, "num_stages": 2, "grf_mode": "256"}


def _tile_tables(kind: str, *cuda: tuple[int, int, int]) -> dict[int, Tiles]:
    """Returns a table for each tile height.

    Each of `cuda` gives OUTPUTS, COLUMNS and FILL, which is the number of programs that keep one core busy.
    """
    tables = {}
    for rows, (outputs, columns, fill) in zip((16, 32, 64), cuda, strict=True):
        intel = INTEL_TILE | {"FILL": 4, "num_warps": 16 if rows == 64 else 8}
        nvidia = {"OUTPUTS": outputs, "COLUMNS": columns, "num_warps": 4, "num_stages": 3, "FILL": fill}
        tables[rows] = Tiles(f"quant:{kind}:{rows}", intel, TILE_SPACE | {"FILL": (1, 2, 4, 8)}, cuda=nvidia)
    return tables


ROW = Tiles("quant:row", INTEL_ROW, ROW_SPACE, cuda={"OUTPUTS": 8, "SPANS": 128})
OF_NIBBLES = _tile_tables("nibbles", (128, 256, 2), (128, 128, 2), (128, 128, 2))
OF_BYTES = _tile_tables("bytes", (64, 256, 3), (128, 256, 2), (128, 256, 2))
MERGE = Tiles("quant:merge", {"ELEMENTS": 512, "num_warps": 4})
UNPACK = Tiles("quant:unpack", {"OUTPUTS": 16, "COLUMNS": 256, "num_warps": 8}, cuda={"OUTPUTS": 32, "num_warps": 4})


class Plan(NamedTuple):
    launch: Binding
    units: int  # the weight's columns, divided by the constexpr UNIT
    outputs: int  # the outputs that one program computes
    rows: int = 1  # the rows of x that one program takes
    full: int = 0  # the number of programs that fill the device
    most_splits: int = 1

    def splits(self, programs: int) -> int:
        """Returns the number of splits of the columns (split-K), given how many programs each split takes."""
        return min(max(self.full // programs, 1), self.most_splits)


def shape(form: Codec, columns: int) -> tuple[dict[str, Any], int]:
    """Returns a weight's constexprs, and its number of columns in multiples of UNIT.

    Passing the columns that way tells the compiler their alignment, without compiling a kernel for each width.
    """
    unit = next(size for size in (256, 32, 8, 1) if columns % size == 0)
    if unit == 1:
        raise ValueError(f"A weight's columns must be a multiple of 8, and this one has {columns}.")
    return {"CODE": form.name, "GROUP": form.group, "UNIT": unit}, columns // unit


def arguments(weight: Segment) -> tuple[Tensor | None, ...]:
    """Returns the kernels' arguments for a weight: its codes, scales, zeros, order and bias."""
    return weight.tensors[0], weight.tensor("scales"), weight.tensor("zeros"), weight.order, weight.bias


def fitted(tiles: dict[str, Any], form: Codec, dtype: torch.dtype) -> dict[str, Any]:
    """Reduces COLUMNS for wider dtypes, to fit shared memory. The tables assume 4-bit codes and 16-bit inputs."""
    return tiles | {"COLUMNS": max(tiles["COLUMNS"] // (1 if form.bits == 4 else 2) // (dtype.itemsize // 2), 32)}


@device.planned
def limits() -> tuple[int, float]:
    """Returns the most rows for the row kernel, and the fewest for which the weight is dequantised first.

    Under batch invariance, one kernel takes any number of rows.
    """
    if invariance.wanted():
        return (0 if device.current().matrix_units else 1 << 31), float("inf")
    return (1, DEQUANTISE_ROWS) if device.current().matrix_units else (WITHOUT_DOT - 1, WITHOUT_DOT)


@device.planned
def row(form: Codec, columns: int) -> Plan:
    tiles, (fixed, units) = ROW.pick(), shape(form, columns)
    return Plan(quant_row.bind(**fixed, **tiles), units, tiles["OUTPUTS"])


@device.planned
def tile(form: Codec, columns: int, dtype: torch.dtype, rows: int) -> Plan:
    rows, most_splits = (32, 1) if invariance.wanted() else (rows, min(cdiv(columns, SHORTEST_SPLIT), MOST_SPLITS))
    tables = OF_NIBBLES if form.bits == 4 else OF_BYTES
    tiles, (fixed, units) = fitted(tables[rows].pick(), form, dtype), shape(form, columns)
    full = tiles.pop("FILL") * device.current().cores
    return Plan(quant_tile.bind(**fixed, ROWS=rows, **tiles), units, tiles["OUTPUTS"], rows, full, most_splits)


@device.planned
def merge() -> Binding:
    return quant_merge.bind(SPLITS=MOST_SPLITS, **MERGE.pick())


@device.planned
def unpack(form: Codec, columns: int) -> tuple[Plan, int]:
    """Returns the launch plan and the grid's width."""
    tiles, (fixed, units) = UNPACK.pick(), shape(form, columns)
    return Plan(quant_unpack.bind(**fixed, **tiles), units, tiles["OUTPUTS"]), cdiv(columns, tiles["COLUMNS"])
