"""The tiles of paged attention, and the parts of each launch that do not depend on the batch."""

import math
from typing import Any, NamedTuple

import torch

from sglang_xpu import device
from sglang_xpu.ops.core.descriptors import BASE_ALIGNMENT
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2
from sglang_xpu.ops.kv_cache.kernels import MANTISSAS
from sglang_xpu.ops.paged_attention.kernels.attend import paged_attention, paged_merge
from sglang_xpu.ops.paged_attention.spec import PagedAttention

# ROWS is the most query rows in a program, and VALUES is the most columns of their result. KEYS is the keys in a tile.
# PART and PIECE are the most columns of a key and of a value in one matmul. FILL is the number of programs that keep
# one core busy, and SHORTEST is the fewest keys that are worth a split.
_INTEL = {"num_stages": 2, "grf_mode": "256", "FILL": 4, "SHORTEST": 256}
_NO_DOT = {"ROWS": 8, "KEYS": 8, "PART": 128, "VALUES": 128, "PIECE": 64, "num_warps": 16, "warp_size": 16}
_SPACE = {"KEYS": (16, 32, 64, 128), "num_warps": (4, 8, 16), "num_stages": (2, 3, 4), "FILL": (1, 2, 4, 8)}


def _table(suffix: str, bmg: tuple[int, ...], cuda: tuple[int, ...]) -> Tiles:
    """`bmg` and `cuda` give values in the order of `names`. Those that they leave out come from `_INTEL`."""
    names = "ROWS", "KEYS", "PART", "VALUES", "PIECE", "num_warps", "num_stages", "FILL", "SHORTEST"
    default, nvidia = (dict(zip(names, row, strict=False)) for row in (bmg, cuda))
    return Tiles(f"paged_attention{suffix}", _INTEL | default, _SPACE, cuda=nvidia, dg2=_NO_DOT)


# For gathered keys, and for float32. The heads have up to 256 bytes, up to 512, or more.
DECODE = (
    _table(".decode", bmg=(16, 16, 128, 128, 64, 4), cuda=(64, 64, 128, 128, 128, 4, 2, 4, 64)),
    _table(".decode:wide", bmg=(16, 16, 128, 256, 32, 8), cuda=(32, 64, 256, 256, 256, 4, 2, 2, 64)),
    _table(".decode:widest", bmg=(16, 16, 64, 128, 64, 4), cuda=(16, 32, 128, 512, 512, 4, 2, 2, 64)),
)
PREFILL = (
    _table(".prefill", bmg=(128, 16, 128, 128, 64, 16), cuda=(128, 64, 128, 128, 128, 4, 2, 2, 256)),
    _table(".prefill:wide", bmg=(128, 16, 128, 128, 64, 16), cuda=(128, 64, 256, 256, 256, 8, 2, 1, 256)),
    _table(".prefill:widest", bmg=(128, 16, 32, 128, 64, 16), cuda=(64, 32, 64, 256, 256, 8, 2, 1, 256)),
)


def _block_table(suffix: str, **values: int) -> Tiles:
    """Returns a table for Intel's block loads. A warp owns WARP_ROWS rows, and FILL counts warps."""
    default = {"WARP_ROWS": 8, "KEYS": 16, "PART": 64, "VALUES": 256, "PIECE": 64, "FILL": 16, "SHORTEST": 208}
    space = {"KEYS": (16, 32, 64), "WARP_ROWS": (8, 16), "FILL": (8, 16, 32)}
    return Tiles(f"paged_attention{suffix}", default | {"num_stages": 1, "grf_mode": "256"} | values, space)


