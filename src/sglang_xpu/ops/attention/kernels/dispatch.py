"""Launches the attention kernel on strided q, k and v, which are copied only if a head is not contiguous."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.attention.kernels.flash import flash_attention
from sglang_xpu.ops.core.descriptors import describable
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2

LARGEST_HEAD = 256
DTYPES = (torch.float16, torch.bfloat16)

# Each table is named after its largest head. An Intel warp takes 16 queries, or 8 in the last table. With more queries
# or keys, or with SKIP_MAX on heads of 128, it would spill registers.
_INTEL = {"QUERIES": 128, "KEYS": 32, "STRIP": 32, "num_warps": 8, "num_stages": 2, "grf_mode": "256"}
_CUDA = {"KEYS": 64, "STRIP": LARGEST_HEAD, "RELOAD_Q": False, "num_warps": 4}
_SPACE = {"QUERIES": (64, 128, 256), "KEYS": (16, 32, 64, 128), "num_warps": (4, 8, 16, 32), "num_stages": (2, 3)}
NARROW_TILES = Tiles("attention:64", _INTEL | {"RELOAD_Q": False, "SKIP_MAX": True}, _SPACE, cuda=_CUDA)
TILES = Tiles("attention:128", _INTEL | {"RELOAD_Q": True, "SKIP_MAX": False}, _SPACE, cuda=_CUDA | {"SKIP_MAX": True})
WIDE_TILES = Tiles(
    "attention:256", _INTEL | {"QUERIES": 64, "KEYS": 16, "RELOAD_Q": False, "SKIP_MAX": False}, cuda=_CUDA
)


def _tiles(head_size: int, aligned: bool) -> Tiles:
    if head_size > 128 or not aligned:  # without descriptors, each element's address takes registers too
        return WIDE_TILES
    return TILES if head_size > 64 else NARROW_TILES


@planned
def _plan(
    dtype: torch.dtype, heads: int, kv_heads: int, head_size: int, strides: tuple[int, ...], causal: bool, aligned: bool
) -> Binding:
    aligned = aligned and describable(head_size, heads * head_size, dtype.itemsize)  # the output's rows too
    tiles = _tiles(head_size, aligned).pick()
    tiles["STRIP"] = min(tiles["STRIP"], max(next_power_of_2(head_size), 32))
    tiles["SKIP_MAX"] = tiles["SKIP_MAX"] and dtype == torch.bfloat16
    return flash_attention.bind(
        **dict(zip(("Q_STRIDE", "K_STRIDE", "V_STRIDE"), strides, strict=True)),
        HEADS=heads,
        GROUP=heads // kv_heads,
        HEAD_SIZE=head_size,
        CAUSAL=causal,
        DESCRIPTORS=aligned,
        **tiles,
    )


def _aligned(x: Tensor) -> bool:
    """Returns whether tensor descriptors can load x. Each batch and head must start on 16 bytes, or 8 elements."""
    heads_aligned = x.data_ptr() % 16 == (x.stride(0) | x.stride(2)) % 8 == 0
    return heads_aligned and describable(x.shape[3], x.stride(1), x.itemsize)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, lse: Tensor | None = None, bounds: Tensor | None = None
) -> Tensor:
    (batch, queries, heads, head_size), (_, keys, kv_heads, _) = q.shape, k.shape
    if k.shape != v.shape or k.shape != (batch, keys, kv_heads, head_size) or heads % kv_heads:
        raise ValueError(f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit each other.")
    if not (q.dtype == k.dtype == v.dtype in DTYPES and head_size <= LARGEST_HEAD and scale > 0):
        raise ValueError(
            f"The attention kernel takes one 16-bit dtype, head sizes up to {LARGEST_HEAD} and a positive scale, "
            f"not {q.dtype}, {k.dtype} and {v.dtype}, {head_size} and {scale}."
        )
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    token_strides = q.stride(1), k.stride(1), v.stride(1)
    launch = _plan(q.dtype, heads, kv_heads, head_size, token_strides, causal, all(map(_aligned, (q, k, v))))
    sequences, block = 0 if bounds is None else len(bounds) - 1, launch.constants["QUERIES"]
    out = q.new_empty(q.shape)
    batch_and_head_strides = (x.stride(dim) for x in (q, k, v) for dim in (0, 2))
    # Packed sequences need a spare tile each, as `chunk_count` explains. The rows after them count as one more.
    grid = cdiv(queries, block) + sequences + bool(sequences), heads, batch
    launch(grid, q, k, v, out, lse, bounds, sequences, queries, keys, float(scale), *batch_and_head_strides)
    return out


def dense(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    return _attend(q, k, v, scale, causal)


def chunk(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp [batch, heads, queries], with which a caller merges chunks of keys."""
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
    return _attend(q, k, v, scale, causal, lse=lse), lse


def packed(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Sequence[int] | None, scale: float, causal: bool
) -> Tensor:
    """Attends within packed sequences, with no batch axis. `bounds` is cu_seqlens; `host_bounds` is not needed here."""
    if len(q) != len(k):
        raise ValueError(f"Packed q and k share their bounds, but have {len(q)} and {len(k)} rows.")
    return _attend(q[None], k[None], v[None], scale, causal, bounds=bounds.contiguous())[0]
