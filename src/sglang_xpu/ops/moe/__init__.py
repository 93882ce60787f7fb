"""What SGLang's Triton expert runner needs around it: routing, the block align and the sum over a token's experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.models import Model
from sglang_xpu.ops.moe import grouping, kernels, plain
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case
from sglang_xpu.ops.tiles import cdiv


def random_routes(make: Maker, tokens: int, top_k: int, experts: int, strays: bool = False) -> Tensor:
    """With `strays`, about a quarter of the ids are -1 or `experts`."""
    routes = torch.randint(experts, (tokens, top_k), generator=make.generator, dtype=torch.int32)
    if strays:
        lot = torch.randint(8, routes.shape, generator=make.generator)
        routes = routes.masked_fill(lot == 0, -1).masked_fill(lot == 1, experts)
    return make.put(routes)


def _route(
    make: Maker, tokens: int, top_k: int, experts: int, score: str = "softmax", renormalize: bool = True
) -> dict[str, Any]:
    return {
        "logits": make.normal(tokens, experts),
        "weights": make.poisoned(tokens, top_k, dtype=torch.float32),
        "routes": make.poisoned(tokens, top_k, dtype=torch.int32),
        "sigmoid": score != "softmax",
        "renormalize": renormalize,
        "bias": make.normal(experts, dtype=torch.float32) if score == "sigmoid+bias" else None,
        "scale": 2.5 if score == "sigmoid+bias" else 1.0,
    }


def build_align(make: Maker, tokens: int, top_k: int, experts: int, block: int, strays: bool = False) -> dict[str, Any]:
    """The outputs have the least room that SGLang gives them, and memory after them that must stay as it is."""
    capacity = tokens * top_k + min(tokens * top_k, experts + 1) * (block - 1)
    sizes = {"rows": capacity, "owners": cdiv(capacity, block), "total": 1}
    outputs = {name: make.poisoned(size + block, dtype=torch.int32)[:size] for name, size in sizes.items()}
    return {"routes": random_routes(make, tokens, top_k, experts, strays), "experts": experts, "block": block} | outputs


def _sum(make: Maker, tokens: int, top_k: int, width: int, scale: float = 1.0) -> dict[str, Any]:
    return {"x": make.normal(tokens, top_k, width), "out": make.poisoned(tokens, width), "scale": scale}


def _route_shapes(model: Model, sizes: tuple[int, ...] = (5,)) -> Iterator[Case]:
    for tokens in sizes if model.experts else ():
        yield case(_route, model.dtype, tokens=tokens, top_k=model.top_k, experts=model.experts)


def _align_shapes(model: Model, sizes: tuple[int, ...] = ()) -> Iterator[Case]:
    for tokens in (sizes or (1, grouping.ONE_LAUNCH // model.top_k + 1)) if model.experts else ():
        yield case(build_align, model.dtype, tokens=tokens, top_k=model.top_k, experts=model.experts, block=16)


def _sum_shapes(model: Model, sizes: tuple[int, ...] = (3,)) -> Iterator[Case]:
    for tokens in sizes if model.experts else ():
        yield case(_sum, model.dtype, tokens=tokens, top_k=model.top_k, width=model.hidden)


OPS = (
    Op(
        "moe.route",
        plain.route_reference,
        plain.route,
        kernels.route,
        edges=[
            *(case(_route, dtype, tokens=9, top_k=6, experts=60) for dtype in FLOATS),
            case(_route, torch.float32, tokens=3, top_k=1, experts=1, renormalize=False),
            case(_route, torch.float16, tokens=3, top_k=7, experts=7, score="sigmoid", renormalize=False),
            case(_route, torch.bfloat16, tokens=3, top_k=8, experts=256, score="sigmoid+bias"),
            case(_route, torch.float32, tokens=0, top_k=2, experts=8),
        ],
        shapes=_route_shapes,
        work=lambda logits, weights, routes, **_: Work(logits.nbytes + weights.nbytes + routes.nbytes),
        timed=lambda model: _route_shapes(model, (8, 4096)),
    ),
    Op(
        "moe.align",
        plain.align_reference,
        plain.align,
        grouping.align,
        edges=[
            case(build_align, torch.float32, tokens=21, top_k=3, experts=7, block=4, strays=True),
            case(build_align, torch.float32, tokens=180, top_k=3, experts=7, block=256, strays=True),
            case(build_align, torch.float32, tokens=0, top_k=3, experts=7, block=16),
        ],
        shapes=_align_shapes,
        work=lambda routes, rows, owners, **_: Work(routes.nbytes + rows.nbytes + owners.nbytes),
        timed=lambda model: _align_shapes(model, (8, 4096)),
    ),
    Op(
        "moe.sum",
        plain.sum_reference,
        plain.scaled_sum,
        kernels.scaled_sum,
        edges=[
            *(case(_sum, dtype, tokens=3, top_k=6, width=1100, scale=2.5) for dtype in FLOATS),
            case(_sum, torch.float32, tokens=0, top_k=1, width=8),
        ],
        shapes=_sum_shapes,
        work=lambda x, out, **_: Work(x.nbytes + out.nbytes),
        timed=lambda model: _sum_shapes(model, (8, 4096)),
    ),
)
