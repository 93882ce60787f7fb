"""Catches the launches that a call makes, and builds them with Intel's compilers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from triton.runtime import JITFunction

from sglang_xpu import device
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs
from tools.intel import compiler
from tools.intel.variant import Variant, specialise

Handler = Callable[[Variant, tuple[int, ...], list[tuple[str, Any]]], None]


@dataclass(frozen=True)
class Use:
    """A kernel variant that a GPU family needs, and the first call that launched it."""

    op: str
    gpu_family: str
    variant: Variant
    call: str

    @property
    def ours(self) -> bool:
        return not self.op.startswith("sglang")


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel. It is compiled when `spirv` or `binary` is first read."""

    variant: Variant
    gpu_family: str
    grid: tuple[int, int, int]
    arguments: list[tuple[str, Any]]  # Triton's type, such as "*fp16" or "i32", and the value of each run-time argument
    chip: str | None = None  # The family to make machine code for, if it is not `gpu_family`.

    @property
    def name(self) -> str:
        return self.variant.name

    @functools.cached_property
    def spirv(self) -> compiler.Spirv:
        return compiler.to_spirv(self.variant, compiler.features(self.gpu_family))

    @functools.cached_property
    def binary(self) -> compiler.Binary:
        return compiler.to_binary(self.spirv, self.chip or self.gpu_family)


_handlers: list[Handler] = []
_launch = JITFunction.run


def _run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> Any:
    if not _handlers:
        return _launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    variant, arguments = specialise(kernel, args, kwargs)
    return _handlers[-1](variant, grid, arguments)


JITFunction.run = _run  # This is never undone, because a seam keeps the method that it finds.


@contextlib.contextmanager
def diverted(handler: Handler) -> Iterator[None]:
    """Passes each launch, ours or SGLang's, to `handler(variant, grid, run-time arguments)` instead of running it."""

    def ours(item: launch.Launch) -> None:
        _run(item.kernel.jit, *item.args, grid=item.grid, warmup=False, **item.constants, **item.options)

    _handlers.append(handler)
    try:
        with launch.intercept(ours):
            yield
    finally:
        _handlers.pop()


@contextlib.contextmanager
def building(handler: Callable[[Launch], None], gpu: device.Device = device.FAMILIES["bmg"]) -> Iterator[None]:
    """Plans each op for `gpu`, and passes each launch to `handler` instead of running it."""

    def hand_over(variant: Variant, grid: tuple[int, ...], arguments: list[tuple[str, Any]]) -> None:
        x, y, z, *_ = *grid, 1, 1
        handler(Launch(variant, gpu.family, (x, y, z), arguments))

    with device.assume(gpu), diverted(hand_over):
        yield


def uses(op: Op, gpu_family: str, models: Mapping[str, Specs]) -> list[Use]:
    """Returns each distinct variant that `op` launches on a GPU family, which is none if the op declines it.

    The cases have real models' shapes, and their tensors are on the meta device.
    """
    found: dict[Variant, Use] = {}
    target = device.FAMILIES[gpu_family]
    if op.declines(target):
        return []

    def note(call: str, variant: Variant, *_: Any) -> None:
        found.setdefault(variant, Use(op.name, gpu_family, variant, call))

    with device.assume(target):
        for model, specs in models.items():
            for case in (*op.checked_cases(specs), *op.timed_cases(specs)):
                with diverted(functools.partial(note, f"{model}, {case.name}")):
                    op.triton(**case.build(Maker("meta", case.dtype)))
    return list(found.values())
