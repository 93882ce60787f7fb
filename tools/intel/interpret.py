"""Runs launches as Battlemage machine code, in the interpreter of tools/xe2, in place on CPU tensors."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sglang_xpu import device
from tools import xe2
from tools.intel import cache, compiler, launches, source
from tools.intel.launches import Launch

_SCALARS = {"i1": "i1", "u1": "u1", "i32": "i4", "u32": "u4", "i64": "i8", "u64": "u8", "fp32": "f4"}  # To NumPy's.


def prepare(launch: Launch) -> xe2.Launch:
    """Returns the launch for the interpreter, which shares the memory of its tensors."""
    arguments = [_argument(kind, value) for kind, value in launch.arguments]
    kernel = _kernel(launch.binary, launch.spirv.entry)
    return xe2.Launch(kernel, launch.grid, launch.spirv.warps, arguments, launch.spirv.shared_bytes)


@contextlib.contextmanager
def running(gpu: device.Device = device.FAMILIES["bmg"]) -> Iterator[None]:
    """Plans each op for `gpu`, and runs its launches.

    The interpreter knows only Battlemage, so another family's SPIR-V is compiled to Battlemage's machine code.
    """
    with launches.building(lambda launch: run(dataclasses.replace(launch, chip="bmg")), gpu):
        yield


def run(launch: Launch) -> None:
    """Runs a launch, or takes its results from the cache if this interpreter has run that binary on these inputs."""
    storages, inputs = _inputs(launch)
    before = [storage.copy() for storage in storages]

    def make(folder: Path) -> None:
        try:
            xe2.run(prepare(launch))
        except xe2.Error as error:
            raise type(error)(f"{error}\n    The listing is in {launch.binary.folder}") from error
        # Only the bits that changed are kept, because a launch often writes a small part of a large pool.
        changes = {str(index): old ^ new for index, (old, new) in enumerate(zip(before, storages, strict=True))}
        np.savez_compressed(folder / "kernel.npz", **{index: bits for index, bits in changes.items() if bits.any()})

    setup = launch.binary.digest, launch.grid, launch.spirv.warps, launch.spirv.shared_bytes
    kept = cache.folder_for("interpreted", (_interpreter_digest(), setup, inputs), make)
    with np.load(kept / "kernel.npz") as changes:
        for index, bits in changes.items():
            storages[int(index)][:] = before[int(index)] ^ bits


def _inputs(launch: Launch) -> tuple[list[np.ndarray], list[Any]]:
    """Returns the launch's distinct storages, and a record of its inputs that does not depend on their addresses."""
    storages: dict[int, np.ndarray] = {}
    record: list[Any] = []
    for kind, value in launch.arguments:
        if kind.startswith("*"):
            address = value.untyped_storage().data_ptr()
            storages.setdefault(address, _bytes_of(value))
            record.append((kind, list(storages).index(address), value.storage_offset()))
        else:
            record.append((kind, value))
    return list(storages.values()), record + [hashlib.sha256(storage).hexdigest() for storage in storages.values()]


def _argument(kind: str, value: Any) -> xe2.Pointer | np.generic | None:
    if not kind.startswith("*"):
        return np.dtype(_SCALARS[kind]).type(value)
    storage = _bytes_of(value)
    return xe2.Pointer(storage, value.storage_offset() * value.itemsize) if len(storage) else None


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


@functools.lru_cache(maxsize=32)
def _kernel(binary: compiler.Binary, entry: str) -> xe2.Kernel:
    return xe2.Kernel(binary.listing, binary.ze_info, entry, binary.constants)


@functools.cache
def _interpreter_digest() -> str:
    return source.digest([Path(__file__), *Path(xe2.__file__).parent.rglob("*.py")]) + np.__version__
