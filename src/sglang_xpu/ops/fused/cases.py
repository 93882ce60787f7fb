"""Test cases for the ops of the fused decode step."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.core.cases import EPS, FLOATS, Case, Cases, Maker, Work, case
from sglang_xpu.ops.core.spec import BF16, FP16, FP32
from sglang_xpu.ops.fused.layout import Linear, RmsNorm, Rotation, token_limit
from sglang_xpu.ops.fused.spec import FusedBlockSpec, FusedQkv, Projection
from sglang_xpu.ops.lora.cases import pool, requests
from sglang_xpu.ops.lora.layout import Routing, StaticRouting
from sglang_xpu.ops.quant.cases import random_weight, smaller
from sglang_xpu.ops.rope.cases import POSITIONS
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.weight import Segment

Sizes = tuple[int, ...]
LONG_INPUTS = 4352  # with this many inputs, the shrink's loop runs more than once at Intel's tiles


def _linear(make: Maker, layer: Projection, inputs: int, widths: Sizes, ranks: Sizes) -> Linear:
    factors = pool(make, inputs, widths, layer.rank, ranks) if layer.rank else {}
    if layer.format is None:
        weight = make.normal(sum(widths), inputs, std=inputs**-0.5)
        bias = make.normal(sum(widths)) if layer.bias else None
        return Linear(functools.partial(F.linear, weight=weight, bias=bias), layer.bias, **factors)
    return Linear(random_weight(make, layer.format, sum(widths), inputs, bias=layer.bias), layer.bias, **factors)


def norm(
    make: Maker, tokens: int, width: int, before: Projection | None, ranks: Sizes, adds: bool = True, shift: float = 0.0
) -> dict[str, Any]:
    """The tokens take adapters of the given `ranks` in turn. If `ranks` is empty, the batch has no LoRA routing."""
    routing = StaticRouting(tokens, len(ranks), make.device).update(requests(tokens, 1, ranks)) if ranks else None
    return {
        "x": make.normal(tokens, before.size if before else width),
        "before": before and _linear(make, before, before.size, (width,), ranks),
        "residual": make.normal(tokens, width) if adds else None,
        "gain": RmsNorm(make.normal(width, std=0.5), EPS, shift),
        "routing": routing,
    }


def swiglu(make: Maker, after: Projection, **kwargs: Any) -> dict[str, Any]:
    layer = _linear(make, after, kwargs["width"], (after.size, after.size), kwargs["ranks"])
    return norm(make, **kwargs) | {"after": layer, "width": after.size}


def qkv(
    make: Maker,
    after: Projection,
    heads: tuple[int, int],
    neox: bool = True,
    normed: bool = False,
    cache: torch.dtype = FP32,
    **kwargs: Any,
) -> dict[str, Any]:
    """`heads` counts the q and the KV heads, and `cache` is the dtype of the cos/sin cache."""
    size = after.size // (heads[0] + 2 * heads[1])
    angles = torch.rand(POSITIONS, size // 2, generator=make.generator) * 6
    positions = make.put(torch.randint(POSITIONS, (kwargs["tokens"],), generator=make.generator))
    rotation = Rotation(*heads, positions, make.put(torch.cat([angles.cos(), angles.sin()], 1).to(cache)), neox)
    if normed:
        rotation = rotation._replace(q_weight=make.normal(size), k_weight=make.normal(size), eps=EPS)
    layer = _linear(make, after, kwargs["width"], rotation.widths, kwargs["ranks"])
    return norm(make, **kwargs) | {"after": layer, "rotation": rotation}


BUILDS: dict[str, Any] = {"norm": norm, "qkv": qkv, "swiglu": swiglu}


def _edges(name: str, size: int, *options: dict[str, Any]) -> list[Case]:
    """Returns cases for each weight format, with and without adapters.

    `size` is that of the projection after the norm, or 0 if there is none. The cases take `options` in turn.
    """
    act_order = Int4(32, zeros=True, ordered=True)
    rows: tuple[tuple[Any, ...], ...] = (  # tokens, weight format, bias, the pool's rank, the adapters' ranks
        (1, Int4(128), False, 16, (16,)),
        (4, act_order, True, 40, (24, 0, 1, 40)),
        (3, None, False, 3, (3, 0, 1)),
        (1, act_order, True, 24, (17,)),
        (1, Fp8(), False, 8, ()),
        (2, Int8(), True, 0, ()),
        (3, Int4(128), False, 8, (8, 0, 3)),
        (2, None, True, 8, (8,)),
    )
    found = []
    for (tokens, *layer, ranks), dtype, more in zip(rows, itertools.cycle(FLOATS), itertools.cycle(options)):
        after = {"after": Projection(size, *layer)} if size else {}
        kwargs = {"tokens": tokens, "width": 72, "before": Projection(1064, *layer), "ranks": ranks}
        found.append(case(BUILDS[name], dtype, **kwargs | after | more))
    return found


_FIRST = {"before": None, "adds": False}  # a model's first norm has no projection before it and no residual
EDGES = {
    "norm": [
        *_edges("norm", 0, {}, {"shift": 1.0}, {"width": 1032}, {}, _FIRST),
        case(norm, FP16, tokens=1, width=72, before=Projection(LONG_INPUTS, rank=4), ranks=(4,)),
    ],
    "swiglu": _edges("swiglu", 43, {}, {"shift": 1.0}),
    "qkv": [
        *_edges("qkv", 60, {"heads": (3, 1)}, {"heads": (1, 2), "normed": True}, {"heads": (3, 1), "neox": False}),
        case(qkv, FP16, tokens=1, width=64, ranks=(8,), after=Projection(96, rank=8), heads=(1, 1), **_FIRST),
        case(qkv, BF16, tokens=2, width=64, ranks=(), after=Projection(96), heads=(1, 1), cache=BF16, **_FIRST),
    ],
}


def _build_kwargs(spec: FusedBlockSpec) -> dict[str, Any]:
    kwargs = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec) if field.name != "dtype"}
    if isinstance(spec, FusedQkv):
        kwargs["cache"] = kwargs.pop("cache_dtype")
    return kwargs


def _projections(kwargs: dict[str, Any]) -> dict[str, Projection]:
    return {name: layer for name, layer in kwargs.items() if isinstance(layer, Projection)}


def checked(name: str, spec: FusedBlockSpec) -> list[Case]:
    """Returns the self-check's cases. Only the hidden size and head size are compiled in, so other sizes are reduced.

    In the last case, a quantised or LoRA `before` keeps enough inputs for split-K, and for its shrink to loop twice.
    """
    kwargs = _build_kwargs(spec)
    kwargs |= {key: dataclasses.replace(layer, size=smaller(layer.size)) for key, layer in _projections(kwargs).items()}
    if isinstance(spec, FusedQkv):
        head_size = spec.after.size // (spec.heads[0] + 2 * spec.heads[1])
        # Few heads, but with the same total width modulo 16, on which Triton specialises a kernel.
        # `n & -n` is the largest power of two that divides n.
        heads = (2 + (spec.heads[0] + 2 * spec.heads[1] - 4) % (16 // min(head_size & -head_size, 16))), 1
        kwargs |= {"heads": heads, "after": dataclasses.replace(spec.after, size=(heads[0] + 2) * head_size)}
    layers = _projections(kwargs).values()
    rank = max((layer.rank for layer in layers), default=0)
    token_counts = (1, 2) if any(layer.format for layer in layers) else (2,)  # for the row and the tile matmul
    batches = itertools.product(token_counts, [(), (rank, (rank + 1) // 2)] if rank else [()])
    cases = [{"tokens": tokens, "ranks": ranks} | kwargs for tokens, ranks in batches]
    if (before := spec.before) and (before.format or before.rank):
        cases[-1]["before"] = dataclasses.replace(before, size=min(before.size, LONG_INPUTS + before.size % 256))
    return [case(BUILDS[name], spec.dtype, **keywords) for keywords in cases]


def _with_precomputed_matmuls(name: str, make: Maker, **kwargs: Any) -> dict[str, Any]:
    """Builds a case whose external matmuls return stored results, as their time would hide that of our launches."""
    arguments = BUILDS[name](make, **kwargs)
    for key, inputs in ("before", arguments["x"].shape[1]), ("after", kwargs["width"]):
        if (layer := arguments.get(key)) and not isinstance(layer.weight, Segment):
            result = layer.weight(make.normal(kwargs["tokens"], inputs))
            arguments[key] = layer._replace(weight=lambda x, result=result: result)
    return arguments


def timed(name: str, spec: FusedBlockSpec) -> list[Case]:
    kwargs = _build_kwargs(spec)
    rank = max((layer.rank for layer in _projections(kwargs).values()), default=0)
    batches = ((tokens, (rank,) * min(tokens, 4) if rank else ()) for tokens in (1, min(8, token_limit(rank))))
    build = functools.partial(_with_precomputed_matmuls, name)
    return [case(build, spec.dtype, tokens=tokens, ranks=ranks, **kwargs) for tokens, ranks in batches]


def decoding(name: str, spec: FusedBlockSpec) -> list[Case]:
    """Returns no cases if the op includes a quantised matmul.

    Nearly all of its memory traffic is then the weight's, and those tiles are tuned under `quant`.
    """
    return [] if any(layer.format for layer in _projections(_build_kwargs(spec)).values()) else timed(name, spec)


def work(x: Tensor, routing: Routing | None, **others: Any) -> Work:
    total_rank, moved = sum({run.slot: run.rank for run in routing.runs}.values()) if routing else 0, x.nbytes
    for weight, _, a, b in (layer for layer in others.values() if isinstance(layer, Linear)):
        moved += weight.nbytes if isinstance(weight, Segment) else 0
        if a is not None and b is not None:
            moved += total_rank * (a[0].nbytes + b[0].nbytes) // b.shape[2]
    return Work(moved)


def of(name: str, kind: type[FusedBlockSpec]) -> Cases[FusedBlockSpec]:
    """Returns the cases of the op `fused.<name>`, whose spec is of this kind."""
    return Cases(
        kind,
        edge_cases=EDGES[name],
        checked=functools.partial(checked, name),
        timed=functools.partial(timed, name),
        decoding=functools.partial(decoding, name),
        work=work,
    )
