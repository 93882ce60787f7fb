"""The tiles, and which kernel suits a batch."""

import torch

from sglang_xpu import device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles
from sglang_xpu.ops.experts.kernels.products import expert_activation, expert_row, expert_tile
from sglang_xpu.ops.experts.layout import Nonlinearity
from sglang_xpu.ops.quant.kernels.plans import INTEL_ROW, INTEL_TILE, ROW_SPACE, TILE_SPACE, Plan, fitted, shape
from sglang_xpu.ops.quant.layout import Format

UNSORTED, BY_TORCH = 1, 0  # what `block` gives where pairs do not go in blocks
# The rows of a block, and the most pairs for each expert, on average, that take it.
BLOCKS = {16: 24, 64: 96, 128: 1 << 31}
WITHOUT_DOT = 8  # the most pairs for each expert that go unsorted where there are no matrix units


def _tables(kind: str, row: dict[str, int], *cuda: tuple[int, ...]) -> dict[int, Tiles]:
    """By the rows of a block. Each of `cuda` gives a block's OUTPUTS, COLUMNS, warps and stages."""
    tables = {UNSORTED: Tiles(f"experts:{kind}:row", INTEL_ROW, ROW_SPACE, cuda=row)}
    for rows, values in zip(BLOCKS, cuda, strict=True):
        intel = INTEL_TILE | ({} if rows == 16 else {"COLUMNS": 64, "num_warps": 16})
        tables[rows] = Tiles(
            f"experts:{kind}:{rows}", intel, TILE_SPACE, cuda=dict(zip(TILE_SPACE, values, strict=True))
        )
    return tables


PLAIN = _tables("plain", {"OUTPUTS": 8, "SPANS": 128}, (128, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 4))
CODED = _tables("coded", {"OUTPUTS": 8, "num_warps": 2}, (128, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 3))
ACTIVATION = Tiles("experts:activation", {"ELEMENTS": 1024, "num_warps": 4})


@device.planned
def _blocks(experts: int, top_k: int) -> list[tuple[float, int]]:
    """The most pairs for each choice of `block`."""
    dot = device.current().matrix_units
    if invariance.wanted():
        return [(float("inf"), 16 if dot else UNSORTED)]
    if not dot:
        return [(max(WITHOUT_DOT * experts, top_k), UNSORTED), (float("inf"), BY_TORCH)]
    return [(max(experts // 2, top_k), UNSORTED), *((most * experts, rows) for rows, most in BLOCKS.items())]


def block(tokens: int, top_k: int, experts: int) -> int:
    """Sorting pays only when many pairs share an expert."""
    return next(rows for most, rows in _blocks(experts, top_k) if tokens * top_k <= most)


@device.planned
def product(
    form: Format, columns: int, dtype: torch.dtype, function: Nonlinearity | None, rows: int, choices: int
) -> Plan:
    """Its `outputs` counts a program's results, which with gates are half of its rows of weights."""
    fixed, units = shape(form, columns)
    fixed |= {"FUNCTION": function and function.name, "PAIRING": function.rows if function else "ungated"}
    tiles = (PLAIN if form.code == "plain" else CODED)[rows].pick()
    if rows == UNSORTED:
        launch = expert_row.bind(**fixed, CHOICES=choices, **tiles)
    else:
        launch = expert_tile.bind(**fixed, ROWS=rows, **fitted(tiles, form, dtype))
    return Plan(launch, units, launch.constants["OUTPUTS"] // (1 if fixed["PAIRING"] == "ungated" else 2))


@device.planned
def activation(function: Nonlinearity) -> Binding:
    return expert_activation.bind(FUNCTION=function.name, PAIRING=function.rows, **ACTIVATION.pick())
