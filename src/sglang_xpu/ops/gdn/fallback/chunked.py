"""Prefill in vectorised torch, with the maths of `kernels.chunked`. It reads no length back from the device."""

import torch
from torch import Tensor

from sglang_xpu.ops.core import sequences
from sglang_xpu.ops.gdn.fallback.recurrent import prepare
from sglang_xpu.ops.gdn.layout import SNAPSHOT_GRID as CHUNK

AT_ONCE = 16  # chunks solved together, which bounds the memory in use


def _inverse(lower: Tensor) -> Tensor:
    """(I + lower)^-1, by joining the inverses of diagonal blocks in pairs."""
    index = torch.arange(CHUNK, device=lower.device)
    apart = index[:, None] ^ index
    inverse = (apart == 0).float().expand_as(lower)
    for level in range(CHUNK.bit_length() - 1):
        inverse = inverse.where(apart >> level != 1, -inverse @ lower @ inverse)
    return inverse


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
    live = token < starts[owner + 1][:, None]
    # Whatever belongs to no token, or is not wanted, goes to one spare row.
    out = inputs["v"].new_empty(tokens + 1, heads, size)
    states = sequences.read(pool, slots)
    if marks is not None and snapshots is not None:
        marked = torch.cat([snapshots, snapshots[:1]]).float()
        target = owner.where((number == marks[owner]) & live[:, 0], count)
    for first in range(0, chunks if tokens else 0, AT_ONCE):
        at, real = token[first : first + AT_ONCE].flatten(), live[first : first + AT_ONCE].flatten()
        picked = {name: x[at.clamp(max=tokens - 1)] for name, x in inputs.items()}
        q, k, v, g, strength = (
            x.where(real[:, None, None], 0.0).unflatten(0, (-1, CHUNK)).transpose(1, 2)
            for x in prepare(**picked, log_rate=log_rate, bias=bias)
        )
        total = g.cumsum(2)
        decay = (total - total.mT).tril().exp().tril()
        solution = _inverse((k @ k.mT * decay * strength).tril(-1)) * strength.mT
        written, erased = solution @ v, solution @ (k * total.exp())
        shown, q = q @ k.mT * decay, q * total.exp()
        k, kept = k * (total[:, :, -1:] - total).exp(), total[:, :, -1:].exp()
        for index in range(len(v)):
            here = slice(first + index, first + index + 1)
            state = states[owner[here]]
            if marks is not None and snapshots is not None:
                marked[target[here]] = state
            deltas = written[index] - erased[index] @ state[0].mT
            written[index] = q[index] @ state[0].mT + shown[index] @ deltas
            states[owner[here]] = state * kept[index] + deltas.mT @ k[index]
        out[at.where(real, tokens)] = written.transpose(1, 2).flatten(0, 1).to(out.dtype)
    sequences.write(pool, slots, states)
    if marks is not None and snapshots is not None:
        snapshots.copy_(marked[:count])
    return out[:tokens]
