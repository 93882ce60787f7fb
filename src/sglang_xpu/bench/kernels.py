"""Each op beside SGLang's kernel, torch, and the least time that this device allows."""

from collections.abc import Iterator
from dataclasses import dataclass

from sglang_xpu import device, host, ops
from sglang_xpu.bench import inputs, timing
from sglang_xpu.ops.models import Model


@dataclass(frozen=True)
class Row:
    """Times are in microseconds: by implementation, with and without the host's share."""

    op: str
    case: str
    floor: float
    eager: dict[str, float]
    graph: dict[str, float]


def measure(model: Model, limits: timing.Limits, graphs: bool) -> Iterator[Row]:
    host.register()
    from sglang_xpu.host import peers

    for op in ops.declared().values():
        for case in inputs.timed_cases(op, model):
            sets = inputs.copies(op, case)
            rivals = {} if op.declines(device.current()) else {"ours": inputs.calls(op.triton, sets)}
            rivals["torch"] = inputs.calls(op.torch, sets)
            rivals |= {f"sglang {name}": [peer(**each) for each in sets] for name, peer in peers.of(op.name).items()}
            eager = {name: timing.seconds(calls) * 1e6 for name, calls in rivals.items()}
            graph = {name: timing.seconds(calls, graph=True) * 1e6 for name, calls in rivals.items() if graphs}
            yield Row(op.name, case.name, limits.floor(op.work(**sets[0])) * 1e6, eager, graph)
