"""Rotary position embedding of q and k."""

from collections.abc import Iterator
from typing import Any

import torch

from sglang_xpu.ops.models import Model
from sglang_xpu.ops.rope import kernels, plain
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def build(
    make: Maker, tokens: int, heads: tuple[int, int], size: int, rotary: int, neox: bool, split: bool = False
) -> dict[str, Any]:
    """q and k as a fused projection leaves them; with `split`, their heads have a dimension of their own."""
    q, k, _ = make.normal(tokens, (heads[0] + 2 * heads[1]) * size).split([n * size for n in (*heads, heads[1])], 1)
    if split:
        q, k = (x.unflatten(1, (-1, size)) for x in (q, k))
    angles = torch.outer(torch.arange(64.0), 1e4 ** -(torch.arange(0, rotary, 2) / rotary))
    cache = make.put(torch.cat([angles.cos(), angles.sin()], 1))
    positions = make.put(torch.randint(64, (tokens,), generator=make.generator))
    return {"q": q, "k": k, "positions": positions, "cache": cache, "head_size": size, "neox": neox}


def _shapes(model: Model, tokens: int = 5) -> Iterator[Case]:
    if model.rotary:
        sizes = {"heads": (model.heads, model.kv_heads), "size": model.head_size, "rotary": model.rotary}
        yield case(build, model.dtype, tokens=tokens, neox=model.neox, **sizes)


OPS = (
    Op(
        "rope",
        plain.reference,
        plain.rope,
        kernels.rope,
        edges=[
            *(case(build, dtype, tokens=5, heads=(6, 2), size=80, rotary=80, neox=True) for dtype in FLOATS),
            case(build, torch.float16, tokens=3, heads=(3, 1), size=192, rotary=64, neox=False, split=True),
            case(build, torch.float32, tokens=1, heads=(1, 1), size=2, rotary=2, neox=False),
        ],
        shapes=_shapes,
        work=lambda q, k, cache, head_size, **_: Work(2 * (q.nbytes + k.nbytes) * cache.shape[1] // head_size),
        timed=lambda model: [*_shapes(model, 8), *_shapes(model, 4096)],
    ),
)
