"""The RMS norm of each head of q and k, then rope."""

from collections.abc import Iterator
from typing import Any

import torch

from sglang_xpu.ops import rope
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.qk_norm_rope import kernels, plain
from sglang_xpu.ops.spec import FLOATS, Case, Maker, Op, Work, case


def build(make: Maker, size: int, **rest: Any) -> dict[str, Any]:
    inputs = rope.build(make, size=size, split=True, **rest)
    del inputs["head_size"]
    return inputs | {"q_weight": make.normal(size), "k_weight": make.normal(size), "eps": 1e-6}


def _shapes(model: Model, tokens: int = 5) -> Iterator[Case]:
    # SGLang fuses the two for Qwen3-MoE, in bfloat16.
    if model.experts and model.head_norm and not model.mrope_sections and model.dtype == torch.bfloat16:
        sizes = {"heads": (model.heads, model.kv_heads), "size": model.head_size, "rotary": model.rotary}
        yield case(build, model.dtype, tokens=tokens, neox=model.neox, **sizes)


OPS = (
    Op(
        "qk_norm_rope",
        plain.reference,
        plain.qk_norm_rope,
        kernels.qk_norm_rope,
        edges=[
            *(case(build, dtype, tokens=5, heads=(6, 2), size=80, rotary=80, neox=True) for dtype in FLOATS),
            case(build, torch.float32, tokens=3, heads=(3, 1), size=192, rotary=64, neox=True),
            case(build, torch.float16, tokens=3, heads=(3, 1), size=96, rotary=24, neox=False),
        ],
        shapes=_shapes,
        work=lambda q, k, **_: Work(2 * (q.nbytes + k.nbytes)),
        timed=lambda model: [*_shapes(model, 8), *_shapes(model, 4096)],
    ),
)
