"""LoRA on the experts of an MoE layer."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.expert_lora import index, kernels, plain
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.moe import grouping, random_routes
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def build_token_slots(make: Maker, lengths: tuple[int, ...], ranks: tuple[int, ...], spare: int = 0) -> dict[str, Any]:
    return {
        "starts": make.ints([0, *itertools.accumulate(lengths)]),
        "request_slots": make.ints([request % len(ranks) for request in range(len(lengths))]),
        "ranks": make.ints(ranks),
        "out": make.poisoned(sum(lengths) + spare + 1, dtype=torch.int32)[:-1],
        "enabled": make.poisoned(len(ranks), dtype=torch.int32),
    }


def _batch(make: Maker, tokens: int, top_k: int, experts: int, slots: int, strays: bool) -> dict[str, Any]:
    """Requests of equal length: one for each slot as far as the tokens go, and one with no adapter."""
    requests = max(min(slots + 1, tokens), 2)
    token_slots = [(token * requests // tokens + 1) % requests - 1 for token in range(tokens)]
    return {"routes": random_routes(make, tokens, top_k, experts, strays), "token_slots": make.ints(token_slots)}


def build_align(
    make: Maker, tokens: int, top_k: int, experts: int, slots: int, block: int = 64, strays: bool = False
) -> dict[str, Any]:
    return _batch(make, tokens, top_k, experts, slots, strays) | {"experts": experts, "slots": slots, "block": block}


def build_add(
    make: Maker,
    tokens: int,
    top_k: int,
    experts: int,
    ranks: tuple[int, ...],
    inputs: int,
    outputs: int,
    down: bool = False,
    shared: bool = False,
    strays: bool = False,
) -> dict[str, Any]:
    """A gate-and-up projection, or a down one. With `shared`, all experts have one factor on the residual's side."""
    slots, max_rank, parts = len(ranks), max(ranks), 1 if down else 2
    a = make.normal(slots, 1 if shared and not down else experts, parts, max_rank, inputs, std=inputs**-0.5)
    b = make.normal(slots, 1 if shared and down else experts, parts * outputs, max_rank, std=max_rank**-0.5)
    for slot, rank in enumerate(ranks):
        a[slot, :, :, rank:] = b[slot, :, :, rank:] = torch.nan
    return _batch(make, tokens, top_k, experts, slots, strays) | {
        "x": make.normal(tokens * top_k if down else tokens, inputs),
        "a": a.flatten(2, 3),
        "b": b,
        "out": make.normal(tokens, top_k, parts * outputs),
        "ranks": make.ints(ranks),
        "weights": make.normal(tokens, top_k, dtype=torch.float32) if down else None,
    }


def _adapted(model: Model) -> bool:
    return bool(model.experts and model.lora_rank)


def _token_slots_shapes(model: Model, length: int = 3) -> Iterator[Case]:
    if _adapted(model):
        ranks = (0, *[model.lora_rank] * (model.lora_slots - 1))
        yield case(build_token_slots, model.dtype, lengths=(length,) * 8, ranks=ranks)


def _align_shapes(model: Model, sizes: tuple[int, ...] = (), slots: int = 2) -> Iterator[Case]:
    for tokens in (sizes or (2, grouping.ONE_LAUNCH // model.top_k + 1)) if _adapted(model) else ():
        yield case(build_align, model.dtype, tokens=tokens, top_k=model.top_k, experts=model.experts, slots=slots)


def _projections(model: Model, up: int, down: int, experts: int, slots: int) -> Iterator[Case]:
    """The gate-and-up projection for `up` tokens, and the down projection for `down`."""
    if _adapted(model):
        pool = {"top_k": model.top_k, "experts": experts, "ranks": (model.lora_rank,) * slots}
        wide, narrow = model.hidden, model.expert_intermediate
        yield case(build_add, model.dtype, tokens=up, inputs=wide, outputs=narrow, **pool)
        yield case(build_add, model.dtype, tokens=down, inputs=narrow, outputs=wide, down=True, **pool)


def _add_shapes(model: Model) -> Iterator[Case]:
    """No kernel depends on the number of experts, so a few will do. The longer batches take the two kinds of align."""
    yield from _projections(model, 2, 2, model.top_k, 1)
    yield from _projections(model, grouping.ONE_LAUNCH // max(model.top_k, 1) + 1, kernels.SHARING, model.top_k, 1)


def _align_work(routes: Tensor, experts: int, slots: int, block: int, **_: Any) -> Work:
    return Work(routes.nbytes + 4 * slots * index.blocks_needed(routes.numel(), experts, block) * (block + 1))


def _add_work(x: Tensor, a: Tensor, b: Tensor, out: Tensor, routes: Tensor, **_: Any) -> Work:
    """As if every token had an adapter, and pairs fell at random on the adapters' experts."""
    pairs, factors, groups = routes.numel(), a[0, 0].numel() + b[0, 0].numel(), len(a) * max(a.shape[1], b.shape[1])
    read = round(groups * (1 - (1 - 1 / groups) ** pairs))
    return Work(x.nbytes + 2 * out.nbytes + read * factors * a.itemsize, 2 * pairs * factors)


_SMALL = {"top_k": 2, "experts": 3, "inputs": 72, "outputs": 40}

OPS = (
    Op(
        "expert_lora.token_slots",
        plain.token_slots_reference,
        plain.token_slots,
        index.token_slots,
        edges=[
            case(build_token_slots, torch.float32, lengths=(0, 3, 300, 0, 0, 1, 2, 0), ranks=(0, 8, 4), spare=5),
            case(build_token_slots, torch.float32, lengths=(1,), ranks=(8, 8)),
            case(build_token_slots, torch.float32, lengths=(), ranks=(8,), spare=2),
        ],
        shapes=_token_slots_shapes,
        work=lambda out, **_: Work(out.nbytes),
        timed=lambda model: [*_token_slots_shapes(model, 1), *_token_slots_shapes(model, 512)],
    ),
    Op(
        "expert_lora.align",
        plain.align_reference,
        plain.align,
        index.align,
        edges=[
            case(build_align, torch.float32, tokens=21, top_k=3, experts=7, slots=3, block=4, strays=True),
            case(build_align, torch.float32, tokens=180, top_k=3, experts=7, slots=2, strays=True),
            case(build_align, torch.float32, tokens=0, top_k=3, experts=7, slots=2),
        ],
        shapes=_align_shapes,
        work=_align_work,
        timed=lambda model: _align_shapes(model, (8, 4096), model.lora_slots),
    ),
    Op(
        "expert_lora.add",
        plain.add_reference,
        plain.add,
        kernels.add,
        edges=[
            *(
                case(build_add, dtype, tokens=tokens, ranks=(12, 1), down=dtype == torch.float16, strays=True, **_SMALL)
                for dtype in FLOATS
                for tokens in (3, 30)
            ),
            case(build_add, torch.float16, tokens=3, ranks=(1,), shared=True, **_SMALL),
            case(build_add, torch.float16, tokens=13, ranks=(8, 24), down=True, shared=True, **_SMALL),
            case(build_add, torch.float16, tokens=0, ranks=(4,), **_SMALL),
        ],
        shapes=_add_shapes,
        work=_add_work,
        timed=lambda model: [c for tokens in (8, 4096) for c in _projections(model, tokens, tokens, model.experts, 4)],
    ),
)
