"""Times whole decode steps in the real engine, with random weights. Only a `Setup`'s flags affect the steps."""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_xpu.bench import batches, checkpoints, groups, traces
from sglang_xpu.bench.batches import Load
from sglang_xpu.bench.limits import Limits
from sglang_xpu.integration.core.remote_engine import RemoteEngine

LOADS = tuple(Load(requests, context) for context in (1024, 16384) for requests in (1, 8, 32))
MAX_TRACED_TOKENS = 32768  # a larger batch is not traced, because a trace needs a second prefill
RANDOM_WEIGHTS = {"load_format": "dummy", "skip_tokenizer_init": True, "grammar_backend": "none"}


@dataclass(frozen=True)
class Setup:
    label: str
    model: str  # a folder or a name on the Hub, of which only the configuration is read
    flags: dict[str, Any] = field(default_factory=dict)
    adapters: int = 0  # how many LoRA adapters, on all projections but the experts'. Requests take them in turn.
    rank: int = 16  # of the adapters
    providers: str = ""  # the engine's SGLANG_XPU_PROVIDER


@dataclass
class Row:
    setup: str
    adapters: int
    requests: int
    context: int
    first_token_ms: float  # the time to first token of the last request
    token_ms: float  # one decode step of the whole batch: the median over `Load.spans`, whose extremes follow
    least_ms: float
    most_ms: float
    floor_ms: float  # the roofline bound: the bytes that a step moves, divided by the memory bandwidth
    launches_a_layer: float | None = None
    kernels: dict[str, tuple[float, float]] = field(default_factory=dict)  # as in `traces.Profile`


class _Server:
    """One setup's engine, with its adapters and an estimate of the bytes that a decode step moves."""

    def __init__(self, setup: Setup, scratch: str, warm_up: Load) -> None:
        self.setup, self.folder, self.warm_up = setup, Path(tempfile.mkdtemp(dir=scratch), "adapter"), warm_up
        self.names = [f"adapter-{number}" for number in range(setup.adapters)]

    def create(self) -> RemoteEngine:
        return RemoteEngine(self.setup.label, self.setup.providers)

    def start(self, engine: RemoteEngine) -> None:
        from sglang_xpu.integration.preview import traffic

        setup, lora = self.setup, {}
        self.engine, self.traffic = engine, traffic.of(setup.model, **setup.flags)
        if self.names:
            checkpoints.write_factors(self.folder, self.traffic.projections, setup.rank, self.traffic.dtype)
            lora = {"lora_paths": [f"{name}={self.folder}" for name in self.names]}
        engine.start(model_path=setup.model, **RANDOM_WEIGHTS, **setup.flags, **lora)
        engine.send(batches.warm_up, self.warm_up, self.names)

    def timed(self, load: Load, limits: Limits) -> Row | None:
        if not (times := self.engine.call(batches.timed, load, self.names)):
            return None
        moved = self.traffic.bytes(load.requests, load.context + load.new // 2)  # at the mean sequence length
        moved += min(load.requests, len(self.names)) * self.setup.rank * self.traffic.adapter  # bytes per unit of rank
        seconds = times.first, statistics.median(times.steps), min(times.steps), max(times.steps)
        first, token, least, most, floor = (each * 1e3 for each in (*seconds, moved / limits.bytes_per_second))
        return Row(self.setup.label, len(self.names), load.requests, load.context, first, token, least, most, floor)

    def trace(self, load: Load, row: Row) -> None:
        """Adds the profiler's kernel times and launch count to `row`."""
        if load.requests * load.context > MAX_TRACED_TOKENS:
            return
        trace = self.engine.call(batches.traced, load, self.names)
        if profile := trace and traces.read(trace, self.traffic.layers, attention_layers=len(self.traffic.caches)):
            row.launches_a_layer, row.kernels = profile


def measure(
    setups: Sequence[Setup], limits: Limits, loads: Sequence[Load] = LOADS, side_by_side: int = 1
) -> Iterator[Row]:
    """Yields a row for each setup and each batch in `loads` that its engine can hold.

    `side_by_side` engines are in memory at once, and are timed one after another.
    """
    with tempfile.TemporaryDirectory() as scratch:
        servers = [_Server(setup, scratch, loads[0]) for setup in setups]
        with contextlib.closing(groups.started(servers, side_by_side, _Server.create, _Server.start)) as running:
            for group in running:
                for _, engine in group:
                    engine.receive()  # the warm-up
                timed = [(server, load, server.timed(load, limits)) for load in loads for server, _ in group]
                for server, load, row in timed:
                    if row:
                        server.trace(load, row)
                        yield row
