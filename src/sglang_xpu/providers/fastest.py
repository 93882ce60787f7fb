"""Benchmarks an op's providers on the user's GPU, to find the fastest.

`tune` does this for every op but the int4 matmul, which `by_rows` decides. A diffusion server does it for attention,
where torch's SDPA may beat our kernel, and saves the winner, because two providers round differently and a seed should
give the same video after a restart.
"""

import contextlib
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sglang_xpu import device, ops, providers, settings
from sglang_xpu.ops.core.cases import Case
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs
from sglang_xpu.providers import circumstances, inputs, store, timing

logger = logging.getLogger(__name__)

FORMAT = 1
WORTHWHILE = 0.97  # a change must cut the time to this share or less, as a smaller gain may be noise


class Result(NamedTuple):
    winner: str
    usual: str  # the provider that would serve without a benchmark
    seconds: dict[str, float]  # by provider


def run(op: Op, cases: Sequence[Case], clock: timing.Clock = timing.seconds) -> Result:
    """Compares eager times, which include launch overhead. The default provider loses only by a `WORTHWHILE` margin."""

    def seconds(implementation: Callable[..., Any]) -> float:
        try:
            return statistics.geometric_mean(
                clock(inputs.calls(implementation, inputs.copies(op, case)), False) for case in cases
            )
        except torch.OutOfMemoryError:  # SDPA materialises the scores when it has no fused kernel for a shape
            return math.inf

    times = {provider: seconds(implementation) for provider, implementation in providers.runnable(op.name).items()}
    usual, fastest = next(iter(times)), min(times, key=times.__getitem__)
    return Result(fastest if times[fastest] <= WORTHWHILE * times[usual] else usual, usual, times)


def prefer_fastest(name: str, specs: Specs) -> bool:
    """Prefers the fastest provider of an op, and returns whether that changed the choice.

    Only the first model to ask in a process decides.
    """
    op, before, runnable = ops.declared()[name], providers.choice(name).provider, providers.runnable(name)
    if (
        len(runnable) < 2
        or providers.requested_provider(name)
        or providers.preferred(name) == before
        or device.interpreted()
    ):
        return False
    case = op.timed_cases(specs)[0]
    winners = read(name)
    if winners.get(case.name) not in runnable:
        result = run(op, [case])
        times = (f"{seconds * 1e3:.2f} ms in {provider}" for provider, seconds in result.seconds.items())
        logger.info("sglang-xpu: %s takes %s", name, ", ".join(times))
        winners[case.name] = result.winner
        save(name, winners)
    providers.prefer(name, winners[case.name])
    return winners[case.name] != before


def _path(name: str) -> Path:
    return settings.cache_dir() / f"fastest-{name}-{circumstances.key(circumstances.current())}.json"


def read(name: str) -> dict[str, str]:
    """Returns the saved winners of an op on this GPU, by case."""
    return store.read_or_warn(_path(name), FORMAT, parse, "The providers are timed again.") or {}


def save(name: str, winners: dict[str, str]) -> None:
    """Adds winners to those that are saved."""
    with contextlib.suppress(store.Unreadable):  # `read` has warned of it
        winners = (store.read(_path(name), FORMAT, parse) or {}) | winners
    store.write_or_warn(_path(name), FORMAT, {"winners": winners}, "Each start will time the providers.")


def parse(content: dict[str, Any]) -> dict[str, str]:
    """Returns the stored file's fastest provider for each case."""
    return {case: str(winner) for case, winner in content["winners"].items()}
