"""The tiles of a linear layer's kernels, and the parts of each launch that do not depend on the batch."""

import math
from typing import Any, NamedTuple

import torch

from sglang_xpu import device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.descriptors import SHORTEST_ROW_BYTES
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles, cdiv
from sglang_xpu.ops.matmul.kernels.linear import linear_row, linear_tile, merge_splits, unpack_weights
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.decoding import Decoder

HEIGHTS = 16, 32, 64  # the rows of x in a tile
MOST_SPLITS = 8
SHORTEST_SPLIT = 1024  # columns
INTEL_LANES = 16  # of a warp that uses the matrix units
# From this many rows of x, dequantising once for torch's matmul beats our kernels, by GPU family.
DEQUANTISE_ROWS = {"bmg": 1536, "pvc": 1536, "dg2": 32, "cuda": 256}

ROW_SPACE = {"OUTPUTS": (2, 4, 8, 16), "SPANS": (32, 64, 128), "num_warps": (1, 2, 4, 8)}
TILE_SPACE = {
    "OUTPUTS": (32, 64, 128, 256),
    "COLUMNS": (64, 128, 256),
    "num_warps": (4, 8, 16),
    "num_stages": (2, 3, 4),
}
BLOCK_SPACE = {"OUTPUTS": (16, 32), "COLUMNS": (64, 128, 256), "num_stages": (1, 2)}
FILL_SPACE = {"FILL": (1, 2, 4, 8)}  # FILL is the number of programs that keep one core busy
INTEL_ROW = {"OUTPUTS": 4, "SPANS": 64, "num_warps": 4, "warp_size": 16}
DG2_ROW = {"OUTPUTS": 2}  # its registers are half as wide
INTEL_TILE = {"OUTPUTS": 64, "COLUMNS": 128, "num_warps": 8, "num_stages": 2, "grf_mode": "256"}
INTEL_BLOCKS = {"OUTPUTS": 16, "COLUMNS": 128, "num_stages": 1, "grf_mode": "256"}


def _tile_tables(kind: str, *cuda: tuple[int, int, int, int]) -> dict[int, Tiles]:
    """Returns `Tiles` for each of HEIGHTS. Each of `cuda` gives OUTPUTS, COLUMNS, num_stages and FILL."""
    tables = {}
    for rows, (outputs, columns, stages, fill) in zip(HEIGHTS, cuda, strict=True):
        intel = INTEL_TILE | {"FILL": 4, "num_warps": 16 if rows == 64 else 8}
        nvidia = {"OUTPUTS": outputs, "COLUMNS": columns, "num_warps": 4, "num_stages": stages, "FILL": fill}
        tables[rows] = Tiles(f"quant:tile:{kind}:{rows}", intel, TILE_SPACE | FILL_SPACE, cuda=nvidia)
    return tables


ROW = Tiles("quant:gemv", INTEL_ROW, ROW_SPACE, dg2=DG2_ROW, cuda={"OUTPUTS": 8, "SPANS": 128})
OF_NIBBLES = _tile_tables("nibbles", (128, 128, 4, 2), (128, 128, 3, 2), (128, 128, 3, 2))
# Scales in float32 need more registers and more instructions, which smaller programs hide better.
OF_FINE_SCALES = _tile_tables("fine", (64, 128, 4, 4), (128, 128, 3, 2), (128, 128, 3, 2))
OF_BYTES = _tile_tables("bytes", (64, 256, 3, 3), (128, 256, 3, 2), (128, 256, 3, 2))
BLOCKS = {
    rows: Tiles(f"quant:blocks:{rows}", INTEL_BLOCKS | {"FILL": 32} | tiles, BLOCK_SPACE | {"FILL": (16, 32, 64)})
    for rows, tiles in zip(HEIGHTS, ({"COLUMNS": 256}, {}, {}), strict=True)
}
MERGE = Tiles("quant:merge", {"ELEMENTS": 512, "num_warps": 4})
UNPACK = Tiles(
    "quant:dequantise", {"OUTPUTS": 16, "COLUMNS": 256, "num_warps": 8}, cuda={"OUTPUTS": 32, "num_warps": 4}
)


