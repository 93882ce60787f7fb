"""2D block loads, stores and prefetches, and their limits.

A message names a *surface* by its base, width, height and pitch, and moves blocks that lie side by side in it. Outside
the surface, a load gives zeros and a store does nothing (SPV_INTEL_2d_block_io, "Out-of-Bounds Behavior"). The layout
in the registers is that of LOAD_BLOCK2D in vISA's instructions/LSC_UNTYPED.md.
"""

import functools
from dataclasses import dataclass

import numpy as np

from tools.xe2.errors import Fault, Unsupported
from tools.xe2.flow import Flow, Step
from tools.xe2.listing import Instruction, Message
from tools.xe2.memory import active
from tools.xe2.messages import operand_block
from tools.xe2.port import Port
from tools.xe2.registers import REGISTER_BYTES, Mask, Registers, assign

_MAX_EXTENT = 1 << 24


@dataclass(frozen=True)
class _Shape:
    width: int  # In elements.
    height: int
    count: int


class _Surfaces:
    """The surface and the position that each thread's header gives, as columns. Sizes are in bytes and rows."""

    def __init__(self, header: np.ndarray, message: Message) -> None:
        words = header.view("i4")[:, 2:7].astype("i8")
        x_offset, y_offset = message.offsets or (0, 0)
        self.base = header.view("i8")[:, :1]
        self.width, self.height, self.pitch = (words[:, :3] + 1).T[:, :, None]  # Each is stored less one.
        self.x, self.y = (words[:, 3:4] + x_offset) * message.element_bytes, words[:, 4:5] + y_offset


def bind(instruction: Instruction, message: Message, registers: Registers, flow: Flow, port: Port) -> Step:
    plain = message.vector == 1 and not message.widened and len(message.offsets) in (0, 2)
    if not plain or message.space != "global" or message.address_bytes != 8 or instruction.size != 1:
        raise Unsupported("unknown form of a 2D block message")
    header = operand_block(instruction.operands[1], 1, message.address_registers, registers)[0]
    enabled = flow.enabled(instruction)

    def step() -> None:
        mask = enabled()
        threads = None if mask is None else mask.reshape(-1, 1)
        shapes = active(header.view("u4")[:, 7:8], threads)
        if not shapes.size:
            return
        if (shapes != shapes[0]).any():
            raise Unsupported("threads give different shapes to one 2D block message")
        shape = _checked_shape(int(shapes[0]), message)
        surfaces = _Surfaces(header, message)
        _check_surfaces(surfaces, threads, message.element_bytes)
        addresses, inside, size = _pieces(surfaces, threads, shape, message.element_bytes)
        if port.only_counts:
            port.count(addresses, inside, size)
        elif message.operation == "load_block2d":
            data = _to_registers(_load(port, addresses, inside, size), shape, message)
            result = operand_block(instruction.operands[0], len(data), message.result_registers, registers)
            assign(result, data, threads)
        elif inside is None or inside.any():
            data = _from_registers(instruction, message, shape, registers).reshape(*addresses.shape, size)
            port.store(addresses, inside, active(data, inside), 1)

    return step


@functools.cache
def _checked_shape(word: int, message: Message) -> _Shape:
    """The limits are those of `check_lsc_block_2d_restrictions` in Intel's ESIMD headers (github.com/intel/llvm).

    cl_intel_subgroup_2d_block_io lists fewer shapes, but Intel's Triton goes beyond that list.
    """
    width, height, count = (word & 0xFF) + 1, (word >> 8 & 0xFF) + 1, (word >> 16) + 1
    size, stores = message.element_bytes, message.operation == "store_block2d"
    rules = {
        "a row must be a multiple of 4 bytes": width * size % 4 == 0,
        "the blocks together may be 64 bytes wide": width * size * count <= 64,
        "a block may have 32 rows": height <= 32,
        "there may be 1, 2 or 4 blocks": count in (1, 2, 4),
    }
    if stores:
        rules["a store has one block of at most 8 rows"] = count == 1 and height <= 8
        rules["a store cannot be transposed or VNNI"] = not (message.transposed or message.vnni)
    elif message.transposed:
        rules["a transposed load cannot be VNNI"] = not message.vnni
        rules["a transposed load has one block of 32-bit or 64-bit elements"] = count == 1 and size >= 4
        rules["a transposed load may be 32 bytes wide"] = width * size <= 32
        rules["a transposed load of 64-bit elements has 8 rows and 1, 2 or 4 columns"] = size < 8 or (
            height == 8 and width != 3
        )
    elif message.vnni:
        rules["a VNNI load has 8-bit or 16-bit elements"] = size <= 2
        rules["a VNNI load may be 16 elements wide"] = width <= 16
        rules["a VNNI load has at least 4 bytes in each column"] = height * size >= 4
    else:
        rules["there may be 2 blocks of 32-bit elements, and 1 of 64-bit ones"] = count * size <= 8
    for rule, holds in rules.items():
        if not holds:
            raise Fault(f"{count} 2D block(s) of {height} rows by {width} elements of {size} bytes: {rule}")
    return _Shape(width, height, count)


