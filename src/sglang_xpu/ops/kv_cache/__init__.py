"""Writing new keys and values into the KV cache."""

from collections.abc import Iterator
from typing import Any

import torch

from sglang_xpu.ops.kv_cache import kernels, plain
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def _build(make: Maker, tokens: int, width: int, queries: int, skip_every: int = 0) -> dict[str, Any]:
    _, k, v = make.normal(tokens, queries + 2 * width).split([queries, width, width], 1)
    if tokens == 1:  # SGLang's view of a lone row forgets the projection's stride
        k, v = k[0][None], v[0][None]
    slots = torch.randperm(2 * tokens, generator=make.generator)[:tokens]
    if skip_every:
        slots[::skip_every] = -1
    caches = {name: make.normal(2 * tokens, width) for name in ("k_cache", "v_cache")}
    return {"k": k, "v": v, "slots": make.put(slots), **caches}


def _shapes(model: Model, tokens: int) -> Iterator[Case]:
    width, queries = model.kv_heads * model.head_size, model.heads * model.head_size
    if width:
        yield case(_build, model.dtype, tokens=tokens, width=width, queries=queries)


OPS = (
    Op(
        "kv_cache",
        plain.reference,
        plain.store,
        kernels.store,
        edges=[
            *(case(_build, dtype, tokens=21, width=72, queries=5, skip_every=4) for dtype in FLOATS),
            case(_build, torch.float16, tokens=3, width=1100, queries=0, skip_every=1),
        ],
        shapes=lambda model: [*_shapes(model, 1), *_shapes(model, 5)],
        work=lambda k, **_: Work(4 * k.nbytes),
        timed=lambda model: [*_shapes(model, 8), *_shapes(model, 4096)],
    ),
)
