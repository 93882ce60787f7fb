"""Each op beside SGLang's kernels, torch, and the least time that this device allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sglang_xpu import device, host, ops
from sglang_xpu.bench import inputs, timing
from sglang_xpu.ops.models import Model
from sglang_xpu.ops.spec import Op
from sglang_xpu.providers.selfcheck.trial import brief


@dataclass(frozen=True)
class Row:
    """Times are in microseconds: by implementation, with and without the host's share."""

    op: str
    case: str
    floor: float
    eager: dict[str, float] = field(default_factory=dict)
    graph: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # by implementation, why it has no time


def measure(models: Sequence[Model], limits: timing.Limits, graphs: bool) -> Iterator[Row]:
    """Each op at the shapes of the first of these models that uses it."""
    for op in ops.declared().values():
        for case in next(filter(None, (inputs.timed_cases(op, model) for model in models)), []):
            yield compare(op, case.name, inputs.copies(op, case), limits, graphs)


def compare(
    op: Op,
    case: str,
    sets: list[dict[str, Any]],
    limits: timing.Limits,
    graphs: bool,
    with_torch: bool = True,
    clock: timing.Clock = timing.seconds,
) -> Row:
    """`sets` are copies of one case's arguments. An implementation that fails here costs only its own cell."""
    row = Row(op.name, case, limits.floor(op.work(**sets[0])) * 1e6)
    for name, prepare, captures in _rivals(op, with_torch):
        try:
            if calls := list(filter(None, (prepare(**each) for each in sets))):
                row.eager[name] = clock(calls, False) * 1e6
                if graphs and captures:
                    row.graph[name] = clock(calls, True) * 1e6
        except Exception as error:
            row.failed[name] = brief(error)
            if not device.works():
                raise RuntimeError(f"The device failed in {name}, on {op.name} [{case}]: {brief(error)}") from None
    return row


def _rivals(op: Op, with_torch: bool) -> Iterator[tuple[str, Callable[..., timing.Call | None], bool]]:
    host.activate()  # SGLang cannot be imported without an sgl_kernel
    from sglang_xpu.host import peers

    if not op.declines(device.current()):
        yield "ours", partial(partial, op.triton), True
    if with_torch:
        yield "torch", partial(partial, op.torch), True
    yield from ((f"sglang {peer.name}", peer.prepare, peer.graphs) for peer in peers.of(op.name))
