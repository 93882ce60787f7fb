"""Inputs for the products with quantised weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Maker, case
from sglang_xpu.ops.core.op import Work
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.quant.layout import NIBBLES, Format, Weight
from sglang_xpu.ops.quant.spec import Product

SPREAD = {"int4": 5.0, "int8": 75.0, "fp8": 100.0, "mxfp4": 3.0}  # of random codes' values


def random_weight(make: Maker, form: Format, *shape: int, bias: bool = False) -> Weight:
    """Every code is as likely as any other, and a product with unit inputs is about 1."""
    *outer, outputs, columns = shape
    extras: dict[str, Any] = {"bias": make.normal(*outer, outputs) if bias else None}
    if form.ordered:
        orders = [torch.randperm(columns, generator=make.generator) for _ in range(math.prod(outer))]
        extras["order"] = make.put(torch.stack(orders).view(*outer, columns).int())
    if form.code == "plain":
        return Weight(form, make.normal(*shape, std=columns**-0.5), **extras)
    whole = torch.int8 if form.code == "int8" else torch.uint8
    codes = make.integers(whole, *outer, outputs, columns // 2 if form.code in NIBBLES else columns)
    if form.code == "fp8":
        codes -= ((codes & 127) == 127).to(whole)  # NaN
    groups, scale = (*outer, cdiv(columns, form.group or columns), outputs), columns**-0.5 / SPREAD[form.code]
    if form.code == "mxfp4":
        scales = make.integers(torch.uint8, *groups).remainder_(3).add_(126 + round(math.log2(scale)))
    else:
        scales = make.normal(*groups, dtype=form.scale_type(make.dtype), std=scale)
    if form.zeros:
        extras["zeros"] = make.integers(torch.int8, *groups).bitwise_and_(15 if form.code == "int4" else -1)
    return Weight(form, codes, scales, **extras)


def build(
    make: Maker, rows: int, outputs: int, columns: int, form: Format, bias: bool = False, gap: int = 0
) -> dict[str, Any]:
    x = make.normal(rows, columns + gap)[:, :columns]
    return {"x": x, "weight": random_weight(make, form, outputs, columns, bias=bias)}


def edges(code: str) -> list[Case]:
    return [case(build, dtype, rows=3, outputs=40, columns=256, form=Format(code, 64)) for dtype in FLOATS]


def _cases(code: str, spec: Product, outputs: int, sizes: Sequence[int]) -> list[Case]:
    shape = {"outputs": outputs, "columns": spec.columns, "form": spec.format, "bias": spec.bias}
    return [case(build, spec.dtype, rows=rows, **shape) for rows in sizes if spec.format.code == code]


def checked(code: str, spec: Product) -> list[Case]:
    return _cases(code, spec, min(spec.outputs, 144), (1, 5))


def timed(code: str, spec: Product) -> list[Case]:
    return _cases(code, spec, spec.outputs, (1, 8, 64, 4096))


def work(x: Tensor, weight: Weight) -> Work:
    rows = x.numel() // x.shape[-1]
    return Work(x.nbytes + weight.nbytes + rows * weight.outputs * x.itemsize, 2 * x.numel() * weight.outputs)
