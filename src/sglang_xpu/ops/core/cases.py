"""Defines test cases for ops. A case is one call of an op, whose tensors can be made on any device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from sglang_xpu.ops.core.spec import Kind

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The epsilon of a norm whose inputs are near 1. A real model's is so small that a kernel could omit it and still pass.
EPS = 0.5


class Maker:
    """Makes a case's tensors, with the same values on every device. On the meta device they have shapes only.

    `made` keeps every whole tensor, so that a comparison catches a write outside the view that the op was given.
    """

    def __init__(self, device: str | torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)
        self.made: list[Tensor] = []

    def put(self, values: Tensor) -> Tensor:
        """Copies a CPU tensor to the device, and records the copy."""
        self.made.append(values.to(self.device, copy=True))
        return self.made[-1]

    def ints(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> Tensor:
        return self.put(torch.tensor(values, dtype=dtype))

    def normal(self, *shape: int, dtype: torch.dtype | None = None, std: float = 1.0) -> Tensor:
        if self.device.type == "meta":
            return self.poisoned(*shape, dtype=dtype)
        return self.put(torch.randn(shape, generator=self.generator).mul_(std).to(dtype or self.dtype))

    def integers(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Returns random integers from the dtype's whole range."""
        if self.device.type == "meta":
            return self.put(torch.empty(shape, dtype=dtype, device="meta"))
        limits = torch.iinfo(dtype)
        return self.put(torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, generator=self.generator))

    def poisoned(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a tensor of NaN (-99 for integers), which the op must write before reading it, or leave alone."""
        dtype = dtype or self.dtype
        poison = torch.nan if dtype.is_floating_point else -99
        self.made.append(torch.full(shape, poison, dtype=dtype, device=self.device))
        return self.made[-1]


@dataclass(frozen=True)
class Case:
    """One call of an op. `build` returns its keyword arguments."""

    label: str
    dtype: torch.dtype
    build: Callable[[Maker], dict[str, Any]]

    @property
    def name(self) -> str:
        return f"{self.label} {str(self.dtype).removeprefix('torch.')}"


@dataclass(frozen=True)
class Work:
    """The memory traffic and FLOPs that any implementation of a call needs. They give its roofline time."""

    bytes: int
    flops: int = 0


@dataclass(frozen=True)
class Cases(Generic[Kind]):
    """All the cases of one op. `checked`, `timed` and `decoding` make theirs from the spec of a layer."""

    spec: type[Kind]  # the kind of layer that calls the op
    edge_cases: Sequence[Case]  # these are small, and belong to no model
    checked: Callable[[Kind], Iterable[Case]]  # the self-check runs these: one for each kernel that the layer needs
    work: Callable[..., Work]  # takes the op's arguments
    timed: Callable[[Kind], Iterable[Case]] | None = None  # needed where the checked cases are too small to time
    # The timed cases that take much of the layer's time when one to eight requests decode. The tuner starts with them.
    decoding: Callable[[Kind], Iterable[Case]] = lambda spec: ()
    # Further edge cases, which only the long test runs take. They suit an op that shares nearly all its code.
    more_edge_cases: Sequence[Case] = ()


def case(build: Callable[..., dict[str, Any]], dtype: torch.dtype, /, **sizes: Any) -> Case:
    """Returns the case whose arguments are `build(make, **sizes)`. Its label lists the sizes."""
    label = " ".join(f"{key}={str(value).replace(' ', '')}" for key, value in sizes.items())
    return Case(label, dtype, lambda make: build(make, **sizes))
