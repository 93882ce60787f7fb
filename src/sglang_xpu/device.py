"""Describes the GPU of this process, and caches the launch plans that depend on it."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from sglang_xpu import driver, hardware, settings

Function = TypeVar("Function", bound=Callable[..., Any])

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    kind: str  # torch's name for it: "xpu" or "cuda"
    family: str  # the GPU family, which selects the kernels' tile sizes: a key of FAMILIES
    name: str
    driver: str  # the driver's version, or CUDA's
    cores: int  # Xe-cores or multiprocessors
    matrix_units: bool  # whether `tl.dot` runs on matrix units (XMX or tensor cores)
    float64: bool

    @property
    def largest_allocation(self) -> int | None:
        """The most bytes in one allocation, or None if there is no limit."""
        # The Arc A-series refuses 4 GiB or more, and torch rounds a size up to a multiple of 2 MiB.
        return (4 << 30) - (2 << 20) if self.family == "dg2" else None

    def as_json(self) -> dict[str, Any]:
        """Returns the device as it appears in the JSON of `doctor`, `verify`, `check` and `bench`."""
        return dict(vars(self))


# A typical card of each GPU family: Arc B-series, Data Center GPU Max, Arc A-series and NVIDIA.
FAMILIES = {
    "bmg": Device("xpu", "bmg", "Arc B580", "", cores=20, matrix_units=True, float64=True),
    "pvc": Device("xpu", "pvc", "Data Center GPU Max 1100", "", cores=56, matrix_units=True, float64=True),
    "dg2": Device("xpu", "dg2", "Arc A770", "", cores=32, matrix_units=False, float64=False),
    "cuda": Device("cuda", "cuda", "H100", "", cores=132, matrix_units=True, float64=True),
}

_assumed: list[Device] = []
_caches: list[Any] = []


def present() -> bool:
    """Returns whether torch sees a GPU of the kind in SGLANG_XPU_DEVICE, by default an XPU."""
    return bool(module().is_available())


def interpreted() -> bool:
    """Returns whether Triton's interpreter runs the kernels. It would take hours over a case of a realistic size."""
    import triton

    return bool(triton.knobs.runtime.interpret)


def runs_interpreted() -> bool:
    """Returns whether the interpreter stands for the current GPU. An assumed GPU is taken to be real."""
    return interpreted() and not _assumed


def module() -> Any:
    """Returns `torch.xpu`, or `torch.cuda` if SGLANG_XPU_DEVICE is cuda."""
    return getattr(torch, settings.device_kind())


def touch() -> None:
    """Runs a trivial op on the device and waits for it."""
    torch.ones(1, device=settings.device_kind()).cpu()


def works() -> bool:
    """Returns whether the device is usable. After a fault such as an illegal memory access, every call fails."""
    try:
        touch()
    except Exception:
        return False
    return True


def avoid_miscompiles() -> None:
    """Sets the Triton variables that this driver needs, unless the user has. Call it before any kernel compiles."""
    if settings.device_kind() == "xpu":
        version = torch.xpu.get_device_properties(torch.xpu.current_device()).driver_version
        for name, value in driver.compiler_variables(version).items():
            os.environ.setdefault(name, value)


def current() -> Device:
    """Returns the GPU of this process. SGLang gives each worker one, before any op runs."""
    return _assumed[-1] if _assumed else _describe(settings.device_kind(), module().current_device())


@contextlib.contextmanager
def assume(device: Device) -> Iterator[None]:
    """Makes `current` return `device`, to compile for a GPU that is not here or to try its tiles on this one."""
    _assumed.append(device)
    replan()
    try:
        yield
    finally:
        _assumed.pop()
        replan()


def planned(function: Function) -> Function:
    """Caches a function's results until `replan`, which follows each change of device, tiles or providers."""
    _caches.append(functools.cache(function))
    return _caches[-1]


def replan() -> None:
    """Clears the cache of every `planned` function."""
    for cache in _caches:
        cache.cache_clear()


@planned
def _describe(kind: str, index: int) -> Device:
    gpu = getattr(torch, kind).get_device_properties(index)
    if kind == "cuda":
        cores = gpu.multi_processor_count
        return Device(kind, "cuda", gpu.name, str(torch.version.cuda), cores, matrix_units=True, float64=True)
    avoid_miscompiles()  # each of our kernels asks for the device before its first launch
    # Triton uses the matrix units of Xe-HPC and of Xe2 onwards, which are the GPUs whose smallest sub-group is 16.
    # Every other GPU, older integrated ones included, takes the Arc A-series' kernels.
    matrix_units = min(gpu.sub_group_sizes) == 16 and _has_matrix_units(gpu)
    family = hardware.series(gpu).family if matrix_units else "dg2"
    return Device(kind, family, gpu.name, gpu.driver_version, gpu.gpu_subslice_count, matrix_units, gpu.has_fp64)


def _has_matrix_units(gpu: Any) -> bool:
    """Asks Triton, which asks OpenCL. torch asks libocloc, and answers no wherever that is not installed."""
    try:
        import triton

        target = triton.runtime.driver.active.get_current_target()
        return bool(target.arch["has_subgroup_matrix_multiply_accumulate"])
    except Exception as error:  # Triton needs a C++ compiler for this, and the torch provider must work without one
        logger.warning("Triton cannot describe %s, so torch is asked about its matrix units: %r", gpu.name, error)
        return bool(gpu.has_subgroup_matrix_multiply_accumulate)
