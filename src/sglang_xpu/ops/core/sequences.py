"""Sequences packed end to end, and the pools that hold their states.

`starts` is [sequences + 1]: each sequence's first token, then the number of tokens. `slots` gives each sequence's row
of a pool. A negative slot marks padding, which starts from zeros and saves nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def one_each(slots: Tensor, tokens: int) -> Tensor:
    """The slots of a decode step, as a kernel reads them."""
    if slots.shape[0] != tokens:
        raise ValueError(f"A decode step of {tokens} tokens needs as many slots, not {slots.shape[0]}.")
    return slots.contiguous()


def chunk_count(tokens: int, sequences: int, chunk: int) -> int:
    """How many chunks to launch. Sequence s has those from starts[s] // chunk + s on, so the CPU needs no lengths."""
    return tokens // chunk + sequences


@triton.jit
def find_chunk(starts: tl.tensor, sequences: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> tuple:
    """A chunk's sequence, that sequence's first token and length, and the chunk's offset, perhaps past its end."""
    low, high = index * 0, sequences + index * 0
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // CHUNK + middle <= index
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = tl.load(starts + low).to(tl.int32)
    return low, first, tl.load(starts + low + 1).to(tl.int32) - first, (index - first // CHUNK - low) * CHUNK


def owners(firsts: Tensor, count: int) -> Tensor:
    """For each of `count` items, the last run that begins at or before it. `firsts` ascends from zero."""
    marks = firsts.new_zeros(count + 1, dtype=torch.int64)
    return marks.index_add_(0, firsts.long(), torch.ones_like(firsts, dtype=torch.int64))[:count].cumsum(0) - 1


def per_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))


def read(pool: Tensor, slots: Tensor) -> Tensor:
    """Each sequence's row, in float32."""
    return pool[slots.clamp(min=0).long()].float().where(per_row(slots >= 0, pool), 0.0)


def write(pool: Tensor, slots: Tensor, values: Tensor) -> None:
    """pool[slots] = values. Dropping the padding would need the CPU, so it repeats the first real write instead."""
    real = slots >= 0
    source = torch.arange(len(slots), device=slots.device).where(real, real.int().argmax())
    rows = slots[source].clamp(min=0).long()
    pool[rows] = values[source].to(pool.dtype).where(per_row(real[source], pool), pool[rows])
