"""Inputs for the lookup."""

import itertools
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Cases, Maker, Work, case
from sglang_xpu.ops.embedding.spec import QuantEmbedding
from sglang_xpu.ops.matmul.cases import random_weight
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.weight import Segment


def build(make: Maker, shape: tuple[int, ...], outputs: int, columns: int, form: Codec) -> dict[str, Any]:
    """The ids are in no order, and include the last row."""
    ids = torch.randint(outputs, shape, generator=make.generator)
    ids.view(-1)[:1] = outputs - 1
    weight = random_weight(make, form, outputs, columns)
    if weight.order is not None:
        weight.order.copy_(torch.randperm(columns, generator=make.generator))
    return {"ids": make.put(ids), "weight": weight, "dtype": make.dtype}


def _checked(spec: QuantEmbedding) -> list[Case]:
    """Triton specialises the number of rows only on whether 16 divides it."""
    outputs = min(spec.outputs, 32 + spec.outputs % 16)
    return [case(build, spec.dtype, shape=(7,), outputs=outputs, columns=spec.columns, form=spec.format)]


def _timed(spec: QuantEmbedding) -> list[Case]:
    sizes = {"outputs": spec.outputs, "columns": spec.columns, "form": spec.format}
    return [case(build, spec.dtype, shape=(tokens,), **sizes) for tokens in (1, 2048)]


def work(ids: Tensor, weight: Segment, dtype: torch.dtype) -> Work:
    return Work(ids.nbytes + ids.numel() * (weight.nbytes // weight.outputs + weight.columns * dtype.itemsize), 0)


# 584 columns take two programs, and leave a short last block and a short last group.
EDGES = [
    *(case(build, dtype, shape=(2, 3), outputs=32, columns=128, form=Int8()) for dtype in FLOATS),
    *(
        case(build, dtype, shape=(3,), outputs=21, columns=584, form=form)
        for codec in CODECS.values()
        for form, dtype in zip(codec.examples(), itertools.cycle(FLOATS), strict=False)
    ),
]

CASES = Cases(QuantEmbedding, edge_cases=EDGES, checked=_checked, timed=_timed, work=work)