def _check_surfaces(surfaces: _Surfaces, threads: Mask, element_bytes: int) -> None:
    """The limits are those of cl_intel_subgroup_2d_block_io, section 6.13.X.6, "Restrictions"."""
    width, height, pitch = surfaces.width, surfaces.height, surfaces.pitch
    broken = {
        "its base must be aligned to 64 bytes": surfaces.base % 64 != 0,
        "its width must be 64 to 2^24 bytes": (width < 64) | (width > _MAX_EXTENT),
        "its width must be a multiple of 4 bytes, and of an element": width % max(element_bytes, 4) != 0,
        "its height must be 1 to 2^24 rows": (height < 1) | (height > _MAX_EXTENT),
        "its pitch must be at least its width": pitch < width,
        "its pitch must be a multiple of 16 bytes": pitch % 16 != 0,
        "the block's x must be a multiple of 4 bytes": surfaces.x % 4 != 0,
    }
    failures = np.concatenate(list(broken.values()), axis=1)
    if threads is not None:
        failures &= threads
    if failures.any():
        thread, rule = np.argwhere(failures)[0]
        base, width, height, pitch, x = (
            int(each[thread, 0]) for each in (surfaces.base, width, height, pitch, surfaces.x)
        )
        raise Fault(
            f"a 2D surface with {base=:#x}, {width=}, {height=} and {pitch=}, at byte {x=}: {list(broken)[rule]}"
        )


def _pieces(surfaces: _Surfaces, threads: Mask, shape: _Shape, element_bytes: int) -> tuple[np.ndarray, Mask, int]:
    """Cuts the blocks into pieces that each lie wholly inside or outside the surface, in the order of memory.

    Returns their addresses as [thread, piece], which of them are inside, and their size.
    """
    row_bytes = shape.width * shape.count * element_bytes
    rows = surfaces.y + np.arange(shape.height)
    addresses = surfaces.base + surfaces.x + rows * surfaces.pitch
    inside = (rows >= 0) & (rows < surfaces.height)
    if threads is not None:
        inside &= threads
    overhanging = (surfaces.x < 0) | (surfaces.x + row_bytes > surfaces.width)
    if not (overhanging & inside).any():
        return addresses, None if inside.all() else inside, row_bytes
    steps = np.arange(0, row_bytes, 4)  # The limits put the surface's edges at multiples of 4 bytes.
    columns = surfaces.x + steps
    inside = inside[:, :, None] & ((columns >= 0) & (columns < surfaces.width))[:, None]
    return (addresses[:, :, None] + steps).reshape(len(rows), -1), inside.reshape(len(rows), -1), 4


def _load(port: Port, addresses: np.ndarray, inside: Mask, size: int) -> np.ndarray:
    if inside is None:
        return port.load(addresses, None, size, 1).reshape(*addresses.shape, size)
    data = np.zeros((*addresses.shape, size), "u1")
    if inside.any():
        data[inside] = port.load(addresses, inside, size, 1)
    return data


def _to_registers(data: np.ndarray, shape: _Shape, message: Message) -> np.ndarray:
    """Arranges the bytes of each thread's rows as [register, thread, byte]."""
    threads = len(data)
    blocks = data.reshape(threads, -1).view(f"u{message.element_bytes}")
    blocks = blocks.reshape(threads, shape.height, shape.count, shape.width).swapaxes(1, 2)
    if message.transposed:
        blocks = blocks.swapaxes(2, 3)
    blocks = _padded(blocks, 3, _next_power_of_2(blocks.shape[3]))
    if message.vnni:  # The rows that share 32 bits of a column become neighbours.
        pack = 4 // message.element_bytes
        blocks = _padded(blocks, 2, pack)
        blocks = np.stack([blocks[:, :, row::pack] for row in range(pack)], axis=-1)
    block_bytes = np.ascontiguousarray(blocks).reshape(threads, shape.count, -1).view("u1")
    return _padded(block_bytes, 2, REGISTER_BYTES).reshape(threads, -1, REGISTER_BYTES).swapaxes(0, 1)


def _from_registers(instruction: Instruction, message: Message, shape: _Shape, registers: Registers) -> np.ndarray:
    """Returns the block that a store writes, as [thread, row, byte]."""
    row_bytes = shape.width * message.element_bytes
    block_bytes = shape.height * _next_power_of_2(row_bytes)
    count = -(-block_bytes // REGISTER_BYTES)
    block = operand_block(instruction.operands[2], count, message.data_registers, registers)
    by_thread = block.swapaxes(0, 1).reshape(registers.threads, -1)[:, :block_bytes]
    return by_thread.reshape(registers.threads, shape.height, -1)[:, :, :row_bytes]


def _padded(values: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """Extends an axis with zeros."""
    missing = -values.shape[axis] % multiple
    if not missing:
        return values
    return np.pad(values, [(0, missing if each == axis else 0) for each in range(values.ndim)])


def _next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
