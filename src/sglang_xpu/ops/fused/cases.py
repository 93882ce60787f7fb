"""Test cases for the ops of the fused step. Each is built from a spec, a number of tokens and their adapters."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.core.cases import EPS, FLOATS, Case, Cases, Maker, Work
from sglang_xpu.ops.core.spec import BF16, FP16
from sglang_xpu.ops.fused.layout import Linear, Pending, RmsNorm, Rope, SharedExpert, token_limit
from sglang_xpu.ops.fused.spec import FusedBlockSpec, FusedGdn, FusedMoe, FusedNorm, FusedQkv, FusedSwiglu, Projection
from sglang_xpu.ops.lora.cases import pool, requests
from sglang_xpu.ops.lora.layout import Routing, StaticRouting
from sglang_xpu.ops.matmul.cases import random_weight, smaller
from sglang_xpu.ops.rope.cases import POSITIONS
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.k_quants import Q5K
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Weight

Sizes = tuple[int, ...]
Arguments = dict[str, Any]
LONG_INPUTS = 4352  # with this many inputs, the shrink's loop runs more than once at Intel's tiles


def _linear(make: Maker, layer: Projection, ranks: Sizes) -> Linear:
    factors = pool(make, layer.inputs, layer.widths, layer.rank, ranks) if layer.rank else {}
    if not layer.segments:
        weight = make.normal(sum(layer.widths), layer.inputs, std=layer.inputs**-0.5)
        bias = make.normal(sum(layer.widths)) if layer.bias else None
        return Linear(functools.partial(F.linear, weight=weight, bias=bias), layer.widths, layer.bias, **factors)
    widths = iter(layer.widths)
    segments = [
        random_weight(make, codec, sum(itertools.islice(widths, slices)), layer.inputs, bias=layer.bias)
        for codec, slices in layer.segments
    ]
    return Linear(Weight(tuple(segments)), layer.widths, layer.bias, **factors)


def _rope(make: Maker, spec: FusedQkv) -> Rope:
    angles = torch.rand(POSITIONS, spec.rotary // 2, generator=make.generator) * 6
    cache = make.put(torch.cat([angles.cos(), angles.sin()], 1).to(spec.cache_dtype))
    if spec.qk_shift is None:
        return Rope(spec.head_size, cache, spec.neox, gated=spec.gated)
    q_norm, k_norm = (RmsNorm(make.normal(spec.head_size), EPS, spec.qk_shift) for _ in "qk")
    return Rope(spec.head_size, cache, spec.neox, q_norm, k_norm, spec.gated)


def build(make: Maker, spec: FusedBlockSpec, tokens: int, ranks: Sizes) -> Arguments:
    """The tokens take adapters of the given `ranks` in turn. If `ranks` is empty, the batch has no LoRA routing."""
    x = make.normal(tokens, spec.out_proj.inputs if spec.out_proj else spec.hidden)
    addends = [make.normal(tokens, spec.hidden) for _ in range(spec.addends)]
    routing = StaticRouting(tokens, len(ranks), make.device).update(requests(tokens, 1, ranks)) if ranks else None
    layers = {name: _linear(make, layer, ranks) for name, layer in spec.projections.items()}
    arguments: Arguments = {
        "pending": Pending(x, layers.pop("out_proj", None), *addends),
        "norm": RmsNorm(make.normal(spec.hidden, std=0.5), EPS, spec.shift),
        "routing": routing,
    }
    if isinstance(spec, FusedQkv):
        positions = make.put(torch.randint(POSITIONS, (tokens,), generator=make.generator))
        arguments |= {"rope": _rope(make, spec), "positions": positions}
    if isinstance(spec, FusedMoe):
        shared_proj = layers.pop("shared_proj", None)
        arguments["shared"] = shared_proj and SharedExpert(
            shared_proj, make.normal(1, spec.hidden, std=spec.hidden**-0.5)
        )
    return arguments | layers


def _max_rank(spec: FusedBlockSpec) -> int:
    return max((layer.rank for layer in spec.projections.values()), default=0)


def case(spec: FusedBlockSpec, tokens: int, ranks: Sizes = (), builder: Callable[..., Arguments] = build) -> Case:
    fields = {"tokens": tokens, "ranks": ranks} | {name: value for name, value in vars(spec).items() if name != "dtype"}
    label = " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in fields.items())
    return Case(label, spec.dtype, lambda make: builder(make, spec, tokens, ranks))


def map_linears(arguments: Arguments, change: Callable[[Linear], Linear]) -> Arguments:
    """Returns an op's arguments with `change` applied to each of their linear layers."""

    def changed(value: Any) -> Any:
        if isinstance(value, Linear):
            return change(value)
        return type(value)(*map(changed, value)) if isinstance(value, Pending | SharedExpert) else value

    return {name: changed(value) for name, value in arguments.items()}


