"""The reference for writing to the KV cache. It copies a token at a time, and skips one whose slot is negative."""

from torch import Tensor


def store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            k_cache[slot], v_cache[slot] = k[token], v[token]
