"""Times each op's Triton kernels beside torch and SGLang's kernels, and gives the device's roofline bound."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sglang_xpu import device, ops
from sglang_xpu.bench import modelled, spread
from sglang_xpu.bench.limits import Limits
from sglang_xpu.bench.tables import OURS, TORCH
from sglang_xpu.errors import brief
from sglang_xpu.integration import peers
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers import inputs, timing


@dataclass(frozen=True)
class Row:
    """One case's times in microseconds, by implementation. Eager times include launch overhead; graph times do not."""

    op: str
    case: str
    floor: float  # the roofline bound
    eager: dict[str, float] = field(default_factory=dict)
    graph: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # by implementation, why it has no time
    spread: dict[str, dict[str, float]] = field(default_factory=lambda: {"eager": {}, "graph": {}})  # see `spread.of`
    modelled: dict[str, float] = field(default_factory=dict)  # not measured: see `modelled.times`

    def record(self, mode: str, name: str, seconds: Sequence[float]) -> None:
        getattr(self, mode)[name], self.spread[mode][name] = statistics.median(seconds) * 1e6, spread.of(seconds)


def measure(models: Sequence[Specs], limits: Limits, graphs: bool, deadline: float | None = None) -> Iterator[Row]:
    """Times each op at the shapes of the first of these models that uses it.

    No case starts after `deadline`, a time of `time.monotonic`. With a deadline the ops take turns, so that each gets
    its share.
    """
    by_op = [
        [(op, case) for case in next(filter(None, map(op.timed_cases, models)), [])] for op in ops.declared().values()
    ]
    groups = by_op if deadline is None else itertools.zip_longest(*by_op)
    for op, case in filter(None, itertools.chain.from_iterable(groups)):
        if deadline is not None and time.monotonic() > deadline:
            return
        row = compare(op, case.name, inputs.copies(op, case), limits, graphs)
        yield replace(row, modelled=modelled.times(op.name, case.name))


def compare(
    op: Op,
    case: str,
    sets: list[dict[str, Any]],
    limits: Limits,
    graphs: bool,
    with_torch: bool = True,
    sample: Callable[[Sequence[timing.Call], bool], Sequence[float]] = timing.samples,
    more_peers: Sequence[peers.Peer] = (),
) -> Row:
    """Times one case. `sets` are copies of its arguments. An implementation that fails is recorded and skipped.

    A peer is one of SGLang's kernels for the same op. `sample(calls, graph)` returns timings in seconds.
    """
    row = Row(op.name, case, limits.floor(op.work(**sets[0])) * 1e6)
    for name, prepare, captures in _implementations(op, with_torch, more_peers):
        try:
            if calls := list(filter(None, (prepare(**each) for each in sets))):
                row.record("eager", name, sample(calls, False))
                if graphs and captures:
                    row.record("graph", name, sample(calls, True))
        except Exception as error:
            row.failed[name] = brief(error)
            if not device.works():
                raise RuntimeError(f"The device failed in {name}, on {op.name} [{case}]: {brief(error)}") from None
    return row


def _implementations(
    op: Op, with_torch: bool, more_peers: Sequence[peers.Peer]
) -> Iterator[tuple[str, Callable[..., timing.Call | None], bool]]:
    """Yields each implementation's name, the function that binds its arguments, and whether graphs can capture it."""
    if not op.declines(device.current()):
        yield OURS, lambda **arguments: partial(op.triton, **arguments), True
    if with_torch:
        yield TORCH, lambda **arguments: partial(op.torch, **arguments), True
    for peer in (*peers.of(op.name), *more_peers):
        yield f"sglang {peer.name}", peer.prepare, peer.graphs
