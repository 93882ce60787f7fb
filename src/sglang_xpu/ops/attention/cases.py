"""Inputs for attention over whole sequences."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.attention.spec import Attention
from sglang_xpu.ops.core.cases import Case, Cases, Maker, Work, case
from sglang_xpu.ops.core.spec import BF16, FP16

TIMED_TOKENS = 8192


def _build(
    make: Maker,
    queries: int,
    keys: int,
    size: int,
    heads: int = 2,
    group: int = 1,
    batch: int = 1,
    causal: bool = False,
    layout: str = "plain",
    peaked: bool = False,
) -> dict[str, Any]:
    """Builds q, k and v. If `peaked`, one key of the last head scores about 100, where exp overflows float32."""

    def tensor(tokens: int, count: int) -> Tensor:
        if layout == "by_head":
            return make.normal(batch, count, tokens, size).transpose(1, 2)
        if layout == "unaligned":
            return make.normal(batch, tokens, count, size + 1)[..., 1:]
        return make.normal(batch, tokens, count, size)

    q, k, v = tensor(queries, heads), tensor(keys, heads // group), tensor(keys, heads // group)
    if peaked:
        q[:, :, -1, 0], k[:, :, -1, 0], k[:, 1, -1, 0] = 10, 0, 5 * size**0.5
    return {"q": q, "k": k, "v": v, "scale": 2 * size**-0.5, "causal": causal}


def _build_packed(
    make: Maker, lengths: Sequence[int], size: int, heads: int = 2, causal: bool = False, dim: int = 1, spare: int = 0
) -> dict[str, Any]:
    """Builds q, k and v as views of one tensor: side by side as in a qkv projection, or by head if `dim` is 2."""
    bounds = (0, *itertools.accumulate(lengths))
    q, k, v = make.normal(bounds[-1] + spare, *((3, heads) if dim == 1 else (heads, 3)), size).unbind(dim)
    packing = {"bounds": make.ints(bounds), "host_bounds": bounds}
    return {"q": q, "k": k, "v": v, "scale": 2 * size**-0.5, "causal": causal} | packing


def _build_peaked(make: Maker, peak: float, level: float = 0.0, causal: bool = False) -> dict[str, Any]:
    """Builds inputs in which each even query scores about `peak` on one key, and about `level` on the others."""
    q, k, v = (torch.randn(1, tokens, 1, 64, generator=make.generator) for tokens in (20, 200, 200))
    q[:, ::2, :, 0], q[:, 1::2, :, 0], k[..., 0], k[:, 100, :, 0] = 10, 0, level, peak
    q, k, v = (make.put(x.to(make.dtype)) for x in (q, k, v))
    return {"q": q, "k": k, "v": v, "scale": 0.1, "causal": causal}


def _case(build: Callable[..., dict[str, Any]], spec: Attention, **batch: Any) -> Case:
    return case(build, spec.dtype, size=spec.head_size, heads=spec.heads, **batch)


def dense_checked(spec: Attention) -> list[Case]:
    """Returns `chunk`'s cases and a causal one, which is how a text encoder calls the op."""
    return [*chunk_checked(spec), _case(_build, spec, queries=70, keys=70, causal=True)]


def chunk_checked(spec: Attention) -> list[Case]:
    return [_case(_build, spec, queries=140, keys=70, peaked=True)]


def work(q: Tensor, k: Tensor, v: Tensor, causal: bool, host_bounds: Sequence[int] = (), **_: Any) -> Work:
    scores = sum((stop - start) ** 2 for start, stop in itertools.pairwise(host_bounds))
    scores = scores or q.shape[0] * q.shape[1] * k.shape[1]
    return Work(2 * q.nbytes + k.nbytes + v.nbytes, (2 if causal else 4) * scores * q.shape[-2] * q.shape[-1])


DENSE = Cases(
    Attention,
    edge_cases=[
        case(_build, FP16, queries=150, keys=150, size=128, heads=4, group=2, causal=True),
        case(_build, BF16, queries=130, keys=77, size=64, batch=2, layout="by_head", peaked=True),
        case(_build, BF16, queries=5, keys=70, size=32, causal=True, layout="unaligned"),
        case(_build, FP16, queries=66, keys=35, size=256, heads=1),
        case(_build, FP16, queries=1, keys=1, size=160, heads=1),
    ],
    checked=dense_checked,
    timed=lambda spec: [_case(_build, spec, queries=TIMED_TOKENS, keys=TIMED_TOKENS)],
    work=work,
)

PACKED = Cases(
    Attention,
    edge_cases=[
        case(_build_packed, BF16, lengths=(135, 57), size=128),
        case(_build_packed, FP16, lengths=(0, 128, 0, 1, 129, 0), size=72, heads=1),
        case(_build_packed, FP16, lengths=(70, 3), size=96, causal=True, dim=2, spare=9),
    ],
    checked=lambda spec: [_case(_build_packed, spec, lengths=(70, 0, 9))],
    timed=lambda spec: [_case(_build_packed, spec, lengths=(TIMED_TOKENS - 12, 12))],
    work=work,
)

CHUNK = Cases(
    Attention,
    edge_cases=[
        case(_build, BF16, queries=96, keys=67, size=128),
        case(_build, BF16, queries=140, keys=9, size=40, group=2, batch=2, causal=True),
        case(_build, BF16, queries=3, keys=0, size=64),
        *(case(_build_peaked, BF16, peak=peak) for peak in (60, 88, 500)),
        *(case(_build_peaked, BF16, peak=level, level=level) for level in (-50, -90, -500)),
        case(_build_peaked, BF16, peak=500, causal=True),
    ],
    checked=chunk_checked,
    timed=lambda spec: [_case(_build, spec, queries=TIMED_TOKENS // 2, keys=TIMED_TOKENS // 2)],
    work=work,
)
