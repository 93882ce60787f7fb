"""Describes one attention layer that reads the KV cache. The ops take this spec as their first argument."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch

from sglang_xpu.ops.core.spec import BF16, FP16, LLAMA_1B, LLAMA_8B, QWEN3_5, QWEN3_MOE, Spec

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class PagedAttention(Spec):
    heads: int
    kv_heads: int
    head_size: int  # of q and k
    value_size: int
    # "own": the layer stores its keys and values. "latent": its values are the first columns of its keys, as in MLA.
    # "shared": it reads what another layer stored. "none": it sees only prompts that have no cached prefix.
    cache: Literal["own", "latent", "shared", "none"] = "own"
    cache_dtype: torch.dtype | None = None  # the KV cache's dtype, if that differs from `dtype`
    mapped: bool = False  # the layer's cache numbers its slots differently: see `Cache.mapping`
    causal: bool = True
    window: int = 0  # sliding window: a query sees only keys that are fewer than this many tokens away
    chunk: int = 0  # chunked attention: a query sees only keys in its own chunk of this many tokens
    cap: float = 0.0  # soft cap: scores become cap * tanh(score / cap)
    # The dtype of the attention sinks. A sink is a score for each head that is added only to softmax's denominator.
    sinks: torch.dtype | None = None
    spans: bool = False  # a prefill may bring a `Mask`, so that the tokens of one image (a span) see each other
    drafts: int = 0  # with speculation, the tokens that a request verifies in one step
    branches: bool = False  # the layer also decodes a draft tree's branches, whose page table is int64
    invariant: bool = False  # a request must get the same bits in any batch, and however its prefill is chunked
    page_size: int = 1  # a request's tokens lie in runs of this many consecutive slots: see `Batch`

    @property
    def reach(self) -> int:
        """The most keys that a causal query sees, or 0 for all."""
        return self.window or self.chunk


_Paged = functools.partial(PagedAttention, page_size=64)

EXAMPLES = {
    LLAMA_8B: [_Paged(FP16, 32, 8, 128, 128)],
    LLAMA_1B: [_Paged(BF16, 32, 8, 64, 64)],
    QWEN3_MOE: [_Paged(BF16, 32, 4, 128, 128)],
    QWEN3_5: [_Paged(BF16, 16, 4, 256, 256)],
    "Llama-3.1-8B with EAGLE and an fp8 cache": [_Paged(BF16, 32, 8, 128, 128, cache_dtype=E4M3, drafts=4)],
    "Qwen3.5-4B with an fp8 cache": [_Paged(BF16, 16, 4, 256, 256, cache_dtype=E4M3)],
    "Llama-3.1-8B with pages of 1": [PagedAttention(BF16, 32, 8, 128, 128, drafts=4)],
    "gpt-oss-20b": [_Paged(BF16, 64, 8, 64, 64, mapped=True, window=128, sinks=BF16)],
    "Gemma-2-9B": [_Paged(BF16, 16, 8, 256, 256, window=4096, cap=50.0)],
    "Gemma-4-31B": [
        _Paged(BF16, 32, 16, 256, 256, mapped=True, window=1024, spans=True),
        _Paged(BF16, 32, 4, 512, 512),
    ],
    "DeepSeek-V2-Lite": [
        _Paged(BF16, 16, 1, 576, 512, cache="latent"),
        _Paged(BF16, 16, 16, 192, 128, cache="none"),
    ],
}
