"""The launches that the ops' own wrappers make at real models' shapes, found without touching any memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from triton.runtime import JITFunction

from sglang_xpu import device
from sglang_xpu.ops import launch
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import Maker, Op
from tools.intel.variant import Variant, specialise

Handler = Callable[[Variant, tuple[int, ...], list[tuple[str, Any]]], None]


@dataclass(frozen=True)
class Use:
    """A variant that a family needs, and the first call that asked for it."""

    op: str
    family: str
    variant: Variant
    call: str


@contextlib.contextmanager
def diverted(handler: Handler) -> Iterator[None]:
    """Hands each launch, ours or SGLang's, to `handler(variant, grid, run-time arguments)` instead."""

    def run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool = False, **kwargs: Any) -> None:
        variant, arguments = specialise(kernel, args, kwargs)
        handler(variant, grid, arguments)

    def ours(item: launch.Launch) -> None:
        run(item.kernel.jit, *item.args, grid=item.grid, **item.constants, **item.options)

    with launch.intercept(ours), mock.patch.object(JITFunction, "run", run):
        yield


def uses(op: Op, family: str, models: Iterable[Model]) -> list[Use]:
    """Each distinct variant that `op` launches on a family; none if it declines there."""
    found: dict[Variant, Use] = {}
    target = device.FAMILIES[family]
    if op.declines(target):
        return []

    def note(variant: Variant, *_: Any) -> None:
        found.setdefault(variant, Use(op.name, family, variant, f"{model.name}, {case.name}"))

    with device.assume(target), diverted(note):
        for model in models:
            for case in (*op.shapes(model), *(op.timed(model) if op.timed else ())):
                op.triton(**case.build(Maker("meta", case.dtype)))
    return list(found.values())
