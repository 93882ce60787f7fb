"""Launches kernels with little CPU overhead: Triton compiles a kernel once, and we then call the binary directly.

    @kernel
    def scale(x: tl.tensor, count: tl.int32, BLOCK: tl.constexpr) -> None: ...

    scale((programs,), x, count, BLOCK=128, num_warps=4)
    scale.bind(BLOCK=128, num_warps=4)((programs,), x, count)  # the same; on the hot path, cache the binding

Run-time arguments come first, by position. A scalar that is annotated with its dtype is never specialised, so batch
sizes and lengths cause no recompilation. Arguments annotated `tl.tensor` are specialised in Triton's usual way.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu import settings

Grid = tuple[int, ...]

_OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion")
_INTEL_OPTIONS = ("grf_mode", "warp_size")  # other Triton backends reject these
_PAD = {1: (1, 1), 2: (1,), 3: ()}  # extends a grid of this length to three dimensions

_interceptors: list[Callable[["Launch"], None]] = []
_ordinary = False


def use_ordinary_launch(on: bool = True) -> None:
    """Sends every launch through Triton's own launch path. It is for a Triton on which the direct call fails."""
    global _ordinary
    _ordinary = on


@contextlib.contextmanager
def intercept(handler: Callable[["Launch"], None]) -> Iterator[None]:
    """Passes each launch to `handler` instead of running it.

    The handler can call `launch.run()` to pass it on to the handlers that were installed earlier, and then to the
    device.
    """
    _interceptors.append(handler)
    try:
        yield
    finally:
        _interceptors.remove(handler)


@dataclass(frozen=True)
class Launch:
    """One intercepted launch. `depth` is the number of handlers that have yet to see it."""

    binding: "Binding"
    grid: Grid
    args: tuple[Any, ...]
    depth: int

    @property
    def kernel(self) -> "Kernel":
        return self.binding.kernel

    @property
    def constants(self) -> dict[str, Any]:
        return self.binding.constants

    @property
    def options(self) -> dict[str, Any]:
        return self.binding.options

    def run(self) -> None:
        if self.depth:
            _interceptors[self.depth - 1](Launch(self.binding, self.grid, self.args, self.depth - 1))
        else:
            self.binding(self.grid, *self.args, passed_on=True)

    def load(self) -> None:
        """Compiles and loads the kernel without running it, so the tensors may be on the meta device."""
        if (compiled := self.binding.through_triton(self.grid, self.args, warmup=True)) is not None:
            _ = compiled.run  # reading this property loads the binary


class Kernel:
    """A Triton kernel. Used as the decorator `@kernel`, it takes the place of `@triton.jit`."""

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {name: item.annotation for name, item in inspect.signature(function).parameters.items()}
        self.name = function.__name__
        self.constant_names = [name for name, kind in kinds.items() if kind is tl.constexpr]
        self.argument_names = [name for name in kinds if name not in self.constant_names]
        if list(kinds) != self.argument_names + self.constant_names:
            raise TypeError(f"The constexprs of {self.name} must come last.")
        self.unspecialised = [name for name, kind in kinds.items() if isinstance(kind, tl.dtype)]
        self.jit = triton.jit(function, do_not_specialize=self.unspecialised)
        self._bindings: dict[tuple[Any, ...], Binding] = {}

    def bind(self, **fixed: Any) -> "Binding":
        """Returns the kernel with its constexprs and launch options fixed."""
        key = tuple(fixed.items())
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings[key] = Binding(self, fixed)
        return binding

    def __call__(self, grid: Grid, *args: Any, **fixed: Any) -> None:
        self.bind(**fixed)(grid, *args)


kernel = Kernel


class Binding:
    """A kernel with fixed constexprs and options. It caches a compiled binary for each specialisation."""

    def __init__(self, kernel: Kernel, fixed: dict[str, Any]) -> None:
        self.kernel = kernel
        self.options = {name: value for name, value in fixed.items() if name in _OPTIONS + _INTEL_OPTIONS}
        if fixed.keys() - self.options.keys() != set(kernel.constant_names):
            raise TypeError(f"{kernel.name} takes the constexprs {kernel.constant_names}, not {list(fixed)}.")
        self.constants = {name: fixed[name] for name in kernel.constant_names}
        self._constant_values = tuple(self.constants.values())
        self._specialised = [i for i, name in enumerate(kernel.argument_names) if name not in kernel.unspecialised]
        self._compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, grid: Grid, *args: Any, passed_on: bool = False) -> None:
        if 0 in grid:
            return
        if _interceptors and not passed_on:
            Launch(self, grid, args, len(_interceptors)).run()
            return
        # The key holds the device and everything that Triton specialises on. The first argument is always a tensor.
        key: list[Any] = [args[0].get_device()]
        raw = list(args)  # tensors become addresses, which saves the launcher a second data_ptr() call
        for index in self._specialised:
            value = args[index]
            if isinstance(value, Tensor):
                raw[index] = address = value.data_ptr()
                key += value.dtype, address & 15 == 0
            else:
                key += _key(value)
        compiled = None if _ordinary else self._compiled.get(tuple(key)) or self._compile(tuple(key), grid, args)
        if compiled is None:
            self.through_triton(grid, args)
        else:
            run, get_stream, function, metadata = compiled
            run(
                *grid,
                *_PAD[len(grid)],
                get_stream(key[0]),
                function,
                metadata,
                None,  # launch metadata
                None,  # launch enter hook
                None,  # launch exit hook
                *raw,
                *self._constant_values,
            )

    def _compile(self, key: tuple[Any, ...], grid: Grid, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Compiles without running, so that the first launch is direct too and the self-check tests that path."""
        if (compiled := self.through_triton(grid, args, warmup=True)) is not None:
            get_stream = getattr(torch._C, f"_{settings.device_kind()}_getCurrentRawStream")
            self._compiled[key] = compiled.run, get_stream, compiled.function, compiled.packed_metadata
        return self._compiled.get(key)

    def through_triton(self, grid: Grid, args: tuple[Any, ...], warmup: bool = False) -> Any:
        """Launches through Triton, or only compiles if `warmup`. Returns the binary, or None under the interpreter."""
        kind = settings.device_kind()
        options = {name: value for name, value in self.options.items() if kind == "xpu" or name in _OPTIONS}
        if kind == "cuda":
            triton.set_allocator(_descriptor_memory)
        return self.kernel.jit.run(*args, grid=grid, warmup=warmup, **self.constants, **options)


def _key(value: Any) -> tuple[Any, ...]:
    """Returns what Triton specialises an argument on. It looks at each member of a tuple."""
    if type(value) is int:
        return int, value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() & 15 == 0
    if isinstance(value, tuple):
        return (tuple(map(_key, value)),)
    return (type(value),)


def _descriptor_memory(size: int, alignment: int, stream: int | None) -> Tensor:
    """Allocates the device memory in which NVIDIA keeps a kernel's tensor descriptors. Intel needs none."""
    return torch.empty(size, dtype=torch.int8, device="cuda")
