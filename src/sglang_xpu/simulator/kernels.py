"""Triton launches: checked as Intel's launcher checks them, then interpreted in place, or recorded in a graph."""

import dataclasses
import functools
import inspect
import itertools
import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import _normalize_ty

from sglang_xpu.simulator import arithmetic, cards, graphs, language, memory, shortcuts, streams

_one_at_a_time = threading.Lock()  # the interpreter keeps the program's index in a global


class Driver:
    """What Triton's users ask of its driver. SGLang chooses some kernels by this target, not by `torch.xpu`."""

    utils = SimpleNamespace(
        get_device_properties=lambda device: {
            "max_shared_mem": cards.fitted.local_mem_size,
            "multiprocessor_count": cards.fitted.gpu_subslice_count,
            "max_work_group_size": cards.fitted.max_work_group_size,
            "sub_group_sizes": cards.fitted.sub_group_sizes,
        }
    )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("xpu", dataclasses.asdict(cards.fitted), 32)

    def get_current_device(self) -> int:
        return cards.selected.index

    def get_current_stream(self, device: int) -> int:
        return streams.current_stream(device).sycl_queue

    def get_active_torch_device(self) -> torch.device:
        return torch.device("xpu", cards.selected.index)

    def get_device_interface(self) -> Any:
        return torch.xpu

    def get_benchmarker(self) -> Any:
        """Timings would mean nothing, so an autotuner sees a tie and takes its first configuration."""
        return lambda call, quantiles=None, **options: [1.0] * len(quantiles) if quantiles else 1.0


@functools.cache
def _signature(function: Any) -> tuple[inspect.Signature, dict[str, str]]:
    signature = inspect.signature(function)
    return signature, {name: _normalize_ty(item.annotation) for name, item in signature.parameters.items()}


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    signature, _ = _signature(kernel.fn)
    given = signature.bind(*args, **{name: value for name, value in kwargs.items() if name in signature.parameters})
    given.apply_defaults()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    grid = (*map(int, grid(given.arguments) if callable(grid) else grid), 1, 1)[:3]
    with torch._C.DisableTorchFunction():
        for name, value in given.arguments.items():
            for tensor in memory.tensors_in((value if isinstance(value, Tensor) else getattr(value, "base", value),)):
                if tensor.data_ptr() and memory.place_of(tensor) != cards.selected.index:
                    raise ValueError(
                        f"Pointer argument `{name}` of {kernel.__name__} cannot be accessed from Triton: it is on "
                        f"{memory.name_of(memory.place_of(tensor))}, and the launch on xpu:{cards.selected.index}."
                    )
        if recorder := graphs.capturing():
            recorder.add(_interpret, kernel, grid, dict(given.arguments))
        else:
            _interpret(kernel, grid, given.arguments)


def _interpret(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    function, (_, kinds) = kernel.rewrite(), _signature(kernel.fn)
    values = {name: _as_kernel_sees(value, kinds[name]) for name, value in arguments.items()}
    builder = interpreter.interpreter_builder
    with _one_at_a_time, np.errstate(all="ignore"):  # a device does not warn about its masked lanes
        builder.set_grid_dim(*grid)
        for builder.grid_idx in itertools.product(*map(range, grid)):
            try:
                function(**values)
            except Exception as error:
                raise InterpreterError(f"{kernel.__name__}, program {builder.grid_idx}: {error!r}") from error


def _as_kernel_sees(value: Any, kind: str) -> Any:
    if kind == "constexpr":
        return value
    if isinstance(value, (int, float)) and kind in language.SCALAR_TYPES:
        return language.scalar(value, language.SCALAR_TYPES[kind])
    if isinstance(value, float):
        return language.scalar(value, tl.float32)
    return interpreter._implicit_cvt(value)


def install() -> None:
    triton.runtime.driver.set_active(Driver())
    interpreter.InterpretedFunction.run = _launch
    language.install()
    arithmetic.install()
    shortcuts.install()