class TilePlan(NamedTuple):
    launch: Binding
    rows: int  # of x, in a tile
    tiles_across: int
    full: int  # the number of programs that fill the device
    most_splits: int

    def splits(self, programs: int, merged: bool) -> int:
        """Returns the number of splits of the columns (split-K), given how many programs each split takes.

        If the splits must be `merged` by a launch of their own, an Intel GPU does better with some threads idle.
        """
        full = self.full * 3 // 4 if merged and self.launch.constants["BLOCK_LOADS"] else self.full
        return min(max(full // programs, 1), self.most_splits)


def takes_block_loads(decoder: Decoder, dtype: torch.dtype, outputs: int, columns: int) -> bool:
    """Returns whether `block_matmul` can multiply by a matrix of this size on this device.

    At these sizes, every expert's matrix and every split's sums start at an aligned address.
    """
    shortest_row_bytes = min(2 * outputs, columns * min(decoder.planes, default=16) // 8)
    return (
        device.current().family != "cuda"
        and dtype.itemsize == 2
        and outputs % INTEL_LANES == columns % 16 == 0
        and shortest_row_bytes >= SHORTEST_ROW_BYTES
    )


def fitted_to_blocks(
    tiles: dict[str, Any], decoder: Decoder, rows: int, outputs: int, crowded: bool = False
) -> dict[str, Any]:
    """Returns `block_matmul`'s constexprs and options, given the result of `Tiles.pick`.

    A zero point or a minimum would double the dots, so a tile of 64 rows then takes two warps and scales its weights
    first. It also does so if `crowded`, which means that its kernel has no registers for each group's sums.
    """
    scale_first = rows >= 64 and (crowded or decoder.zero is not None or decoder.minimum is not None)
    # A tall tile has registers for the scales of only a few groups.
    columns = min(tiles["COLUMNS"], 2 * decoder.group) if rows >= 64 and decoder.group else tiles["COLUMNS"]
    width = INTEL_LANES if scale_first else tiles["OUTPUTS"]
    if device.runs_interpreted():  # The interpreter takes as long over a narrow tile as over a wide one.
        width = 256
    return tiles | {
        "CODEC": decoder,
        "ROWS": rows,
        "OUTPUTS": math.gcd(width, outputs),
        "COLUMNS": max(columns, decoder.period),
        "SCALE_FIRST": scale_first,
        "num_warps": 2 if scale_first else 1,
    }


def fitted_to_tile(tiles: dict[str, Any], codec: Codec, rows: int, dtype: torch.dtype) -> dict[str, Any]:
    """Returns `tile_matmul`'s constexprs and options, given the result of `Tiles.pick`.

    Those tiles assume codes of under 8 bits and 16-bit inputs. COLUMNS is reduced for wider ones, to fit shared memory.
    Scales that are not in `dtype` would take each weight through float32. They are applied to sums instead, if the
    groups are long and there are registers for a second accumulator.
    """
    decoder, scales = codec.decoder, codec.parts(dtype).get("scales")
    columns = max(tiles["COLUMNS"] // (1 if _is_narrow(decoder) else 2) // (dtype.itemsize // 2), decoder.period, 32)
    scale_sums = (
        decoder.group >= max(128, decoder.period)
        and rows <= 64
        and not decoder.minimum
        and scales
        and scales.dtype != dtype
    )
    columns = min(columns, decoder.group) if scale_sums else columns
    return tiles | {"CODEC": decoder, "ROWS": rows, "COLUMNS": columns, "SCALE_FIRST": not scale_sums}


def _is_narrow(decoder: Decoder) -> bool:
    return 0 < sum(decoder.planes) < 8


def _tables_for(codec: Codec, dtype: torch.dtype) -> dict[int, Tiles]:
    if not _is_narrow(codec.decoder):
        return OF_BYTES
    scales = codec.parts(dtype)["scales"]
    in_another_dtype = scales.span and scales.dtype.is_floating_point and scales.dtype != dtype
    return OF_FINE_SCALES if in_another_dtype or codec.block or codec.decoder.minimum else OF_NIBBLES


@device.planned
def limits() -> tuple[int, float]:
    """Returns the most rows for the row kernel, and the fewest for which the weight is dequantised first.

    Under batch invariance, one kernel takes any number of rows.
    """
    gpu = device.current()
    if invariance.wanted():
        return (0 if gpu.matrix_units else 1 << 31), float("inf")
    dequantise_rows = DEQUANTISE_ROWS[gpu.family]
    return (1 if gpu.matrix_units else dequantise_rows - 1), dequantise_rows


def fitted_to_row(tiles: dict[str, Any], decoder: Decoder) -> dict[str, Any]:
    """Returns `row_matmul`'s constexprs and options, given the result of `Tiles.pick`.

    Those tiles assume 4-bit codes. Narrower planes have longer spans, and a row may have too few for all threads, so
    a program has fewer warps. Giving those warps other outputs instead would send x through shared memory.
    """
    divisor = min(max(decoder.period // 64, 1), tiles["num_warps"])
    return tiles | {"CODEC": decoder, "SPANS": tiles["SPANS"] // divisor, "num_warps": tiles["num_warps"] // divisor}


@device.planned
def row(codec: Codec) -> Binding:
    return linear_row.bind(**fitted_to_row(ROW.pick(), codec.decoder))


def tile(codec: Codec, dtype: torch.dtype, outputs: int, columns: int, rows: int) -> TilePlan:
    """Returns the plan for this many rows of x."""
    plan = _tile(codec, dtype, outputs, columns, 16 if rows <= 16 else 32 if rows <= 32 else 64)
    if plan.rows == 64 and plan.launch.constants["BLOCK_LOADS"]:
        # Intel's matrix units take as long over padding as over rows, and they idle if there are too few programs.
        # Tiles of 32 rows decode each weight more often, which costs more than the padding if the groups are short.
        much_padding = rows < 256 and cdiv(rows, 32) % 2 == 1 and not 0 < codec.group < 64
        if much_padding or (rows <= 64 and plan.tiles_across < plan.full):
            return _tile(codec, dtype, outputs, columns, 32)
    return plan


@device.planned
def _tile(codec: Codec, dtype: torch.dtype, outputs: int, columns: int, rows: int) -> TilePlan:
    rows, most_splits = (32, 1) if invariance.wanted() else (rows, min(cdiv(columns, SHORTEST_SPLIT), MOST_SPLITS))
    decoder = codec.decoder
    if takes_block_loads(decoder, dtype, outputs, columns):
        fixed = fitted_to_blocks(BLOCKS[rows].pick(), decoder, rows, outputs) | {"BLOCK_LOADS": True}
    else:
        tiles = _tables_for(codec, dtype)[rows].pick()
        fixed = fitted_to_tile(tiles, codec, rows, dtype) | {"BLOCK_LOADS": False}
    full = fixed.pop("FILL") * device.current().cores
    return TilePlan(linear_tile.bind(**fixed), rows, cdiv(outputs, fixed["OUTPUTS"]), full, most_splits)


@device.planned
def merge() -> Binding:
    return merge_splits.bind(SPLITS=MOST_SPLITS, **MERGE.pick())


@device.planned
def unpack(codec: Codec) -> Binding:
    return unpack_weights.bind(CODEC=codec.decoder, **UNPACK.pick())
