"""Measures the cost of LoRA in the real engine: the time with adapters, less the time without."""

import contextlib
import functools
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_xpu.bench import checkpoints, groups, spread, wave_timing
from sglang_xpu.bench.shapes import Shape
from sglang_xpu.bench.tables import NO_LORA
from sglang_xpu.integration.core.remote_engine import RemoteEngine


@dataclass(frozen=True)
class Workload:
    """A batch of `requests` requests, each with `prompt` prompt tokens and `new` generated tokens."""

    name: str
    prompt: int
    new: int
    requests: int = 8
    ranks: tuple[int, ...] = (16,) * 4  # one for each adapter; requests take them in turn

    @property
    def adapters(self) -> list[tuple[str, int]]:
        return [(f"{index}-rank-{rank}", rank) for index, rank in enumerate(self.ranks)]


MIN_LORA_SLOTS = 8  # SGLang's default for --max-device-loras
SPARE_TOKENS = 256  # of the KV cache, for each request: SGLang admits one only with a few pages to spare
WORKLOADS = (Workload("A", 512, 64), Workload("B", 1024, 128))


@dataclass(frozen=True)
class Setup:
    backend: str  # the LoRA backend, or NO_LORA
    mode: str  # "eager" or "graph"
    providers: str = ""  # the engine's SGLANG_XPU_PROVIDER


@dataclass(frozen=True)
class Row:
    backend: str
    mode: str
    workload: str
    prefill_ms: float  # the prefill of the whole batch
    token_ms: float  # one decode step of the whole batch
    spread: dict[str, float]  # of those two times


def measure(
    model: Shape,
    layers: int,
    setups: Sequence[Setup],
    workloads: Sequence[Workload] = WORKLOADS,
    *,
    waves: Callable[[Setup], int] = lambda setup: 3,
    side_by_side: int = 1,
) -> Iterator[Row]:
    """Yields a row for each setup and workload, with the medians of `waves(setup)` batches.

    `side_by_side` engines are loaded at once, and are timed in turn.
    """

    def create(setup: Setup) -> RemoteEngine:
        return RemoteEngine(f"{setup.backend}, {setup.mode}", setup.providers)

    def start(setup: Setup, engine: RemoteEngine) -> None:
        graphs = {"cuda_graph_backend_decode": "full" if setup.mode == "graph" else "disabled"}
        adapters = {} if setup.backend == NO_LORA else lora | {"lora_backend": setup.backend}
        engine.start(**options, **graphs, **adapters)

    with tempfile.TemporaryDirectory() as scratch:
        options, lora = _write(Path(scratch), model, layers, workloads)
        with contextlib.closing(groups.started(setups, side_by_side, create, start)) as running:
            for group in running:
                yield from _time(dict(group), workloads, waves)


def _write(folder: Path, model: Shape, layers: int, workloads: Sequence[Workload]) -> tuple[dict, dict]:
    """Writes the model and its adapters. Returns the engine's options, and the further options that turn LoRA on."""
    adapters = dict(adapter for workload in workloads for adapter in workload.adapters)
    paths = {
        rank: checkpoints.write_adapter(folder / str(rank), model, layers, rank) for rank in set(adapters.values())
    }
    options = {
        "model_path": str(checkpoints.write_model(folder / "model", model, layers)),
        "load_format": "dummy",
        "dtype": str(model.dtype).removeprefix("torch."),
        "skip_tokenizer_init": True,
        "disable_radix_cache": True,
        "max_running_requests": max(workload.requests for workload in workloads),
        "max_total_tokens": max(w.requests * (w.prompt + w.new + SPARE_TOKENS) for w in workloads),
        "mem_fraction_static": 0.97,  # high, so that max_total_tokens alone sizes the KV cache
        "grammar_backend": "none",
        "cuda_graph_bs_decode": sorted({workload.requests for workload in workloads}),
    }
    lora = {
        "lora_paths": [f"{name}={paths[rank]}" for name, rank in adapters.items()],
        # The base model takes a slot too.
        "max_device_loras": max(MIN_LORA_SLOTS, *(len(workload.ranks) + 1 for workload in workloads)),
    }
    return options, lora


def _time(
    engines: dict[Setup, RemoteEngine], workloads: Sequence[Workload], waves: Callable[[Setup], int]
) -> Iterator[Row]:
    rng = random.Random(0)

    def request(workload: Workload, setup: Setup, new_tokens: int) -> dict[str, Any]:
        names = list(itertools.islice(itertools.cycle(dict(workload.adapters)), workload.requests))
        return {
            "input_ids": [rng.choices(range(2, 200), k=workload.prompt) for _ in names],
            # At temperature 0, random weights give every request the same token, and so the same experts.
            "sampling_params": {"temperature": 1.0, "max_new_tokens": new_tokens, "ignore_eos": True},
            "lora_path": None if setup.backend == NO_LORA else names,
        }

    for workload in [*workloads, *workloads]:
        wave_timing.warm_up(engines, functools.partial(request, workload))
    for workload in workloads:
        measured = wave_timing.measure(engines, functools.partial(request, workload), workload.new, waves)
        for setup, samples in measured.items():
            times = spread.medians({"prefill_ms": samples.prefills, "token_ms": samples.steps}, 1e3)
            yield Row(setup.backend, setup.mode, workload.name, **times)
