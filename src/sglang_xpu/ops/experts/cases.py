"""Inputs for the experts."""

from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import Case, Maker, case
from sglang_xpu.ops.core.op import Work
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.moe.cases import random_routes
from sglang_xpu.ops.quant.cases import random_weight
from sglang_xpu.ops.quant.layout import Format, Weight


def _nudge(x: Tensor, out: Tensor, weights: Tensor, routes: Tensor) -> None:
    """In an adapter's place: each result gains a share of its first input."""
    out += (x[:, :1].view(len(out), -1, 1) * (routes >= 0)[..., None] / 4).to(out.dtype)


def build(make: Maker, layer: ExpertLayer, tokens: int, hooked: bool = False) -> dict[str, Any]:
    wide = layer.intermediate * (1 if layer.function.rows == "ungated" else 2)
    return {
        "x": make.normal(tokens, layer.hidden),
        "routes": random_routes(make, tokens, layer.top_k, layer.experts),
        "weights": make.normal(tokens, layer.top_k, dtype=torch.float32),
        "gate_up": random_weight(make, layer.formats[0], layer.experts, wide, layer.hidden, bias=layer.biases[0]),
        "down": random_weight(
            make, layer.formats[1], layer.experts, layer.hidden, layer.intermediate, bias=layer.biases[1]
        ),
        "function": layer.function,
        "scale": 0.7,
        "hooks": Hooks(_nudge, _nudge) if hooked else None,
    }


_MX = Format("mxfp4", 32)
_OSS = ExpertLayer(
    torch.float32, 4, 2, 96, 64, Nonlinearity("clamped", "alternate", 1.0, 1.702), (_MX, _MX), (True, True)
)
EDGES = [case(build, torch.float32, layer=_OSS, tokens=tokens, hooked=True) for tokens in (1, 9)]


def checked(spec: ExpertLayer) -> list[Case]:
    return [case(build, spec.dtype, layer=spec, tokens=1)]


def work(x: Tensor, routes: Tensor, gate_up: Weight, down: Weight, **_: Any) -> Work:
    return Work(2 * x.nbytes + gate_up.nbytes + down.nbytes)
