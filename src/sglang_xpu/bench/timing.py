"""Timing on the device, and the device's own limits."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sglang_xpu import device, settings
from sglang_xpu.ops.spec import Work

Call = Callable[[], Any]
Clock = Callable[[Sequence[Call], bool], float]  # as `seconds`


def seconds(calls: Sequence[Call], graph: bool = False, budget: float = 0.02) -> float:
    """The median time of one call, the host's share included unless `graph`.

    Calls run in turn: give each its own tensors, and enough of them to overflow the device's cache.
    """
    gpu = device.module()

    def run() -> None:
        for call in calls:
            call()

    run()
    replay = captured(run) if graph else run

    def timed(repeats: int) -> float:
        gpu.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            replay()
        gpu.synchronize()
        return (time.perf_counter() - start) / repeats

    timed(1)
    repeats = max(int(budget / 5 / timed(1)), 1)
    return statistics.median(timed(repeats) for _ in range(5)) / len(calls)


def captured(run: Call) -> Call:
    """What replays `run` from a graph."""
    gpu = device.module()
    graph = getattr(gpu, f"{settings.device_kind().upper()}Graph")()
    # Not `gpu.graph`, which collects garbage and empties the allocator's cache each time.
    stream = _capture_stream()
    gpu.synchronize()
    with gpu.stream(stream):
        run()
        gpu.synchronize()
        graph.capture_begin()
        run()
        graph.capture_end()
    return graph.replay


@functools.cache
def _capture_stream() -> object:
    return device.module().Stream()


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float  # of a large copy, reads and writes both counted
    flops_per_second: float  # of a large 16-bit matrix product

    def floor(self, work: Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops_per_second)


def limits(size: int = 8192) -> Limits:
    x = torch.randn(size, size, dtype=torch.float16, device=settings.device_kind())
    source = x.repeat(4, 1)
    target, product = torch.empty_like(source), torch.empty_like(x)
    copy, multiply = seconds([lambda: target.copy_(source)]), seconds([lambda: torch.mm(x, x, out=product)])
    return Limits(2 * source.nbytes / copy, 2 * size**3 / multiply)
