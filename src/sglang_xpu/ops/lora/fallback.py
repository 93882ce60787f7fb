"""LoRA in vectorised torch. `kernels.pool` has the shapes."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from sglang_xpu.ops.lora.layout import Routing, adapted

MOST_RUNS = 8  # beyond this, a product for each run costs more launches than multiplying by every slot
HEADROOM = 64  # in float16, a x is kept so many times smaller: one large input can take it past that type's range


def linear(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    routing.check(len(x))
    out, x, slices = base(), x.to(a.dtype), list(enumerate(itertools.pairwise(edges)))
    room = HEADROOM if torch.float16 in (a.dtype, out.dtype) else 1
    if not routing.slots and (routing.order is None or len(routing.runs) <= MOST_RUNS):
        for rows, (_, slot, rank, scale) in adapted(routing):
            low = _shrink(x[rows], a[slot, : len(slices) * rank], room).to(out.dtype)
            for part, (start, end) in slices:
                weights = b[slot, start:end, :rank].T.to(out.dtype)
                out[rows, start:end].addmm_(low[:, part * rank : (part + 1) * rank], weights, alpha=scale * room)
        return out
    entries = routing.rows[: len(x)]
    every, index = _shrink(x, a.flatten(0, 1), room), torch.arange(b.shape[2], device=x.device)
    for part, (start, end) in slices:
        own = every.gather(1, (entries[:, :1] * a.shape[1] + part * entries[:, 1:2] + index).long())
        _expand_all(out[:, start:end], own, b[:, start:end], entries, room)
    return out


def _shrink(x: Tensor, a: Tensor, room: int) -> Tensor:
    """a x / room. The product applies alpha to its float32 sums, before it rounds them."""
    return x.new_empty(len(x), len(a)).addmm_(x, a.T, beta=0, alpha=1 / room)


def swiglu(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    gate, up = linear(base, x, a, b, edges, routing).chunk(2, 1)
    return (silu(gate.float()) * up).to(up.dtype)


def embedding(out: Tensor, ids: Tensor, a: Tensor, b: Tensor, routing: Routing) -> None:
    routing.check(len(ids))
    entries, known = routing.rows[: len(ids)], (ids >= 0) & (ids < a.shape[2])
    low = a[entries[:, 0].long(), :, ids.where(known, 0)]
    _expand_all(out, low.where(known[:, None], 0), b, entries)


def _expand_all(out: Tensor, low: Tensor, b: Tensor, entries: Tensor, gain: int = 1) -> None:
    """One product with every slot's b, in which a row's `low` is zero for all but its own."""
    slot, rank, scale = entries[:, :1], entries[:, 1:2], entries.view(torch.float32)[:, 2:3]
    index = torch.arange(b.shape[2], device=b.device)
    live = (slot == torch.arange(len(b), device=b.device))[:, :, None] & (index < rank)[:, None, :]
    # Zero times what an evicted adapter left behind could be NaN, so b is cleared too.
    weights = b.where(live.any(0)[:, None, :], 0).transpose(0, 1).flatten(1)
    spread = low[:, None, :].where(live, 0).flatten(1)
    out.addcmul_(spread @ weights.T, scale, value=gain)
