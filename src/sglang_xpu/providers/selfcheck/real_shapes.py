"""Checks a quantised matmul at a layer's real shape, for a library that picks its kernel by shape, as oneDNN does.

A reference for the whole layer would take gigabytes and minutes. So a small case is repeated on the device, along the
rows of x and the output channels, and every repeat must give the small case's result. The only full-size tensor on
the CPU is the result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import Case, Maker, case
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.matmul import cases, reference
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.weights.weight import Segment, on_device, row_chunks

ROWS = (1, 4, 16, 64, 256, 2048)  # the numbers of tokens to try
MAX_ELEMENTS = 1 << 26  # of the input and of the result, which is 128 MiB in 16 bits
# The small case's size. Both are prime, so an offset that is wrong by whole tiles does not land on equal values.
ROW_PERIOD, OUTPUT_PERIOD = 13, 127
ROWS_AT_ONCE = 4096  # of the weight, which is repacked as it is repeated


def of(op: Op) -> Op:
    """Returns the op with cases at the layers' real shapes. Its implementation must be wrapped in `repeated`."""
    qtype = op.name.partition(".")[2]
    real = dataclasses.replace(op.cases, checked=functools.partial(_checked, qtype))
    return dataclasses.replace(op, reference=_reference, bounds=_bounds, cases=real)


def repeated(run: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """Wraps `run` so that it repeats a small case up to the real shape.

    The wrapper returns each element's minimum and maximum over its repeats. Both must match the small reference.
    """

    def extremes(x: Tensor, weight: Segment, rows: int, outputs: int) -> tuple[Tensor, ...]:
        out = run(_repeat(x, rows), _repeat_outputs(weight, outputs, x.dtype)).cpu()
        picks = torch.minimum, torch.maximum
        return tuple(_fold(_fold(out, len(x), pick).T, weight.outputs, pick).T for pick in picks)

    return extremes


def _repeat(x: Tensor, size: int) -> Tensor:
    return x[torch.arange(size, device=x.device) % len(x)]


def _repeat_outputs(small: Segment, outputs: int, dtype: torch.dtype) -> Segment:
    whole = Segment.allocate(small.codec, (outputs, small.columns), dtype, on_device(small.device))
    whole = whole._replace(order=small.order, bias=None if small.bias is None else _repeat(small.bias, outputs))
    if small.rounded_scales is not None:
        whole = whole._replace(rounded_scales=torch.zeros_like(whole.tensors[1], dtype=dtype))
    for rows in row_chunks(outputs, ROWS_AT_ONCE):
        whole.write(rows, small.read(torch.arange(rows.start, rows.stop, device=small.device) % small.outputs))
    return whole


def _fold(x: Tensor, period: int, pick: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduces the rows that are `period` apart with `pick`."""
    result = x[:period].clone()
    for part in x.split(period):
        result[: len(part)] = pick(result[: len(part)], part)
    return result


def _reference(x: Tensor, weight: Segment, **_: int) -> tuple[Tensor, ...]:
    return (reference.linear(x, weight),) * 2


def _bounds(x: Tensor, weight: Segment, **_: int) -> tuple[Tensor, ...]:
    return (reference.bounds(x, weight),) * 2


def _build(make: Maker, rows: int, outputs: int, **layer: Any) -> dict[str, Any]:
    small = cases.build(make, min(rows, ROW_PERIOD), min(outputs, OUTPUT_PERIOD), **layer)
    return small | {"rows": rows, "outputs": outputs}


def _checked(qtype: str, spec: QuantMatmul) -> list[Case]:
    max_rows = MAX_ELEMENTS // max(spec.outputs, spec.columns)
    layer = {"outputs": spec.outputs, "columns": spec.columns, "form": spec.format, "bias": spec.bias}
    return [case(_build, spec.dtype, rows=min(rows, max_rows), **layer) for rows in ROWS if spec.format.name == qtype]
