"""A launch, and what the driver and the hardware give each of its threads before the first instruction.

The layout of the arguments comes from `.ze_info`. Their first bytes arrive in r1, and the kernel loads the others
itself, from a buffer that holds the rest of the arguments and then the local IDs of each thread of a group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tools.xe2.errors import Error, Fault, Unsupported
from tools.xe2.kernel import Kernel
from tools.xe2.memory import GlobalMemory, Pointer
from tools.xe2.registers import REGISTER_BYTES, Registers, poisoned

Group = tuple[int, int, int]
MAX_SHARED_BYTES = 128 << 10
MAX_GROUP_LANES = 1024


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    warps: int
    arguments: Sequence[Pointer | np.generic | None]  # None is a null pointer. Shared memory is not an argument.
    shared_bytes: int = 0

    @property
    def full_grid(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]


class Payload:
    def __init__(self, launch: Launch, memory: GlobalMemory) -> None:
        self._launch, self._memory, kernel = launch, memory, launch.kernel
        self.shared_bytes = kernel.static_shared_bytes + launch.shared_bytes
        if self.shared_bytes > MAX_SHARED_BYTES:
            raise Fault(f"a group may have {MAX_SHARED_BYTES} bytes of shared memory, not {self.shared_bytes}")
        # An Xe core holds 64 threads, or half as many with 256 registers.
        most_warps = min(MAX_GROUP_LANES // kernel.simd, 64 if kernel.registers <= 128 else 32)
        if launch.warps > most_warps:
            raise Fault(f"a group of this kernel may have {most_warps} threads, not {launch.warps}")

        inline = kernel.inline_payload_bytes
        end = max([inline, *(argument["offset"] + argument["size"] for argument in kernel.payload_arguments)])
        arguments = poisoned(_round_up(end, 32))
        for argument in kernel.payload_arguments:
            arguments[argument["offset"] :][: argument["size"]] = self._value(argument)
        self._inline = arguments[:inline]
        # The kernel loads whole registers, so its last load may reach past the end.
        self.buffer = np.concatenate([arguments[inline:], self._local_ids().ravel(), poisoned(REGISTER_BYTES)])

    def start(self, registers: Registers, groups: Sequence[Group]) -> None:
        """Fills r0, the thread's header, and r1."""
        warps = self._launch.warps
        header, first_arguments = registers.block(0, 2)[:, : len(groups) * warps]
        header[...] = 0
        header.view("u4")[:, [1, 6, 7]] = np.repeat(groups, warps, axis=0)
        header[:, 8] = np.tile(np.arange(warps), len(groups))
        header[:, 11] = warps
        first_arguments[:, : len(self._inline)] = self._inline

    def _value(self, argument: dict) -> np.ndarray:
        launch, kind = self._launch, argument["arg_type"]
        local_size = np.array([launch.warps * launch.kernel.simd, 1, 1], "u4")
        vectors = {
            "group_count": np.array(launch.full_grid, "u4"),
            "local_size": local_size,
            "enqueued_local_size": local_size,
            "global_size": np.array(launch.full_grid, "u4") * local_size,
            "global_id_offset": np.zeros(3, "u4"),
        }
        if kind in vectors:
            return vectors[kind].view("u1")[: argument["size"]]
        if kind == "const_base":
            constants = Pointer(np.frombuffer(bytearray(launch.kernel.constants), "u1"), name="the kernel's constants")
            return _bytes_of(np.uint64(self._memory.address_of(constants)))
        if kind == "arg_bypointer" and argument["addrmode"] == "slm":  # It follows the kernel's own shared memory.
            return _bytes_of(np.uint64(launch.kernel.static_shared_bytes))[: argument["size"]]
        if kind == "arg_byvalue" or (kind == "arg_bypointer" and argument["addrmode"] == "stateless"):
            return self._given(argument["arg_index"], argument["size"], is_pointer=kind == "arg_bypointer")
        raise Unsupported(f"unknown payload argument {argument}")

    def _given(self, index: int, size: int, is_pointer: bool) -> np.ndarray:
        if index >= len(self._launch.arguments):
            raise Error(f"the launch lacks argument {index}")
        value = self._launch.arguments[index]
        if is_pointer and value is None:
            return _bytes_of(np.uint64(0))
        if is_pointer and isinstance(value, Pointer):
            return _bytes_of(np.uint64(self._memory.address_of(value)))
        if not is_pointer and isinstance(value, np.generic) and value.nbytes == size:
            return _bytes_of(value)
        wanted = "a Pointer" if is_pointer else f"a NumPy scalar of {size} bytes"
        raise Error(f"argument {index} must be {wanted}, not {value!r}")

    def _local_ids(self) -> np.ndarray:
        """Returns each thread's part of the buffer: a register of 16-bit IDs for each of x, y and z that it uses."""
        warps, simd = self._launch.warps, self._launch.kernel.simd
        size = 0
        for argument in self._launch.kernel.per_thread_arguments:
            if argument["arg_type"] != "local_id" or argument["offset"]:
                raise Unsupported(f"unknown payload argument {argument}")
            size = _round_up(argument["size"], REGISTER_BYTES)
        ids = np.zeros((warps, size // 2), "u2")
        if size:
            ids[:, :simd] = np.arange(warps * simd).reshape(warps, simd)
        return ids.view("u1")


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _bytes_of(value: np.generic) -> np.ndarray:
    return np.frombuffer(value.tobytes(), "u1")