def with_matmul(arguments: Arguments, matmul: Callable[[Tensor, Any], Tensor]) -> Arguments:
    """Returns an op's arguments with `matmul(x, segment)`, such as oneDNN's, in place of our quantised matmuls."""

    def external(linear: Linear) -> Linear:
        if not isinstance(weight := linear.weight, Weight) or all(each.codec == PLAIN for each in weight.segments):
            return linear
        if len(weight.segments) == 1:
            return linear._replace(weight=lambda x: matmul(x, weight.only))
        return linear._replace(weight=lambda x: torch.cat([matmul(x, each) for each in weight.segments], 1))

    return map_linears(arguments, external)


_HIDDEN = 72
_ACT_ORDER = Int4(32, zeros=True, ordered=True)
_BATCHES: tuple[tuple[Any, ...], ...] = (  # tokens, codec, bias, the pool's rank, the adapters' ranks
    (1, Int4(128), False, 16, (16,)),
    (4, _ACT_ORDER, True, 40, (24, 0, 1, 40)),
    (3, None, False, 3, (3, 0, 1)),
    (1, _ACT_ORDER, True, 24, (17,)),
    (1, Fp8(), False, 8, ()),
    (2, Int8(), True, 0, ()),
    (3, Int4(128), False, 8, (8, 0, 3)),
    (2, None, True, 8, (8,)),
)


def _edge_cases(kind: Callable[..., FusedBlockSpec], widths: dict[str, Sizes], *options: Arguments) -> Iterator[Case]:
    """Yields a case for each of `_BATCHES`, whose input projections have these widths. They take `options` in turn."""
    for (tokens, *layer, ranks), dtype, more in zip(_BATCHES, itertools.cycle(FLOATS), itertools.cycle(options)):
        hidden = more.get("hidden", _HIDDEN)
        fields = {"hidden": hidden, "shift": 0.0, "out_proj": Projection.of(1064, (hidden,), *layer), "addends": 1}
        fields |= {name: Projection.of(hidden, sizes, *layer) for name, sizes in widths.items()}
        yield case(kind(dtype, **fields | more), tokens, ranks)


def _mixed(widths: Sizes, slices: Sizes, second: Codec) -> Projection:
    """Returns a projection whose two segments have different codecs, and hold these numbers of slices."""
    return Projection(64, widths, tuple(zip((Int4(32), second), slices, strict=True)), bias=True, rank=4)


_FIRST = {"out_proj": None, "addends": 0}  # a model's first norm has no projection before it and no residual
_ROUTER, _ADAPTED_ROUTER = (Projection.of(_HIDDEN, (6,), PLAIN, rank=rank) for rank in (0, 8))
_BA = Projection.of(64, (2, 2), Int8(), rank=4)
EDGES = {
    "norm": [
        *_edge_cases(FusedNorm, {}, {}, {"shift": 1.0, "addends": 2}, {"hidden": 1032}, {}, _FIRST),
        case(FusedNorm(FP16, _HIDDEN, 0.0, Projection(LONG_INPUTS, (_HIDDEN,), rank=4), 1), 1, (4,)),
    ],
    "qkv": [
        *_edge_cases(
            functools.partial(FusedQkv, head_size=12, rotary=12),
            {"qkv_proj": (24, 12, 12)},
            {},
            {"qk_shift": 0.0},
            {"neox": False},
            {"rotary": 8},
            {"rotary": 4, "qk_shift": 1.0, "gated": True},
        ),
        case(FusedQkv(FP16, 64, 0.0, None, 0, Projection(64, (128, 32, 32), rank=8), 32, 8, gated=True), 1, (8,)),
        case(FusedQkv(BF16, 64, 0.0, None, 0, Projection(64, (32,) * 3), 32, 16, neox=False, cache_dtype=BF16), 2),
        *(
            case(FusedQkv(BF16, 64, 0.0, None, 1, _mixed((32, 16, 16), (2, 1), Int8()), 16, 16), n, (4,))
            for n in (1, 3)
        ),
    ],
    "gdn": [
        *_edge_cases(FusedGdn, {"qkvz_proj": (9, 9, 35, 35), "ba_proj": (3, 3)}, {"shift": 1.0}, {"addends": 2}),
        *(
            case(FusedGdn(FP16, 64, 1.0, None, 1, _mixed((16, 16, 32, 32), (3, 1), PLAIN), _BA), n, (4,))
            for n in (1, 2)
        ),
        # Only one of the two projections takes LoRA, but both need the correction of the RMS factor.
        *(
            case(FusedGdn(BF16, 64, 1.0, Projection(64, (64,), rank=4), 1, qkvz_proj, ba_proj), 2, (4,))
            for qkvz_proj, ba_proj in (
                (Projection(64, (16, 16, 32, 32), rank=4), Projection.of(64, (2, 2), PLAIN)),
                (Projection(64, (16, 16, 32, 32)), Projection.of(64, (1, 1), PLAIN, rank=4)),
            )
        ),
    ],
    "swiglu": [
        *_edge_cases(FusedSwiglu, {"gate_up_proj": (43, 43)}, {}, {"shift": 1.0}),
        *(case(FusedSwiglu(FP16, 64, 0.0, None, 1, _mixed((40, 40), (1, 1), Fp8())), n, (3,)) for n in (1, 2)),
        *(case(FusedSwiglu(BF16, 64, 0.0, None, 1, _mixed((16, 16), (1, 1), Q5K())), n, (3,)) for n in (1, 2)),
    ],
    "moe": [
        *_edge_cases(
            FusedMoe, {"router": (6,), "shared_proj": (43, 43)}, {"router": _ROUTER}, {}, {"shared_proj": None}
        ),
        case(FusedMoe(BF16, _HIDDEN, 1.0, None, 1, _ADAPTED_ROUTER, Projection(_HIDDEN, (8, 8))), 2, (8,)),
        case(FusedMoe(FP16, 1544, 0.0, None, 1, Projection(1544, (4,)), Projection(1544, (8, 8))), 2),
    ],
}


