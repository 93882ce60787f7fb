"""Test cases for the LoRA ops: batches of requests, and pools of adapters."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Cases, Maker, Work, case
from sglang_xpu.ops.lora.layout import Routing, Run, StaticRouting, route
from sglang_xpu.ops.lora.spec import LoraEmbedding, LoraLinear

Sizes = tuple[int, ...]
Build = Callable[..., dict[str, Any]]


def requests(count: int, length: int, ranks: Sizes) -> list[Run]:
    """Returns `count` requests of `length` tokens, which take the pool's slots in turn.

    Slot i holds an adapter of rank ranks[i], or no adapter if that is 0. The adapters' scales range from 0.5 to 2.
    """
    slots = itertools.islice(itertools.cycle(range(len(ranks))), count)
    return [Run(length, slot, ranks[slot], 0.5 + slot % 4 / 2) for slot in slots]


def pool(make: Maker, inputs: int, widths: Sizes, max_rank: int, ranks: Sizes) -> dict[str, Tensor]:
    """Returns the pool's a and b, with one spare slot. Every element that belongs to no adapter is NaN."""
    cpu = make if make.device.type == "meta" else Maker("cpu", make.dtype, seed=1)
    a = cpu.poisoned(len(ranks) + 1, len(widths) * max_rank, inputs)
    b = cpu.poisoned(len(ranks) + 1, sum(widths), max_rank)
    for slot, rank in enumerate(ranks):
        a[slot, : len(widths) * rank] = cpu.normal(len(widths) * rank, inputs, std=inputs**-0.5)
        b[slot, :, :rank] = cpu.normal(sum(widths), rank, std=max(rank, 1) ** -0.5)
    return {"a": make.put(a), "b": make.put(b)}


def overflow_float16(x: Tensor, a: Tensor, b: Tensor) -> None:
    """Changes the inputs so that element 0 of a @ x overflows float16 for the last row of x.

    Column 0 of b is made so small that the update itself fits. a is [..., rank, inputs], and b is [..., outputs, rank].
    """
    a[..., 0], b[..., 0] = 0, 2**-13
    x[-1, 0], a[..., 0, 0] = 5e4, 1.5


def _routing(make: Maker, runs: list[Run], slots: int, graph: bool) -> Routing:
    if not graph:
        return route(runs, make.device)
    return StaticRouting(sum(run.rows for run in runs) + 7, slots, make.device).update(runs)  # with 7 rows to spare


def linear(
    make: Maker,
    inputs: int,
    widths: Sizes,
    max_rank: int,
    ranks: Sizes,
    batch: Sizes,
    graph: bool = False,
    gap: int = 0,
    large: bool = False,
) -> dict[str, Any]:
    """`batch` is (requests, tokens per request), and `gap` is the padding after each row of x and of the output.

    With `graph`, the routing is static, as in a captured graph. With `large`, a @ x overflows float16 for the first
    request's last token.
    """
    tokens = batch[0] * batch[1]
    out, x = make.normal(tokens, sum(widths) + gap), make.normal(tokens, inputs + gap)[:, :inputs]
    x[:, -1] *= 8  # so that a kernel which drops the last input gives a visible error, even in a long sum
    factors = pool(make, inputs, widths, max_rank, ranks)
    if large:
        overflow_float16(x[: batch[1]], factors["a"][0], factors["b"][0])
    return {
        "base": lambda: out,
        "x": x,
        "edges": (0, *itertools.accumulate(widths)),
        "routing": _routing(make, requests(batch[0], batch[1], ranks), len(ranks) + 1, graph),
        **factors,
    }


def swiglu(make: Maker, **kwargs: Any) -> dict[str, Any]:
    arguments = linear(make, **kwargs)
    whole = arguments["base"]()
    make.made = [tensor for tensor in make.made if tensor is not whole]  # the op may overwrite it: do not compare
    gate_up = whole[:, : arguments["edges"][-1]]
    return arguments | {"base": lambda: gate_up}