# The heads have up to 64 elements, up to 128, or more.
BLOCK_DECODE = (
    _block_table(".decode:blocks64", ROWS=64, KEYS=64),
    _block_table(".decode:blocks128", ROWS=64),
    _block_table(".decode:blocks256", ROWS=64),
)
BLOCK_PREFILL = (
    _block_table(".prefill:blocks64", ROWS=128, WARP_ROWS=16, KEYS=32, FILL=32),
    _block_table(".prefill:blocks128", ROWS=128, WARP_ROWS=16, PIECE=32, FILL=32),
    _block_table(".prefill:blocks256", ROWS=128, FILL=32),
)
# MOST is the most splits of a request, and the merge loads AT_ONCE of them at a time.
MERGE = Tiles(
    "paged_attention:merge",
    {"MOST": 64, "AT_ONCE": 8, "COLUMNS": 128, "num_warps": 1},
    cuda={"AT_ONCE": 64, "num_warps": 4},
)

HELD_BYTES = 8192  # half of a warp's registers. Its queries stay in them if they and its accumulator fit this.
# A split's float32 result is written and read again. At this many keys per query row, that adds a sixth to the traffic.
KEYS_PER_ROW = 13


class Plan(NamedTuple):
    attend: Binding
    merge: Binding
    tokens: int  # the tokens in a tile
    packed: bool  # whether the kernel takes q as [kv_heads, tokens, heads of a group, head_size]
    alignment: int  # the bytes that each token of q, k and v must start on
    across: int  # the programs for each tile of tokens
    merge_across: int  # the merge's programs for each row
    full: int  # the number of programs that fill the device
    most_splits: int
    shortest: int  # the fewest keys in a split


def _columns(size: int, most: int) -> int:
    """Returns a tile's width: the whole head if it fits, else a power of two from 32 that divides it, else `most`."""
    if size <= most:
        return max(next_power_of_2(size), 16)
    return math.gcd(size, most) if size % 32 == 0 else most


def _loads(layer: PagedAttention, queries: int, page_size: int) -> tuple[str, str]:
    """Returns how cached keys are loaded, and how new ones are. `cache` explains the names."""
    gpu, sizes = device.current(), (layer.head_size, layer.value_size)
    if not gpu.matrix_units:
        return "gather", "gather"
    if "cuda" in (gpu.kind, gpu.family):  # tests try Intel's tiles on NVIDIA too, which cannot take its loads
        takes_tma = not queries and all(size % 16 == 0 and size * layer.dtype.itemsize >= 64 for size in sizes)
        return "gather", "tma" if takes_tma else "gather"

    def fits(dtype: torch.dtype) -> bool:
        """A block load's rows must start on 64 bytes."""
        return all(size * dtype.itemsize % BASE_ALIGNMENT == 0 for size in sizes)

    stored, new = layer.cache_dtype or layer.dtype, "block" if fits(layer.dtype) else "gather"
    if not page_size:
        return new, new
    if page_size % 16 or not fits(stored):
        return "gather", new
    return "pairs" if stored.itemsize == 1 else "block", new


