"""Inputs for the gated delta ops, laid out as a model lays them out: views of projections, and pools with gaps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.conv.cases import TREE, before_poison, packing, pool, slot_list
from sglang_xpu.ops.gdn.layout import SNAPSHOT_GRID, Ring
from sglang_xpu.ops.spec import Maker

Pair = tuple[int, int]  # of the keys, then of the values


def _layer(make: Maker, count: int, heads: Pair, sizes: Pair, kept: Any = torch.float32, bias: Any = None) -> dict:
    """`kept` is the pool's type and `bias` that of the bias. The heads range from a long memory to a short one."""
    return {
        "log_rate": make.put(torch.linspace(-4.0, 0.0, heads[1])),
        "bias": make.normal(heads[1], dtype=bias),
        "pool": pool(make, count, heads[1], sizes[1], sizes[0], dtype=kept, std=0.25),
    }


def _inputs(make: Maker, tokens: int, count: int, heads: Pair, sizes: Pair, **types: Any) -> dict[str, Any]:
    widths = [heads[0] * sizes[0]] * 2 + [heads[1] * sizes[1]]
    q, k, v = before_poison(make, tokens, sum(widths)).split(widths, 1)
    b, a = before_poison(make, tokens, 2 * heads[1]).chunk(2, 1)
    q, k, v = q.unflatten(1, (-1, sizes[0])), k.unflatten(1, (-1, sizes[0])), v.unflatten(1, (-1, sizes[1]))
    return {"q": q, "k": k, "v": v, "a": a, "b": b} | _layer(make, count, heads, sizes, **types)


def _ring(make: Maker, slots: list[int], states: Tensor, key_heads: int, length: int) -> Ring:
    """Cursors at every depth, from the last down; the third token's flush is forced. Unwritten entries are NaN."""
    count, heads, value_size, key_size = states.shape
    cursors = [(length - 1 - 7 * token) % length for token in range(len(slots))]
    depth = torch.zeros(count, 1, 1, 1)
    depth[[slot % count for slot in slots], 0, 0, 0] = torch.tensor(cursors).float()

    def entries(values: Tensor, dtype: torch.dtype) -> Tensor:
        return make.put(values.where(torch.arange(length)[:, None] < depth, torch.nan).to(dtype))

    def normal(heads: int, size: int) -> Tensor:
        return torch.randn(count, heads, length, size, generator=make.generator)

    return Ring(
        entries(normal(heads, value_size) / 2, states.dtype),
        entries(F.normalize(normal(key_heads, key_size), dim=-1), states.dtype),
        entries(normal(heads, 1).abs() * -0.1, torch.float32)[..., 0],
        make.ints(cursors),
        make.ints([token == 2 for token in range(len(slots))]),
    )


def decode(make: Maker, slots: int | Sequence[int], **layer: Any) -> dict[str, Any]:
    slots = slot_list(slots)
    return _inputs(make, len(slots), max(slots) + 2, **layer) | {"slots": make.ints(slots)}


def buffered(make: Maker, slots: int | Sequence[int], ring: int, **layer: Any) -> dict[str, Any]:
    arguments = decode(make, slots, **layer)
    return arguments | {"ring": _ring(make, slot_list(slots), arguments["pool"], layer["heads"][0], ring)}


def verify(make: Maker, slots: int | Sequence[int], tree: bool, given: Any = None, **layer: Any) -> dict[str, Any]:
    """`given` is the inputs' type, if it is not the case's."""
    slots, make.dtype = slot_list(slots), given or make.dtype
    arguments = _inputs(make, len(slots) * len(TREE), max(slots) + 2, **layer)
    states = arguments["pool"]
    return arguments | {
        "slots": make.ints(slots),
        "scratch": make.poisoned(len(slots) + 1, len(TREE), *states.shape[1:], dtype=states.dtype),
        "rows": make.ints(range(len(slots), 0, -1)),
        "parents": make.ints([TREE] * len(slots), torch.int64) if tree else None,
    }


def prefill(make: Maker, lengths: Sequence[int], marked: bool = False, **layer: Any) -> dict[str, Any]:
    """If `marked`, each sequence but the second asks for the state before its last stretch of 64."""
    arguments = _inputs(make, sum(lengths), len(lengths) + 1, **layer) | packing(make, lengths)
    if marked:
        arguments["marks"] = make.ints([-1 if i == 1 else (n - 1) // SNAPSHOT_GRID for i, n in enumerate(lengths)])
        arguments["snapshots"] = make.poisoned(len(lengths), *arguments["pool"].shape[1:], dtype=torch.float32)
    return arguments


def step(
    make: Maker, slots: int | Sequence[int], heads: Pair, sizes: Pair, width: int = 4, ring: int = 0, **types: Any
) -> dict[str, Any]:
    slots, values = slot_list(slots), heads[1] * sizes[1]
    channels, count = 2 * heads[0] * sizes[0] + values, max(slots) + 2
    arguments = _layer(make, count, heads, sizes, **types)
    return arguments | {
        "qkvz": before_poison(make, len(slots), channels + values),
        "ba": before_poison(make, len(slots), 2 * heads[1]),
        "conv_pool": pool(make, count, channels, width - 1, dtype=types.get("bias")),
        "conv_weight": make.normal(channels, width, std=0.5),
        "norm_weight": make.normal(sizes[1]),
        "eps": 1e-6,
        "slots": make.ints(slots),
        "ring": _ring(make, slots, arguments["pool"], heads[0], ring) if ring else None,
    }
