"""Inputs for the quantised matmuls."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Cases, Maker, Work, case
from sglang_xpu.ops.core.spec import BF16, FP16, FP32
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.matmul.kernels import plans
from sglang_xpu.ops.matmul.spec import EXAMPLES, QuantMatmul
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.weight import Segment

DEQUANTISE_ROWS = max(plans.DEQUANTISE_ROWS.values())  # enough for that path on every GPU


def random_weight(make: Maker, codec: Codec, *shape: int, bias: bool = False, inputs: int = 0) -> Segment:
    """Returns a random weight, scaled so that inputs of about 1 give outputs of about 1."""
    *experts, outputs, columns = shape
    extras: dict[str, Any] = {"bias": make.normal(*experts, outputs) if bias else None}
    if codec.ordered:
        order = torch.randint(inputs or columns, (*experts, columns), generator=make.generator, dtype=torch.int32)
        extras["order"] = make.put(order)
    tensors = {}
    for name, part in codec.parts(make.dtype).items():
        size, dtype = part.storage(shape)
        tensors[name] = make.normal(*size, dtype=dtype) if dtype.is_floating_point else make.integers(dtype, *size)
    codec.make_plausible(tensors, columns)
    if codec.scale_dtype and not experts:
        extras["rounded_scales"] = tensors["scales"].to(make.dtype)
    return Segment(codec, tuple(tensors.values()), outputs, columns, **extras)


def isolate_codes(make: Maker, weight: Segment) -> None:
    """Puts the rows of `Codec.every_code` in at most three quarters of the weight's rows, and removes their bias."""
    if make.device.type == "meta":
        return
    parts = weight.codec.every_code(weight.columns, make.generator)
    experts = weight.read(slice(0, 1))["codes"].shape[:-2]
    rows = slice(0, min(len(parts["codes"]), 3 * weight.outputs // 4))
    weight.write(rows, {name: values[rows].expand(*experts, -1, -1) for name, values in parts.items()})
    if weight.bias is not None:
        weight.bias[..., rows] = 0


def build(
    make: Maker,
    rows: int,
    outputs: int,
    columns: int,
    form: Codec,
    bias: bool = False,
    gap: int = 0,
    every_code: bool = False,
) -> dict[str, Any]:
    inputs = columns - 24 * form.ordered  # with an order, a weight may have more columns than inputs
    x = make.normal(rows, inputs + gap)[:, :inputs]  # a `gap` makes x non-contiguous
    weight = random_weight(make, form, outputs, columns, bias=bias, inputs=inputs)
    if every_code:
        isolate_codes(make, weight)
    return {"x": x, "weight": weight}


def _outputs_for_every_code(codec: Codec) -> int:
    """Returns a number of outputs at which `isolate_codes` has room for every code, and Intel uses block loads."""
    return cdiv(len(codec.every_code(32, torch.Generator())["codes"]), 24) * 32  # it fills 24 of every 32


def _columns_for_block_loads(codec: Codec, least: int) -> int:
    """A block load needs two blocks in a row of each plane."""
    return least if least >= 2 * codec.decoder.period else 2 * codec.decoder.period + least % 64


def _all_codes(codec: Codec) -> dict[str, Any]:
    sizes = {"outputs": _outputs_for_every_code(codec), "columns": _columns_for_block_loads(codec, 256)}
    return sizes | {"form": codec, "every_code": True}


def edges(qtype: str) -> list[Case]:
    """Runs each kernel on the format's usual codec, and on its others at sizes that leave a short last group.

    The long rows are split among programs. On Intel, 48 outputs take block loads in 16 bits, and 21 take pointers. The
    last cases give every code to each main loop in each dtype, because a decoder differs between them.
    """
    usual, *others = CODECS[qtype].examples()
    all_codes = _all_codes(usual)
    return [
        *(
            case(build, dtype, rows=rows, outputs=32, columns=2304, form=usual, bias=dtype != BF16)
            for dtype, rows in itertools.product(FLOATS, (1, 3))
        ),
        *(
            case(build, dtype, rows=rows, outputs=outputs, columns=columns, form=form, bias=True, gap=1)
            for form in others or [usual]
            for dtype, rows, outputs, columns in (
                (FP32, 1, 21, 104),
                (FP16, 20, 48, _columns_for_block_loads(form, 144)),
                (BF16, 100, 48, _columns_for_block_loads(form, 144)),
                (BF16, 20, 21, 104),
                (FP32, DEQUANTISE_ROWS, 21, 104),
            )
        ),
        *(case(build, dtype, rows=rows, **all_codes) for rows, dtype in ((1, FP16), (3, FP16), (3, BF16), (3, FP32))),
        *(case(build, dtype, rows=3, **all_codes | {"columns": 248}) for dtype in (FP16, BF16)),
    ]


def _cases(qtype: str, spec: QuantMatmul, sizes: Iterable[tuple[int, int, int]], **more: Any) -> list[Case]:
    return [
        case(build, spec.dtype, rows=rows, outputs=outputs, columns=columns, form=spec.format, bias=spec.bias, **more)
        for rows, outputs, columns in sizes
        if spec.format.name == qtype
    ]


def smaller(size: int) -> int:
    """Returns a smaller size that selects the same kernels. They depend only on a size's divisors up to 256."""
    return size if size <= 768 else 512 + size % 256


def checked(qtype: str, spec: QuantMatmul) -> list[Case]:
    outputs = min(spec.outputs, max(_outputs_for_every_code(spec.format), 160) + spec.outputs % 32)
    short = smaller(spec.columns)
    return _cases(
        qtype,
        spec,
        [
            (1, outputs, spec.columns),
            (5, outputs, spec.columns),
            *((rows, outputs, short) for rows in (20, 100, DEQUANTISE_ROWS)),
        ],
        every_code=True,
    )


def _timed(qtype: str, spec: QuantMatmul, sizes: Iterable[int]) -> list[Case]:
    return _cases(qtype, spec, [(rows, spec.outputs, spec.columns) for rows in sizes])


def work(x: Tensor, weight: Segment) -> Work:
    rows = x.numel() // x.shape[-1]
    return Work(x.nbytes + weight.nbytes + rows * weight.outputs * x.itemsize, 2 * x.numel() * weight.outputs)


def of(qtype: str) -> Cases[QuantMatmul]:
    """Returns the cases of the op `quant.<qtype>`.

    Formats differ only in their decoders, and there are many. One that no example model has is checked in the quick
    runs by just two cases, which give every code to the two main loops that decoding takes on Intel.
    """
    quick, more = edges(qtype), []
    if all(spec.format.name != qtype for specs in EXAMPLES.values() for spec in specs):
        all_codes = _all_codes(CODECS[qtype]())
        every, quick = quick, [case(build, FP16, rows=1, **all_codes), case(build, BF16, rows=3, **all_codes)]
        more = [each for each in every if each.name not in {other.name for other in quick}]
    return Cases(
        QuantMatmul,
        edge_cases=quick,
        more_edge_cases=more,
        checked=lambda spec: checked(qtype, spec),
        timed=lambda spec: _timed(qtype, spec, (1, 8, 32, 64, 2048)),
        decoding=lambda spec: _timed(qtype, spec, (1, 8)),
        work=work,
    )