def _reduced(spec: FusedBlockSpec, inputs: int) -> FusedBlockSpec:
    """Returns a spec with smaller layers that select the same kernels, and whose `out_proj` has about these inputs."""
    layers = {
        name: dataclasses.replace(layer, widths=tuple(map(smaller, layer.widths)))
        for name, layer in spec.projections.items()
    }
    if spec.out_proj:
        fewer = min(spec.out_proj.inputs, inputs + spec.out_proj.inputs % 256)
        layers["out_proj"] = dataclasses.replace(spec.out_proj, inputs=fewer)
    if isinstance(spec, FusedQkv):
        period = math.lcm(2 * spec.head_size, 256)  # whole heads with their gates, and the same divisors as `smaller`
        widths = tuple(min(width, period + width % period) for width in spec.qkv_proj.widths)
        layers["qkv_proj"] = dataclasses.replace(spec.qkv_proj, widths=widths)
    return dataclasses.replace(spec, **layers)  # type: ignore[arg-type]


def checked(spec: FusedBlockSpec) -> list[Case]:
    """Returns the self-check's cases. If a layer has a LoRA pool, the fused step always passes a routing.

    In the last case, a quantised or LoRA `out_proj` keeps enough inputs for split-K, and for its shrink to loop twice.
    """
    ranks = (rank, (rank + 1) // 2) if (rank := _max_rank(spec)) else ()
    is_long = spec.out_proj is not None and (spec.out_proj.is_quantised or spec.out_proj.rank)
    batch = case(_reduced(spec, LONG_INPUTS if is_long else 512), 2, ranks)
    if spec.is_quantised:
        return [case(_reduced(spec, 512), 1, ranks), batch]  # for the row and the tile matmul
    return [batch]


def _with_stored_products(make: Maker, spec: FusedBlockSpec, tokens: int, ranks: Sizes) -> Arguments:
    """Builds a case whose external matmuls return stored results, as their time would hide that of our launches."""

    def stored(linear: Linear) -> Linear:
        if isinstance(linear.weight, Weight):
            return linear
        product = make.normal(tokens, sum(linear.widths))
        return linear._replace(weight=lambda x: product)

    return map_linears(build(make, spec, tokens, ranks), stored)


def timed_batch(spec: FusedBlockSpec, tokens: int) -> Case:
    """Returns a case at the layer's real size, with up to four adapters if it has a LoRA pool."""
    rank = _max_rank(spec)
    return case(spec, tokens, (rank,) * min(tokens, 4) if rank else (), _with_stored_products)


def timed(spec: FusedBlockSpec) -> list[Case]:
    return [timed_batch(spec, tokens) for tokens in (1, min(8, token_limit(_max_rank(spec))))]


def decoding(spec: FusedBlockSpec) -> list[Case]:
    """Returns no cases if the op includes a quantised matmul.

    Nearly all of its memory traffic is then the weight's, and those tiles are tuned under `quant`.
    """
    return [] if spec.is_quantised else timed(spec)


def work(pending: Pending, routing: Routing | None, shared: SharedExpert | None = None, **others: Any) -> Work:
    layers = pending.out_proj, shared and shared.gate_up_proj, *others.values()
    total_rank = sum({run.slot: run.rank for run in routing.runs}.values()) if routing else 0
    moved = pending.x.nbytes
    for weight, _, _, a, b in (layer for layer in layers if isinstance(layer, Linear)):
        moved += weight.nbytes if isinstance(weight, Weight) else 0
        if a is not None and b is not None:
            moved += total_rank * (a[0].nbytes + b[0].nbytes) // b.shape[2]
    return Work(moved)


SPECS = {"norm": FusedNorm, "qkv": FusedQkv, "gdn": FusedGdn, "swiglu": FusedSwiglu, "moe": FusedMoe}


def of(name: str) -> Cases[Any]:
    """Returns the cases of the op `fused.<name>`."""
    return Cases(SPECS[name], edge_cases=EDGES[name], checked=checked, timed=timed, decoding=decoding, work=work)
