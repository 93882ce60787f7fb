"""Counts what one launch does, by running a sample of its work-groups in the interpreter at the real sizes."""

import dataclasses
import functools
import hashlib
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tools import xe2
from tools.cost import hardware, instructions, latency, operands, sampling
from tools.cost.instructions import Tally
from tools.cost.sampling import Stratum
from tools.intel import cache, interpret, source
from tools.intel.launches import Launch
from tools.xe2 import dataflow

HOT = 0.1  # A loop is hot if it runs this share of the launch's instructions, without the loops inside it.
# A buffer is partly read if the groups read less than this share of it, and such reads are negligible below this share.
PARTLY_READ, NEGLIGIBLE = 0.9, 0.02

_COUNTING_MODULES = ("hardware", "instructions", "latency", "profiles", "sampling")


@dataclass(frozen=True)
class Loop:
    label: str  # in the listing
    share: float  # of the launch's instructions
    trips: float  # of the mean busy thread
    trip: Tally  # of one trip of one thread, without the loops inside it


@dataclass(frozen=True)
class Profile:
    """A launch's counts, which are the same on every card of a GPU family."""

    listing: Path
    groups: int
    busy_groups: int  # those that do not exit almost at once
    warps: int
    simd: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tally: Tally  # of all threads
    hot_loops: list[Loop]
    moved_bytes: float  # to and from memory
    # The cycles that a group would take with a core to itself: the sum over all groups, and those of the longest.
    total_latency: float
    longest_latency: float
    written_arguments: list[int]  # the positions of the pointers that the kernel writes through


def of(launch: Launch) -> Profile:
    """Returns a launch's profile, which is cached by its binary and its arguments. Its tensors stay as they are."""

    def make(folder: Path) -> None:
        (folder / "kernel.pickle").write_bytes(pickle.dumps(_profile(launch)))

    setup = launch.gpu_family, launch.grid, launch.spirv.warps, launch.spirv.shared_bytes
    key = _code_digest(), launch.binary.digest, setup, list(_arguments_key(launch))
    return pickle.loads((cache.folder_for("counted", key, make) / "kernel.pickle").read_bytes())


@functools.cache
def _code_digest() -> str:
    ours = [Path(__file__).with_name(f"{name}.py") for name in _COUNTING_MODULES]
    return source.digest([*ours, *Path(xe2.__file__).parent.glob("*.py")])


def _arguments_key(launch: Launch) -> Iterator[Any]:
    """Describes each argument: which storage it points into, and what that holds unless it is a large, blank one."""
    addresses = []
    for (kind, value), argument in zip(launch.arguments, interpret.prepare(launch).arguments, strict=True):
        if not isinstance(argument, xe2.Pointer):
            yield kind, argument
            continue
        storage = argument.storage
        addresses.append(storage.ctypes.data)
        contents = len(storage) if operands.is_blank(value) else hashlib.sha256(storage).hexdigest()
        yield kind, addresses.index(addresses[-1]), value.storage_offset(), contents


def _profile(launch: Launch) -> Profile:
    prepared, total = _on_copies(launch), math.prod(launch.grid)
    kernel = prepared.kernel
    surveyed, lengths, strata = _survey(launch)
    samples = [xe2.count(prepared, surveyed[stratum.sample], values=False) for stratum in strata]
    scales = [stratum.scale * total / len(surveyed) for stratum in strata]
    scaled = list(zip(samples, scales, strict=True))
    runs = sum(scale * counts.runs for counts, scale in scaled)
    accesses = sum(scale * (counts.lines + counts.bank_rounds) for counts, scale in scaled)

    sizes = np.array([len(buffer.storage) for buffer in samples[0].buffers])
    read = sum(scale * _bytes_by_buffer(counts.read, len(sizes)) for counts, scale in scaled)
    written = sum(scale * _bytes_by_buffer(counts.written, len(sizes)) for counts, scale in scaled)
    uncached = (sizes > hardware.CACHED_BYTES) & (read < hardware.CACHED_REREADS * sizes)

    # Memory sees each line that a group reads or writes, but no more than the whole of a buffer in either direction.
    # That cap cannot tell which groups share a line if they read only a part of a buffer, such as some experts.
    fetched = np.minimum(read, sizes)
    if fetched[read < PARTLY_READ * sizes].sum() > NEGLIGIBLE * fetched.sum():
        fetched = np.minimum(read * _distinct_share(prepared, surveyed[strata[0].sample]), sizes)

    # Every thread is taken to need as many cycles for an instruction as the one that was traced.
    traced = latency.cycles_alone(kernel, launch.gpu_family, samples[0], np.flatnonzero(uncached).tolist())
    cycles_each, warps = traced / len(samples[0].trace), launch.spirv.warps
    busy_groups = round(sum(stratum.groups for stratum in strata if stratum.busy) * total / len(surveyed))
    return Profile(
        listing=launch.binary.folder / "kernel.asm",
        groups=total,
        busy_groups=busy_groups,
        warps=warps,
        simd=kernel.simd,
        registers=kernel.registers,
        spilled_bytes=kernel.spilled_bytes,
        shared_bytes=launch.spirv.shared_bytes + kernel.static_shared_bytes,
        tally=instructions.tally(kernel, launch.gpu_family, range(len(kernel.code)), runs, accesses),
        hot_loops=list(_hot_loops(kernel, launch.gpu_family, runs, accesses, busy_groups * warps)),
        moved_bytes=float(fetched.sum() + np.minimum(written, sizes).sum()),
        total_latency=float(cycles_each * runs.sum() / warps),
        longest_latency=float(cycles_each * lengths.max()),
        written_arguments=_written_arguments(prepared, samples[0].buffers, written),
    )


