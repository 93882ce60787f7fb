"""The shapes of the paged attention ops' arguments.

q is [tokens, heads, head_size], or the same with its last two dimensions joined. k and v are the new tokens' keys and
values, [tokens, kv_heads, size]. They are None where the cache holds them already. The result is
[tokens, heads * value_size].
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Cache(NamedTuple):
    """One layer's keys and values, each [slots, kv_heads, size] and contiguous. Latent values are a view of keys."""

    keys: Tensor
    values: Tensor
    mapping: Tensor | None = None  # int64: slot s of the page table is slot mapping[s] of this cache
    k_scale: float = 1.0  # an 8-bit cache holds k / k_scale and v / v_scale
    v_scale: float = 1.0


class Batch(NamedTuple):
    """A batch's page table and lengths. Token p of request r is in slot table[firsts[r] + p], at any page size.

    Unless the batch is `scattered`, tokens that share p // page_size are in consecutive slots. After `Cache.mapping`,
    that holds only for the tokens that a query still sees. The unused slots of a page may hold anything.
    """

    table: Tensor
    firsts: Tensor  # int64 [requests]
    cached: Tensor  # int64 [requests]: how many tokens come before the new ones
    longest: int  # no value of `cached` is larger
    starts: Tensor | None = None  # int32 [requests + 1]: each request's first row of q. None in a decode step.
    counts: Sequence[int] = ()  # the differences of `starts`, on the CPU
    scattered: bool = False  # the table ignores the layer's page size, as that of a draft tree's branches does


class Mask(NamedTuple):
    """A custom mask that says which new tokens each new token sees. It replaces the causal mask.

    Request r has a matrix of [new, cached + new] from allowed[starts[r]] on. Its cached columns are not read.
    """

    allowed: Tensor  # uint8
    starts: Tensor  # int64 [requests]
    positions: Tensor | None = None  # int64 [tokens]: each new token's position, which in a tree follows from its depth
