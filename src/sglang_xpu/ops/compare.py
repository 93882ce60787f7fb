"""Runs one case and holds the outcome against the op's reference."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.spec import Case, Maker, Op

# As a share of an element's size plus the tensor's typical size. For 16 bits, that is four units in the last place.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3.2e-2}


class Mismatch(AssertionError):
    pass


def compare(op: Op, case: Case, run: Callable[..., Any], device: str | torch.device) -> float:
    """Checks what `run` returns and every tensor of the case. Gives the worst error, as a share of the tolerance."""
    got, want = _outcome(run, case, device), _outcome(op.reference, case, "cpu")
    if len(got) != len(want):
        raise Mismatch(f"{op.name} [{case.name}] returned {len(got) - len(want):+} tensors beside its reference")
    worst = 0.0
    for index, (ours, right) in enumerate(zip(got, want, strict=True)):
        try:
            worst = max(worst, distance(ours.cpu(), right, TOLERANCE[case.dtype]))
        except Mismatch as error:
            raise Mismatch(f"{op.name} [{case.name}], tensor {index} of shape {list(right.shape)}: {error}") from None
    return worst


def _outcome(run: Callable[..., Any], case: Case, device: str | torch.device) -> list[Tensor]:
    make = Maker(device, case.dtype)
    return [*_tensors(run(**case.build(make))), *make.made]


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, tuple | list):
        for item in result:
            yield from _tensors(item)


def distance(got: Tensor, want: Tensor, tolerance: float) -> float:
    """The worst error of two host tensors as a share of the tolerance. Raises above 1."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise Mismatch(f"it is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
    if torch.equal(got, want):
        return 0.0
    if not want.is_floating_point():
        raise Mismatch(f"{int((got != want).sum())} integers differ")
    tolerance = max(tolerance, TOLERANCE.get(want.dtype, 0.0))  # no result is finer than the type that holds it
    got, want = got.float(), want.float()
    finite = want.isfinite()
    same = (got == want) | (got.isnan() & want.isnan())
    if stray := int((~same & ~(finite & got.isfinite())).sum()):
        raise Mismatch(f"{stray} values are NaN or infinite on one side only")
    size = want.where(finite, 0).abs()
    typical = size.norm() / finite.sum().clamp(min=1).sqrt()
    worst = float(((got - want).abs() / (tolerance * (size + typical))).masked_fill(same, 0).max())
    if worst > 1:
        raise Mismatch(f"the error is {worst:.3g} times the tolerance")
    return worst