def _survey(launch: Launch) -> tuple[np.ndarray, np.ndarray, list[Stratum]]:
    """Returns the IDs of some groups that are spread over the grid, their lengths, and their strata."""
    prepared, total = _on_copies(launch), math.prod(launch.grid)
    # A group that reads an atomic counter does what the groups before it left to do, so all of them must run.
    messages = (instruction.message for instruction in prepared.kernel.code if instruction.message)
    takes_turns = any(each.operation.startswith("atomic") and each.space == "global" for each in messages)
    positions = sampling.spread(total, total if takes_turns else _survey_size(prepared))
    groups = _ids(positions, prepared)
    lengths = xe2.lengths(prepared, groups) / prepared.warps
    if takes_turns:
        return groups, lengths, [Stratum(positions, scale=1.0, groups=total, busy=True)]
    return groups, lengths, sampling.strata(lengths, prepared.warps)


def _survey_size(launch: xe2.Launch) -> int:
    """Returns how many groups to survey. If a branch depends on a matmul's result, each costs as much as a full run."""
    is_slow = any(launch.kernel.code[at].opcode == "dpas" for at in dataflow.needed(launch.kernel, for_addresses=False))
    return (sampling.SLOW_SURVEY if is_slow else sampling.SURVEY).groups(launch.warps)


def _on_copies(launch: Launch) -> xe2.Launch:
    """Prepares a launch on copies of its small tensors, so that a sample leaves them as a cached profile does."""
    prepared, copies = interpret.prepare(launch), {}

    def copied(argument: Any, value: Any) -> Any:
        if not isinstance(argument, xe2.Pointer) or operands.is_blank(value):
            return argument
        storage = copies.setdefault(argument.storage.ctypes.data, argument.storage.copy())
        return dataclasses.replace(argument, storage=storage)

    values = [value for _, value in launch.arguments]
    return dataclasses.replace(prepared, arguments=list(map(copied, prepared.arguments, values)))


def _distinct_share(launch: xe2.Launch, sample: np.ndarray) -> np.ndarray:
    """Returns, for each buffer, the distinct lines over all the lines that a wave of consecutive groups reads."""
    wave = max(hardware.WAVE_THREADS // launch.warps, 1)
    first = np.ravel_multi_index(sample[len(sample) // 2], launch.grid, order="F") // wave * wave
    counts = xe2.count(launch, _ids(np.arange(first, min(first + wave, math.prod(launch.grid))), launch), values=False)
    separately = _bytes_by_buffer(counts.read, len(counts.buffers))
    together = _bytes_by_buffer([np.unique(np.concatenate(counts.read))], len(counts.buffers))
    return np.where(separately > 0, together / np.maximum(separately, 1), 1)


def _ids(positions: np.ndarray, launch: xe2.Launch) -> np.ndarray:
    """Returns the x, y and z of the groups at these places in the order of their launch."""
    return np.stack(np.unravel_index(positions, launch.grid, order="F"), axis=1)


def _bytes_by_buffer(lines_by_group: list[np.ndarray], buffers: int) -> np.ndarray:
    owners = xe2.buffer_of(np.concatenate(lines_by_group))
    owners = owners[(owners >= 0) & (owners < buffers)]  # A prefetch may have any address.
    return np.bincount(owners, minlength=buffers) * hardware.LINE_BYTES


def _written_arguments(launch: xe2.Launch, buffers: list[xe2.Pointer], written: np.ndarray) -> list[int]:
    addresses = {buffers[index].storage.ctypes.data for index in np.flatnonzero(written)}
    return [
        position
        for position, argument in enumerate(launch.arguments)
        if isinstance(argument, xe2.Pointer) and argument.storage.ctypes.data in addresses
    ]


def _hot_loops(
    kernel: xe2.Kernel, family: str, runs: np.ndarray, accesses: np.ndarray, busy_threads: int
) -> Iterator[Loop]:
    bodies: dict[str, range] = {}
    for at, instruction in enumerate(kernel.code):
        if instruction.opcode in ("jmpi", "goto") and (start := kernel.labels[instruction.operands[-1]]) <= at:
            bodies[instruction.operands[-1]] = range(start, at + 1)
    for label, body in bodies.items():
        inner = (other for other in bodies.values() if other != body and other[0] in body and other[-1] in body)
        own = sorted(set(body).difference(*inner))
        share, trips = runs[own].sum() / runs.sum(), max(runs[body[0]], runs[body[-1]])
        if share >= HOT and trips:
            trip = instructions.tally(kernel, family, own, runs / trips, accesses / trips)
            yield Loop(label, float(share), float(trips / busy_threads), trip)
