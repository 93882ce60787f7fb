"""Prefill in vectorised torch, with the maths of `kernels.chunked`. It reads no length back from the device.

The Arc A-series serves with this, so it spares launches and passes over memory. q and k are never copied for each value
head, and a token's factors go into the small [CHUNK, CHUNK] matrices where they can.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_xpu.ops.core import sequences
from sglang_xpu.ops.gdn.fallback.recurrent import gates, unit
from sglang_xpu.ops.gdn.layout import SNAPSHOT_GRID as CHUNK

AT_ONCE = 16  # chunks solved together, which bounds the memory in use
SMALLEST_BLOCK = 16  # a GPU multiplies smaller matrices no faster


class Solved(NamedTuple):
    """All about some chunks that does not depend on their states. Each begins with [chunks, value heads, CHUNK]."""

    deltas: Tensor  # what each token would write to a state of zeros
    erased: Tensor  # times the state, what it writes less
    faded: Tensor  # the keys, decayed to the chunk's end
    grown: Tensor  # the decay since the chunk's start
    shown: Tensor  # how much of each token's write each query sees


def _inverse(lower: Tensor) -> Tensor:
    """(I + lower)^-1, by joining the inverses of diagonal blocks in pairs."""
    size = lower.shape[-1]
    if size > SMALLEST_BLOCK:
        half, inverse = size // 2, torch.zeros_like(lower)
        top, bottom = _inverse(torch.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        inverse[..., :half, :half], inverse[..., half:, half:] = top, bottom
        inverse[..., half:, :half] -= bottom @ lower[..., half:, :half] @ top
        return inverse
    index, minus = torch.arange(size, device=lower.device), -lower
    apart = index[:, None] ^ index
    inverse = minus.where(apart == 1, (apart == 0).float())
    for level in range(1, size.bit_length() - 1):
        inverse = inverse.where(apart >> level != 1, inverse @ minus @ inverse)
    return inverse


def _solve(q: Tensor, k: Tensor, v: Tensor, g: Tensor, strength: Tensor) -> Solved:
    """Each is [chunks, its own heads, CHUNK, size]."""

    def shared(by_key: Tensor, by_value: Tensor) -> Tensor:
        return (by_key[:, :, None] * by_value.unflatten(1, (k.shape[1], -1))).flatten(1, 2)

    total = g.cumsum(2)
    decay, grown = (total - total.mT).exp_().tril_(), total.exp()
    solution = _inverse(shared(k @ k.mT, decay).mul_(strength).tril_(-1)).mul_(strength.mT)
    erased = ((solution * grown.mT).reshape(*k.shape[:2], -1, CHUNK) @ k).view(*v.shape[:3], -1)
    faded, shown = shared(k, (total[:, :, -1:] - total).exp()), shared(q @ k.mT, decay)
    return Solved(solution @ v, erased, faded, grown, shown)


def _chain(solved: Solved, opens: Tensor, before: Tensor, state: Tensor) -> Tensor:
    """The state after each chunk. It completes `solved.deltas`, and `before` where a chunk opens no sequence."""
    after = torch.empty_like(before)
    for fresh, old, new, delta, erased, faded, grown, _ in zip(opens, before, after, *solved, strict=True):
        torch.where(fresh, old, state, out=old)
        delta.baddbmm_(erased, old.mT, alpha=-1)
        state = torch.mul(old, grown[:, -1:], out=new).baddbmm_(delta.mT, faded)
    return after


def _by_chunk(x: Tensor, at: Tensor, live: Tensor) -> Tensor:
    """[chunks, heads, CHUNK, size], contiguous and in float32, from [tokens, heads, size]."""
    heads = torch.arange(x.shape[1], device=x.device)[:, None]
    return x[at[:, None], heads].masked_fill_(~live[:, None, :, None], 0).float()


def prefill(
    pool: Tensor,
    slots: Tensor,
    starts: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    marks: Tensor | None = None,
    snapshots: Tensor | None = None,
    **inputs: Tensor,
) -> Tensor:
    (tokens, heads, size), count, device = inputs["v"].shape, len(slots), pool.device
    chunks = sequences.chunk_count(tokens, count, CHUNK)
    bases = starts[:-1] // CHUNK + torch.arange(count, device=device)
    owner = sequences.owners(bases, chunks)
    number = torch.arange(chunks, device=device) - bases[owner]
    token = (starts[owner] + number * CHUNK)[:, None] + torch.arange(CHUNK, device=device)
    live, opens = token < starts[owner + 1][:, None], number == 0
    # Whatever belongs to no token, or is not wanted, goes to one spare row.
    out, at, to = inputs["v"].new_empty(tokens + 1, heads, size), token.clamp(max=tokens - 1), token.where(live, tokens)
    initial, closes = sequences.read(pool, slots), owner.where(opens.roll(-1), count)
    state, final = initial[:1].squeeze(0), torch.cat([initial, initial[:1]])
    if marks is not None and snapshots is not None:
        marked = torch.cat([snapshots, snapshots[:1]]).float()
        target = owner.where((number == marks[owner]) & live[:, 0], count)
    given = inputs["q"], inputs["k"], inputs["v"], *gates(inputs["a"], inputs["b"], log_rate, bias)
    for first in range(0, chunks if tokens else 0, AT_ONCE):
        these = slice(first, first + AT_ONCE)
        q, k, v, g, strength = (_by_chunk(x, at[these], live[these]) for x in given)
        q, before = unit(q, q.shape[-1] ** -0.5), initial[owner[these]]
        solved = _solve(q, unit(k), v, g, strength)
        after = _chain(solved, opens[these], before, state)
        final[closes[these]], state = after, after[-1]
        if marks is not None and snapshots is not None:
            marked[target[these]] = before
        recalled = (before.reshape(*q.shape[:2], -1, q.shape[-1]) @ q.mT).view(len(q), heads, size, CHUNK).mT
        out[to[these]] = (solved.shown @ solved.deltas).addcmul_(recalled, solved.grown).to(out.dtype).transpose(1, 2)
    sequences.write(pool, slots, final[:count])
    if marks is not None and snapshots is not None:
        snapshots.copy_(marked[:count])
    return out[:tokens]
