"""The gated activation of an MLP."""

from collections.abc import Iterator
from typing import Any

import torch

from sglang_xpu.ops.activation import kernels, plain
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def _build(make: Maker, tokens: int, width: int, function: str, gap: int = 0) -> dict[str, Any]:
    x = make.normal(tokens, 2 * width + gap, std=3.0)[:, : 2 * width]
    return {"x": x, "out": make.poisoned(tokens, width + gap)[:, :width], "function": function}


def _shapes(model: Model, tokens: int = 5) -> Iterator[Case]:
    for width in filter(None, (model.intermediate, model.expert_intermediate)):
        yield case(_build, model.dtype, tokens=tokens, width=width, function=model.activation)


OPS = (
    Op(
        "activation",
        plain.reference,
        plain.gated,
        kernels.gated,
        edges=[
            *(case(_build, dtype, tokens=9, width=300, function="silu", gap=1) for dtype in FLOATS),
            case(_build, torch.float32, tokens=2, width=2100, function="gelu"),
            case(_build, torch.float32, tokens=3, width=17, function="gelu_tanh"),
        ],
        shapes=_shapes,
        work=lambda x, out, function: Work(x.nbytes + out.nbytes),
        timed=lambda model: [*_shapes(model, 8), *_shapes(model, 4096)],
    ),
)
