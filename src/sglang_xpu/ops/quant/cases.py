"""Inputs for the products with quantised weights."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Maker, case
from sglang_xpu.ops.core.op import Work
from sglang_xpu.ops.core.spec import BF16, FP16, FP32
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.quant.kernels.plans import UNPACKED
from sglang_xpu.ops.quant.layout import NIBBLES, Format, Weight
from sglang_xpu.ops.quant.spec import Product

SPREAD = {"int4": 5.0, "int8": 75.0, "fp8": 190.0, "mxfp4": 3.0}  # of random codes' values


def near_one(normal: Tensor, steps: int = 4) -> Tensor:
    """In place: one of so many sizes from 1 to below 2, of either sign. Times a code, that is exact in 16 bits.

    Otherwise right arithmetic can miss the tolerance: the weights round, and a few large factors magnify that.
    """
    sizes = (normal.abs() * steps).floor() % steps / steps + 1
    return normal.copy_(sizes.copysign(normal))


def random_weight(make: Maker, form: Format, *shape: int, bias: bool = False, inputs: int = 0) -> Weight:
    """A product with unit inputs is about 1."""
    *outer, outputs, columns = shape
    extras: dict[str, Any] = {"bias": make.normal(*outer, outputs) if bias else None}
    if form.ordered:
        order = torch.randint(inputs or columns, (*outer, columns), generator=make.generator, dtype=torch.int32)
        extras["order"] = make.put(order)
    if form.code == "plain":
        return Weight(form, make.normal(*shape, std=columns**-0.5), **extras)
    whole = torch.int8 if form.code == "int8" else torch.uint8
    codes = make.integers(whole, *outer, outputs, columns // 2 if form.code in NIBBLES else columns)
    if form.code == "fp8":
        codes |= 0x60  # from 32 up, or a few weights would make the whole of each sum
        codes -= ((codes & 127) == 127).to(whole)  # NaN
    groups, scale = (*outer, cdiv(columns, form.group or columns), outputs), columns**-0.5 / SPREAD[form.code]
    if form.code == "mxfp4":
        scales = make.integers(torch.uint8, *groups).remainder_(3).add_(126 + round(math.log2(scale)))
    else:
        scales = make.normal(*groups, dtype=form.scale_type(make.dtype))
        scales = near_one(scales, steps=1 if form.code == "int8" else 4).mul_(2.0 ** math.floor(math.log2(scale)))
    if form.zeros:
        extras["zeros"] = make.integers(torch.int8, *groups).bitwise_and_(15 if form.code == "int4" else -1)
    return Weight(form, codes, scales, **extras)


def build(
    make: Maker, rows: int, outputs: int, columns: int, form: Format, bias: bool = False, gap: int = 0
) -> dict[str, Any]:
    inputs = columns - 24 * form.ordered
    x = make.normal(rows, inputs + gap)[:, :inputs]
    return {"x": x, "weight": random_weight(make, form, outputs, columns, bias=bias, inputs=inputs)}


def edges(code: str) -> list[Case]:
    """Each kernel on a plain weight, on one with a short last group and all extras, and on a whole row's scale."""
    plain, whole = Format(code, 128), Format(code, zeros=code == "int4")
    awkward = Format(code, 32, zeros=code != "fp8", ordered=True)
    return [
        *(
            case(build, dtype, rows=rows, outputs=24, columns=2304, form=plain)
            for dtype, rows in itertools.product(FLOATS, (1, 3))
        ),
        *(
            case(build, dtype, rows=rows, outputs=21, columns=columns, form=form, bias=True, gap=1)
            for rows, dtype in zip((1, 20, 70, UNPACKED), (FP32, FP16, BF16, FP32), strict=True)
            for form, columns in ((awkward, 104), (whole, 96))
        ),
    ]


def _cases(code: str, spec: Product, sizes: Iterable[tuple[int, int, int]]) -> list[Case]:
    return [
        case(build, spec.dtype, rows=rows, outputs=outputs, columns=columns, form=spec.format, bias=spec.bias)
        for rows, outputs, columns in sizes
        if spec.format.code == code
    ]


def smaller(size: int) -> int:
    """A size that takes the same kernels, and is quick to check: they know only whether 256 and less divide it."""
    return size if size <= 768 else 512 + size % 256


def checked(code: str, spec: Product) -> list[Case]:
    outputs, short = min(spec.outputs, 144 + spec.outputs % 16), smaller(spec.columns)
    return _cases(
        code,
        spec,
        [
            (1, outputs, spec.columns),
            (5, outputs, spec.columns),
            *((rows, outputs, short) for rows in (20, 70, UNPACKED)),
        ],
    )


def timed(code: str, spec: Product, sizes: Iterable[int] = (1, 8, 32, 64, 2048)) -> list[Case]:
    return _cases(code, spec, [(rows, spec.outputs, spec.columns) for rows in sizes])


def work(x: Tensor, weight: Weight) -> Work:
    rows = x.numel() // x.shape[-1]
    return Work(x.nbytes + weight.nbytes + rows * weight.outputs * x.itemsize, 2 * x.numel() * weight.outputs)
