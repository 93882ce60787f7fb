"""RMS norms, alone and after a residual sum."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.models import Model
from sglang_xpu.ops.norm import kernels, plain
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def _rms(make: Maker, tokens: int, width: int, heads: int = 0, gap: int = 0, shift: float = 0.0) -> dict[str, Any]:
    x = make.normal(tokens, max(heads, 1) * width + gap)[:, : max(heads, 1) * width]
    x = x.unflatten(1, (heads, width)) if heads else x
    return {"x": x, "weight": make.normal(width), "eps": 1e-6, "shift": shift}


def _add_rms(make: Maker, tokens: int, width: int, **rest: Any) -> dict[str, Any]:
    return _rms(make, tokens, width, **rest) | {"residual": make.normal(tokens, width)}


def _rms_shapes(model: Model, tokens: int = 5) -> Iterator[Case]:
    if model.hidden:
        yield case(_rms, model.dtype, tokens=tokens, width=model.hidden, shift=model.norm_shift)
    if model.head_norm:
        yield case(_rms, model.dtype, tokens=tokens * model.heads, width=model.head_size, shift=model.norm_shift)


def _add_rms_shapes(model: Model, tokens: int = 5) -> Iterator[Case]:
    if model.hidden:
        yield case(_add_rms, model.dtype, tokens=tokens, width=model.hidden, shift=model.norm_shift)


def _work(x: Tensor, residual: Tensor | None = None, **_: Any) -> Work:
    return Work(x.nbytes * (2 if residual is None else 4))


OPS = (
    Op(
        "norm.rms",
        plain.reference,
        plain.rms,
        kernels.rms,
        edges=[
            *(case(_rms, dtype, tokens=3, width=200, gap=3) for dtype in FLOATS),
            case(_rms, torch.float16, tokens=7, width=80, heads=3, gap=160, shift=1.0),
            case(_rms, torch.float32, tokens=0, width=64),
        ],
        shapes=_rms_shapes,
        work=_work,
        timed=lambda model: [*_rms_shapes(model, 8), *_rms_shapes(model, 4096)],
    ),
    Op(
        "norm.add_rms",
        plain.add_reference,
        plain.add_rms,
        kernels.add_rms,
        edges=[
            *(case(_add_rms, dtype, tokens=11, width=200, gap=3) for dtype in FLOATS),
            case(_add_rms, torch.bfloat16, tokens=1, width=2560, shift=1.0),
        ],
        shapes=_add_rms_shapes,
        work=_work,
        timed=lambda model: [*_add_rms_shapes(model, 8), *_add_rms_shapes(model, 4096)],
    ),
)
