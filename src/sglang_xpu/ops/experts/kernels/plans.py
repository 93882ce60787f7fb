"""The tiles of the experts' kernels, and the choice of kernel for a batch."""

from typing import Any

import torch

from sglang_xpu import device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles
from sglang_xpu.ops.experts.kernels import matmuls
from sglang_xpu.ops.experts.layout import Nonlinearity
from sglang_xpu.ops.matmul.kernels import plans as dense
from sglang_xpu.ops.matmul.kernels.plans import BLOCK_SPACE, INTEL_BLOCKS, INTEL_ROW, INTEL_TILE, ROW_SPACE, TILE_SPACE
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.plain import PLAIN

UNSORTED, BY_TORCH = 1, 0  # what `block` returns for the row kernel, and for the torch fallback
# A block is this many sorted (token, expert) pairs. Each size is used up to this many pairs per expert, on average.
BLOCKS = {16: 24, 64: 96, 128: 1 << 31}
TALLEST_ON_INTEL = 64  # the largest block size
WIDEST_BAND = 32  # the most tiles in a band of `expert_row`'s grid
MOST_WITHOUT_DOT = 8  # without matrix units, the row kernel takes up to this many pairs for each expert


def _tables(kind: str, cuda_row: dict[str, int], *cuda: tuple[int, ...]) -> dict[int, Tiles]:
    """Returns a table for each block size. `cuda_row` is for the row kernel, and each of `cuda` follows TILE_SPACE."""
    tables = {UNSORTED: Tiles(f"experts:gemv:{kind}", INTEL_ROW, ROW_SPACE, dg2=dense.DG2_ROW, cuda=cuda_row)}
    for rows, values in zip(BLOCKS, cuda, strict=True):
        intel = INTEL_TILE | ({} if rows == 16 else {"COLUMNS": 64, "num_warps": 16})
        nvidia = dict(zip(TILE_SPACE, values, strict=True))
        tables[rows] = Tiles(f"experts:tile:{kind}:{rows}", intel, TILE_SPACE, cuda=nvidia)
    return tables


OF_PLAIN = _tables("plain", {"OUTPUTS": 8, "SPANS": 128}, (128, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 4))
OF_CODES = _tables("coded", {"OUTPUTS": 8, "num_warps": 2}, (128, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 3))
BLOCK_LOADS = {rows: Tiles(f"experts:blocks:{rows}", INTEL_BLOCKS, BLOCK_SPACE) for rows in (16, TALLEST_ON_INTEL)}
ACTIVATION = Tiles("experts:activation", {"ELEMENTS": 1024, "num_warps": 4})
GATHER = Tiles("experts:gather", {"ELEMENTS": 2048, "num_warps": 4})


@device.planned
def _blocks(experts: int, top_k: int) -> list[tuple[float, int]]:
    """Returns (most pairs, block size) for each kernel, from the smallest batch to the largest."""
    gpu = device.current()
    if invariance.wanted():
        return [(float("inf"), 16 if gpu.matrix_units else UNSORTED)]
    if not gpu.matrix_units:
        return [(max(MOST_WITHOUT_DOT * experts, top_k), UNSORTED), (float("inf"), BY_TORCH)]
    # The row kernel reads an expert once for each of its pairs. An NVIDIA GPU's cache holds many experts meanwhile.
    unsorted, tallest = (experts // 2, max(BLOCKS)) if gpu.family == "cuda" else (experts // 4, TALLEST_ON_INTEL)
    return [(max(unsorted, top_k), UNSORTED), *((most * experts, min(rows, tallest)) for rows, most in BLOCKS.items())]


def block(tokens: int, top_k: int, experts: int) -> int:
    """Returns the block size for a batch. Sorting into blocks pays only when many pairs share an expert."""
    return next(rows for most, rows in _blocks(experts, top_k) if tokens * top_k <= most)


def _epilogue(function: Nonlinearity | None) -> dict[str, Any]:
    return {"FUNCTION": function and function.name, "PAIRING": function.rows if function else "ungated"}


def _table(codec: Codec, block_size: int) -> Tiles:
    return (OF_PLAIN if codec == PLAIN else OF_CODES)[block_size]


@device.planned
def row(codec: Codec, function: Nonlinearity | None, choices: int) -> Binding:
    tiles = dense.fitted_to_row(_table(codec, UNSORTED).pick(), codec.decoder)
    return matmuls.expert_row.bind(CHOICES=choices, **_epilogue(function), **tiles)


@device.planned
def tile(codec: Codec, dtype: torch.dtype, function: Nonlinearity | None, block_size: int) -> Binding:
    tiles = dense.fitted_to_tile(_table(codec, block_size).pick(), codec, block_size, dtype)
    return matmuls.expert_tile.bind(SORTED_X=codec.ordered, **_epilogue(function), **tiles)


@device.planned
def takes_block_loads(codec: Codec, dtype: torch.dtype, width: int, columns: int) -> bool:
    return dense.takes_block_loads(codec.decoder, dtype, width, columns)


@device.planned
def blocks(
    codec: Codec, dtype: torch.dtype, width: int, function: Nonlinearity | None, block_size: int, sorted_out: bool
) -> Binding:
    # In float16, the gate and the sums of short groups spill together.
    crowded = function is not None and dtype == torch.float16 and 0 < codec.group < 128
    tiles = dense.fitted_to_blocks(BLOCK_LOADS[block_size].pick(), codec.decoder, block_size, width, crowded)
    return matmuls.expert_blocks.bind(SORTED_OUT=sorted_out, **_epilogue(function), **tiles)


@device.planned
def gather() -> Binding:
    return matmuls.expert_gather.bind(**GATHER.pick())


@device.planned
def activation(function: Nonlinearity) -> Binding:
    return matmuls.expert_activation.bind(**_epilogue(function), **ACTIVATION.pick())