def embedding(
    make: Maker, vocab: int, width: int, max_rank: int, ranks: Sizes, tokens: int, graph: bool = False
) -> dict[str, Any]:
    weights = pool(make, vocab, (width,), max_rank, ranks)
    weights["a"].mul_(2 ** (vocab.bit_length() // 2))  # undoes `pool`'s 1 / sqrt(inputs), as a lookup has no sum
    ids = torch.randint(vocab, (tokens,), generator=make.generator)
    ids[-1] = vocab + 5  # beyond the vocabulary, as an image's placeholder is
    routing = _routing(make, requests(tokens, 1, ranks), len(ranks) + 1, graph)
    return {"out": make.normal(tokens, width), "ids": make.put(ids), "routing": routing, **weights}


# Each entry below is ((requests, tokens per request), whether the routing is static). _PATHS reaches each path in turn:
# the single kernel, the row kernels, grouped tiles (eager, then in a graph) and consecutive tiles.
_PATHS = (((4, 1), False), ((4, 1), True), ((70, 1), False), ((5, 4), True), ((4, 45), False))
_CHECKED = (((3, 1), False), ((3, 1), True), ((3, 9), True), ((3, 40), False))
_DECODING = (((8, 1), False), ((8, 1), True))
_TIMED = (*_DECODING, ((64, 1), True), ((8, 512), False))


def _cases(
    build: Build, spec: LoraLinear, ranks: Sizes, batches: tuple[tuple[Sizes, bool], ...], **more: Any
) -> list[Case]:
    layer = {"inputs": spec.inputs, "widths": spec.widths, "max_rank": spec.rank, "ranks": ranks} | more
    return [case(build, spec.dtype, **layer, batch=batch, graph=graph) for batch, graph in batches]


def linear_checked(spec: LoraLinear, build: Build = linear) -> list[Case]:
    """Each batch mixes an adapter of the pool's full rank, a request with no adapter, and one of half that rank."""
    return _cases(build, spec, (spec.rank, 0, (spec.rank + 1) // 2), _CHECKED, large=spec.dtype == torch.float16)


def linear_timed(spec: LoraLinear, build: Build = linear) -> list[Case]:
    return _cases(build, spec, (spec.rank,) * 4, _TIMED)


def linear_decoding(spec: LoraLinear) -> list[Case]:
    return _cases(linear, spec, (spec.rank,) * 4, _DECODING)


def embedding_checked(spec: LoraEmbedding) -> list[Case]:
    layer = {"vocab": spec.vocab, "width": spec.width, "max_rank": spec.rank}
    return [case(embedding, spec.dtype, **layer, ranks=(spec.rank, (spec.rank + 1) // 2), tokens=3)]


def linear_work(x: Tensor, a: Tensor, b: Tensor, edges: Sizes, routing: Routing, **_: Any) -> Work:
    adapted = [run for run in routing.runs if run.rank]
    per_rank = (len(edges) - 1) * a.shape[2] + b.shape[1]  # the elements of a and b for each unit of rank
    weights = sum({run.slot: run.rank for run in adapted}.values()) * per_rank
    elements = weights + sum(run.rows for run in adapted) * (x.shape[1] + 2 * b.shape[1])
    return Work(elements * x.element_size(), 2 * per_rank * sum(run.rows * run.rank for run in adapted))


def swiglu_work(x: Tensor, b: Tensor, **others: Any) -> Work:
    """The work is that of `linear`, except that the output is half as wide."""
    work = linear_work(x=x, b=b, **others)
    return Work(work.bytes - len(x) * b.shape[1] // 2 * x.element_size(), work.flops)


def embedding_work(out: Tensor, b: Tensor, routing: Routing, **_: Any) -> Work:
    ranks = {run.slot: run.rank for run in routing.runs}
    return Work(2 * out.nbytes + sum(ranks.values()) * b.shape[1] * b.element_size())


LINEAR = Cases(
    LoraLinear,
    edge_cases=[
        *(
            case(
                linear, dtype, inputs=72, widths=(40, 8, 8), max_rank=64, ranks=(24, 0, 1, 8), batch=batch, graph=graph
            )
            for batch, graph in _PATHS
            for dtype in FLOATS
        ),
        *(
            case(
                linear,
                torch.float16,
                inputs=530,
                widths=widths,
                max_rank=rank,
                ranks=(rank, 1),
                batch=batch,
                graph=graph,
                gap=3,
            )
            for (batch, graph), rank, widths in zip(_PATHS, (1, 4, 12, 1, 12), itertools.cycle([(300,), (5, 9, 3, 7)]))
        ),
        case(linear, torch.float16, inputs=72, widths=(40, 8), max_rank=8, ranks=(8, 3), batch=(2, 40), large=True),
    ],
    checked=linear_checked,
    timed=linear_timed,
    decoding=linear_decoding,
    work=linear_work,
)

SWIGLU = Cases(
    LoraLinear,
    edge_cases=[
        *(
            case(swiglu, dtype, inputs=72, widths=(40, 40), max_rank=64, ranks=(40, 0, 1, 8), batch=batch, graph=graph)
            for (batch, graph), dtype in zip(_PATHS, itertools.cycle(FLOATS))
        ),
        *(
            case(
                swiglu, dtype, inputs=530, widths=(299, 299), max_rank=3, ranks=(3, 1), batch=batch, graph=graph, gap=3
            )
            for (batch, graph), dtype in zip(_PATHS, itertools.cycle(FLOATS[::-1]))
        ),
    ],
    checked=lambda spec: linear_checked(spec, swiglu) if spec.feeds_silu else [],
    timed=lambda spec: linear_timed(spec, swiglu) if spec.feeds_silu else [],
    work=swiglu_work,
)

EMBEDDING = Cases(
    LoraEmbedding,
    edge_cases=[
        *(case(embedding, dtype, vocab=50, width=140, max_rank=24, ranks=(24, 0, 3), tokens=4) for dtype in FLOATS),
        case(embedding, torch.float16, vocab=9, width=3, max_rank=1, ranks=(1,), tokens=2, graph=True),
    ],
    checked=embedding_checked,
    work=embedding_work,
)
