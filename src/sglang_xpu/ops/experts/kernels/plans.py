"""The tiles of the experts' kernels, and the choice of kernel for a batch."""

import torch

from sglang_xpu import device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles
from sglang_xpu.ops.experts.kernels.matmuls import expert_activation, expert_row, expert_tile
from sglang_xpu.ops.experts.layout import Nonlinearity
from sglang_xpu.ops.quant.kernels.plans import INTEL_ROW, INTEL_TILE, ROW_SPACE, TILE_SPACE, Plan, fitted, shape
from sglang_xpu.weights.codec import Codec

UNSORTED, BY_TORCH = 1, 0  # what `block` returns for the row kernel, and for the torch fallback
# Maps each block size to the most (token, expert) pairs for each expert, on average, at which it is used.
BLOCKS = {16: 24, 64: 96, 128: 1 << 31}
MOST_WITHOUT_DOT = 8  # without matrix units, the row kernel takes up to this many pairs for each expert


def _tables(kind: str, cuda_row: dict[str, int], *cuda: tuple[int, ...]) -> dict[int, Tiles]:
    """Returns a table for each block size. `cuda_row` is for the row kernel, and each of `cuda` follows TILE_SPACE."""
    tables = {UNSORTED: Tiles(f"experts:{kind}:row", INTEL_ROW, ROW_SPACE, cuda=cuda_row)}
    for rows, values in zip(BLOCKS, cuda, strict=True):
        intel = INTEL_TILE | ({} if rows == 16 else {"COLUMNS": 64, "num_warps": 16})
        tables[rows] = Tiles(
            f"experts:{kind}:{rows}", intel, TILE_SPACE, cuda=dict(zip(TILE_SPACE, values, strict=True))
        )
    return tables


PLAIN = _tables("plain", {"OUTPUTS": 8, "SPANS": 128}, (128, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 4))
QUANTISED = _tables("coded", {"OUTPUTS": 8, "num_warps": 2}, (128, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 3))
ACTIVATION = Tiles("experts:activation", {"ELEMENTS": 1024, "num_warps": 4})


@device.planned
def _blocks(experts: int, top_k: int) -> list[tuple[float, int]]:
    """Returns (most pairs, block size) for each kernel, from the smallest batch to the largest."""
    dot = device.current().matrix_units
    if invariance.wanted():
        return [(float("inf"), 16 if dot else UNSORTED)]
    if not dot:
        return [(max(MOST_WITHOUT_DOT * experts, top_k), UNSORTED), (float("inf"), BY_TORCH)]
    return [(max(experts // 2, top_k), UNSORTED), *((most * experts, rows) for rows, most in BLOCKS.items())]


def block(tokens: int, top_k: int, experts: int) -> int:
    """Returns the block size for a batch. Sorting into blocks pays only when many pairs share an expert."""
    return next(rows for most, rows in _blocks(experts, top_k) if tokens * top_k <= most)


@device.planned
def matmul(
    form: Codec, columns: int, dtype: torch.dtype, function: Nonlinearity | None, block_size: int, choices: int
) -> Plan:
    """Returns a matmul's launch plan. With a gate, a program has half as many `outputs` as it has rows of weights."""
    fixed, units = shape(form, columns)
    fixed |= {"FUNCTION": function and function.name, "PAIRING": function.rows if function else "ungated"}
    tiles = (PLAIN if form.name == "plain" else QUANTISED)[block_size].pick()
    if block_size == UNSORTED:
        launch = expert_row.bind(**fixed, CHOICES=choices, **tiles)
    else:
        launch = expert_tile.bind(**fixed, ROWS=block_size, **fitted(tiles, form, dtype))
    return Plan(launch, units, launch.constants["OUTPUTS"] // (1 if fixed["PAIRING"] == "ungated" else 2))


@device.planned
def activation(function: Nonlinearity) -> Binding:
    return expert_activation.bind(FUNCTION=function.name, PAIRING=function.rows, **ACTIVATION.pick())
