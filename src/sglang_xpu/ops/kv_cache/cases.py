"""Test cases for writing to the KV cache."""

from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Cases, Maker, Work, case
from sglang_xpu.ops.kv_cache.spec import KvStore


def _build(make: Maker, tokens: int, width: int, strides: tuple[int, int], skip_every: int = 0) -> dict[str, Any]:
    """`strides` are the row strides of k and of v. Every `skip_every`-th token gets the slot -1."""
    k, v = (make.normal(tokens, stride)[:, -width:] for stride in strides)
    slots = torch.randperm(2 * tokens, generator=make.generator)[:tokens]
    if skip_every:
        slots[::skip_every] = -1
    caches = {name: make.normal(2 * tokens, width) for name in ("k_cache", "v_cache")}
    return {"k": k, "v": v, "slots": make.put(slots), **caches}


def _case(spec: KvStore, **batch: int) -> Case:
    return case(_build, spec.dtype, **batch, width=spec.width, strides=(spec.width, 3 * spec.width))


def work(k: Tensor, **_: Any) -> Work:
    return Work(4 * k.nbytes)  # reads and writes k and v


CASES = Cases(
    KvStore,
    edge_cases=[
        *(case(_build, dtype, tokens=21, width=72, strides=(149, 75), skip_every=4) for dtype in FLOATS),
        case(_build, torch.float16, tokens=5, width=72, strides=(72, 216)),
        case(_build, torch.float16, tokens=3, width=1100, strides=(2200, 1100), skip_every=1),
    ],
    checked=lambda spec: [_case(spec, tokens=5, skip_every=4)],
    timed=lambda spec: [_case(spec, tokens=tokens) for tokens in (8, 4096)],
    work=work,
)