def _gather_tiles(layer: PagedAttention, queries: int) -> dict[str, Any]:
    head_bytes = max(layer.head_size, layer.value_size) * layer.dtype.itemsize
    tiles = (DECODE if queries else PREFILL)[(head_bytes > 256) + (head_bytes > 512)].pick()
    if queries:
        rows = next_power_of_2(queries * layer.heads // layer.kv_heads)
        tiles["ROWS"] = min(max(rows, 16 if device.current().matrix_units else 1), tiles["ROWS"])
    return tiles | {"HOLD": layer.head_size <= tiles["PART"], "PREFETCH": False}


def _block_tiles(layer: PagedAttention, queries: int, load: str) -> dict[str, Any]:
    size = max(layer.head_size, layer.value_size)
    tiles = (BLOCK_DECODE if queries else BLOCK_PREFILL)[(size > 64) + (size > 128)].pick()
    warp_rows = tiles.pop("WARP_ROWS")
    if load == "pairs":  # parting even and odd query columns is too slow to repeat, so leave room to hold the result
        warp_rows, tiles["VALUES"] = 8, min(tiles["VALUES"], 128)
    if queries:
        rows = queries * layer.heads // layer.kv_heads
        tiles["ROWS"] = min(max(next_power_of_2(rows), warp_rows), tiles["ROWS"])
        # One warp converts wide fp8 keys so slowly that twice the splits are worth their traffic.
        keys_per_row = KEYS_PER_ROW // 2 if load == "pairs" and size > 128 else KEYS_PER_ROW
        tiles["SHORTEST"] = min(keys_per_row * max(rows, 5), tiles["SHORTEST"])
    warps = tiles["ROWS"] // warp_rows
    row_bytes = 2 * layer.head_size + 4 * _columns(layer.value_size, tiles["VALUES"])  # a query and its float32 sums
    return tiles | {
        "num_warps": warps,
        "FILL": max(tiles["FILL"] // warps, 1),
        "HOLD": warp_rows * row_bytes <= HELD_BYTES,
        "PREFETCH": queries > 0,  # a prefill has enough warps to hide the wait for memory
    }


@device.planned
def attention(layer: PagedAttention, queries: int, page_size: int) -> Plan:
    """Returns a layer's launch plan.

    `queries` is the usual number of a request's new tokens, or 0 for a prefill. `page_size` is 0 if there is no cache.
    """
    gpu, group = device.current(), layer.heads // layer.kv_heads
    load, new_load = _loads(layer, queries, page_size)
    gathered = load == "gather"
    # The matrix units do not take float32, whose tiles are sized for plain arithmetic.
    tiles = (
        _gather_tiles(layer, queries) if gathered or layer.dtype.itemsize > 2 else _block_tiles(layer, queries, load)
    )
    fill, shortest = tiles.pop("FILL"), tiles.pop("SHORTEST")

    # A block load needs rows with one stride. A prefill gives each head its own programs, and a verify step packs q.
    head_blocks = cdiv(group, tiles["ROWS"]) if gathered or queries else group
    heads = cdiv(group, head_blocks)
    tokens = min(tiles["ROWS"] // heads, queries or tiles["ROWS"])
    packed = not gathered and heads > 1 and tokens > 1

    if not gathered:
        tiles["KEYS"] = math.gcd(tiles["KEYS"], page_size)  # so that no tile crosses a page
    value_columns = _columns(layer.value_size, tiles.pop("VALUES"))
    tiles["PART"], tiles["PIECE"] = _columns(layer.head_size, tiles["PART"]), min(tiles["PIECE"], value_columns)
    if load == "pairs":  # the even or odd query columns then have the shape of the scores, and so keep their layout
        tiles["KEYS"] = min(tiles["KEYS"], 32)
        tiles["PART"] = 2 * tiles["KEYS"]
    attend = paged_attention.bind(
        GROUP=group,
        KV_HEADS=layer.kv_heads,
        SIZE=layer.head_size,
        VALUE_SIZE=layer.value_size,
        LATENT=layer.cache == "latent",
        MANTISSA=MANTISSAS.get(layer.cache_dtype, 0),
        CAUSAL=layer.causal,
        LOCAL="window" if layer.window else "chunk" if layer.chunk else None,
        CAP=layer.cap,
        DOT=gpu.matrix_units,
        LOAD=load,
        NEW_LOAD=new_load,
        HEADS=heads,
        TOKENS=tokens,
        PACKED=packed,
        # Beside the conversion of fp8 keys the masks cost little, and a second loop would spill.
        UNMASKED_LOOP=gpu.matrix_units and not (queries or layer.reach or layer.invariant or load == "pairs"),
        NEW_KEYS=min(tiles["KEYS"], 16) if queries else tiles["KEYS"],
        PIECES=cdiv(min(value_columns, layer.value_size), tiles["PIECE"]),
        **tiles,
    )
    merging = MERGE.pick()
    most_splits = merging.pop("MOST")
    merging["COLUMNS"] = min(merging["COLUMNS"], next_power_of_2(layer.value_size))
    merge = paged_merge.bind(VALUE_SIZE=layer.value_size, **merging)
    across = layer.kv_heads * head_blocks * cdiv(layer.value_size, value_columns)
    merge_across = cdiv(layer.value_size, merging["COLUMNS"])
    alignment = BASE_ALIGNMENT if new_load == "block" else 16
    full = fill * gpu.cores
    return Plan(attend, merge, tokens, packed, alignment, across, merge_across, full, most_splits, shortest)
