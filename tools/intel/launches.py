"""The launches that the ops' own wrappers make at real models' shapes, found without touching any memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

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

    @property
    def ours(self) -> bool:
        return not self.op.startswith("sglang")


_handlers: list[Handler] = []
_launch = JITFunction.run


def _run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> Any:
    if not _handlers:
        return _launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    variant, arguments = specialise(kernel, args, kwargs)
    return _handlers[-1](variant, grid, arguments)


JITFunction.run = _run  # For good, since a seam keeps the method that it finds.


@contextlib.contextmanager
def diverted(handler: Handler) -> Iterator[None]:
    """Hands each launch, ours or SGLang's, to `handler(variant, grid, run-time arguments)` instead."""

    def ours(item: launch.Launch) -> None:
        _run(item.kernel.jit, *item.args, grid=item.grid, warmup=False, **item.constants, **item.options)

    _handlers.append(handler)
    try:
        with launch.intercept(ours):
            yield
    finally:
        _handlers.pop()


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
