"""Runs one case and holds the outcome against the op's reference."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import Case, Maker
from sglang_xpu.ops.core.comparison import Mismatch
from sglang_xpu.ops.core.op import Op


def compare(op: Op, case: Case, run: Callable[..., Any], device: str | torch.device) -> float:
    """Checks what `run` returns and every tensor of the case. Gives the worst error, as a share of the tolerance."""
    got, want = _outcome(run, case, device), _outcome(op.reference, case, "cpu")
    if len(got) != len(want):
        raise Mismatch(f"it returned {len(got) - len(want):+} tensors beside its reference")
    return op.comparison([tensor.cpu() for tensor in got], want, case.dtype)


def _outcome(run: Callable[..., Any], case: Case, device: str | torch.device) -> list[Tensor]:
    make = Maker(device, case.dtype)
    return [*_tensors(run(**case.build(make))), *make.made]


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, tuple | list):
        for item in result:
            yield from _tensors(item)
