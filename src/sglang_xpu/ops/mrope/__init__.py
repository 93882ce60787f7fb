"""Rope for text and images together, where a token has a position in time, height and width."""

from collections.abc import Iterator
from typing import Any

import torch

from sglang_xpu.ops import rope
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.mrope import kernels, plain
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def build(
    make: Maker, tokens: int, sections: tuple[int, ...], interleaved: bool, neox: bool = True, **heads: Any
) -> dict[str, Any]:
    pairs = sum(sections)
    axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    if interleaved:
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    arguments = rope.build(make, tokens, rotary=2 * pairs, neox=neox, **heads)
    positions = make.put(torch.randint(len(arguments["cache"]), (3, tokens + 3), generator=make.generator))
    return arguments | {"positions": positions[:, :tokens], "axes": make.ints(axes, torch.int64)}


def _shapes(model: Model, tokens: int = 5) -> Iterator[Case]:
    if model.mrope_sections:
        sizes = {"heads": (model.heads, model.kv_heads), "size": model.head_size, "sections": model.mrope_sections}
        yield case(build, model.dtype, tokens=tokens, interleaved=model.mrope_interleaved, neox=model.neox, **sizes)


OPS = (
    Op(
        "mrope",
        plain.reference,
        plain.mrope,
        kernels.mrope,
        edges=[
            *(case(build, t, tokens=5, sections=(11, 11, 10), interleaved=True, heads=(3, 1), size=96) for t in FLOATS),
            case(build, torch.float32, tokens=3, sections=(16, 24, 24), interleaved=False, heads=(10, 2), size=128),
            case(
                build, torch.float16, tokens=1, sections=(1, 2, 2), interleaved=False, neox=False, heads=(1, 1), size=12
            ),
        ],
        shapes=_shapes,
        work=lambda q, k, cache, head_size, **_: Work(2 * (q.nbytes + k.nbytes) * cache.shape[1] // head_size),
        timed=lambda model: [*_shapes(model, 8), *_shapes(model, 4096)],
    ),
)
