"""The fusions of a diffusion transformer's block. Their plain torch is both reference and fallback."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.dit import dispatch, plain
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import Case, Maker, Op, Work, case

FULL, BRAIN = torch.float32, torch.bfloat16
TIMED_TOKENS = 8192


def _rope(make: Maker, tokens: int, heads: int, size: int, rotary: int) -> dict[str, Any]:
    q, k, _ = make.normal(tokens, 3, heads, size, std=2.0).unbind(1)
    angles = torch.arange(tokens)[:, None] + torch.linspace(0, 3, rotary // 2)
    cos_sin = make.put(torch.cat((angles.cos(), angles.sin()), 1).to(make.dtype)) if rotary else None
    weights = {"q_weight": make.normal(size), "k_weight": make.normal(size)}
    return {"q": q, "k": k, "cos_sin": cos_sin, "eps": 1e-5} | weights


def _silu(make: Maker, tokens: int, width: int, in_place: bool) -> dict[str, Any]:
    return {"x": make.normal(tokens, 2 * width, std=3.0), "in_place": in_place}


def _tables(make: Maker, tokens: int, width: int, wide: bool) -> tuple[Sequence[Tensor], Tensor]:
    """Six tables side by side, as the block's projection leaves them, and each token's row of them."""
    tables = make.normal(6, 6 * width, dtype=FULL if wide else None).chunk(6, 1)
    return tables, make.put((torch.arange(tokens) * 7 // tokens + 2) % 6)


def _norm(make: Maker, tokens: int, width: int, stepwise: bool, wide_tables: bool = False) -> dict[str, Any]:
    (shift, scale, *_), index = _tables(make, tokens, width, wide_tables)
    x, weight = make.normal(tokens, width, std=2.0), make.normal(width)
    return {"x": x, "weight": weight, "eps": 1e-5, "shift": shift, "scale": scale, "index": index, "stepwise": stepwise}


def _gate(make: Maker, tokens: int, width: int, in_place: bool, wide_tables: bool = False) -> dict[str, Any]:
    tables, index = _tables(make, tokens, width, wide_tables)
    x, update = make.normal(tokens, width), make.normal(tokens, width)
    return {"x": x, "gate": tables[2], "update": update, "index": index, "in_place": in_place}


def _rope_shapes(model: Model, tokens: int) -> Iterator[Case]:
    for rotary in (model.dit_rotary, 0):  # the text refiner has no rope
        yield case(_rope, model.dtype, tokens=tokens, heads=model.dit_heads, size=model.dit_head_size, rotary=rotary)


def _silu_shapes(model: Model, tokens: int) -> Iterator[Case]:
    yield case(_silu, model.dtype, tokens=tokens, width=model.dit_intermediate, in_place=True)


def _norm_shapes(model: Model, tokens: int) -> Iterator[Case]:
    for stepwise in (False, True):
        yield case(_norm, model.dtype, tokens=tokens, width=model.dit_hidden, stepwise=stepwise)


def _gate_shapes(model: Model, tokens: int) -> Iterator[Case]:
    yield case(_gate, model.dtype, tokens=tokens, width=model.dit_hidden, in_place=True)


def _op(name: str, edges: list[Case], shapes: Callable[[Model, int], Iterator[Case]], moved: Callable[..., int]) -> Op:
    def cases(model: Model, tokens: int) -> list[Case]:
        return list(shapes(model, tokens)) if model.dit_hidden else []

    return Op(
        f"dit.{name}",
        getattr(plain, name),
        getattr(plain, name),
        getattr(dispatch, name),
        edges,
        shapes=functools.partial(cases, tokens=3),
        work=lambda **arguments: Work(moved(**arguments)),
        timed=functools.partial(cases, tokens=TIMED_TOKENS),
    )


OPS = (
    _op(
        "qk_norm_rope",
        [
            case(_rope, BRAIN, tokens=3, heads=7, size=128, rotary=96),
            case(_rope, FULL, tokens=2, heads=9, size=72, rotary=72),
            case(_rope, FULL, tokens=2, heads=2, size=80, rotary=20),
            case(_rope, FULL, tokens=2, heads=3, size=64, rotary=0),
        ],
        _rope_shapes,
        lambda q, **_: 4 * q.nbytes,
    ),
    _op(
        "silu_mul",
        [
            case(_silu, BRAIN, tokens=3, width=1100, in_place=True),
            case(_silu, FULL, tokens=2, width=17, in_place=False),
        ],
        _silu_shapes,
        lambda x, **_: 3 * x.nbytes // 2,
    ),
    _op(
        "norm_modulate",
        [
            case(_norm, BRAIN, tokens=7, width=336, stepwise=True),
            case(_norm, BRAIN, tokens=3, width=64, stepwise=True, wide_tables=True),
            case(_norm, FULL, tokens=3, width=77, stepwise=False),
        ],
        _norm_shapes,
        lambda x, **_: 2 * x.nbytes,
    ),
    _op(
        "gated_residual",
        [
            case(_gate, BRAIN, tokens=7, width=1100, in_place=True),
            case(_gate, BRAIN, tokens=3, width=64, in_place=False, wide_tables=True),
            case(_gate, FULL, tokens=3, width=77, in_place=False),
        ],
        _gate_shapes,
        lambda x, **_: 3 * x.nbytes,
    ),
)
