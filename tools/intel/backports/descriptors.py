"""Lowers tensor descriptors to block pointers, as Intel's 3.6 does. It works on the IR after inlining and CSE."""

import re

from backports import ttir
from backports.ttir import Operation

MAKE, LOAD, STORE = "tt.make_tensor_descriptor", "tt.experimental_descriptor_load", "tt.experimental_descriptor_store"
BLOCK_IO = "triton_intel_gpu.block_io"  # Only a load with this attribute can become a 2D block load.


def lower(text: str, has_block_io: bool) -> str:
    """Returns the IR with a block pointer for each load and store through a descriptor."""
    operations = ttir.parse(text)
    for index, access in enumerate(operations):
        if access.name in (LOAD, STORE):
            _lower_access(access, f"%block{index}", has_block_io)
    return "\n".join(operation.text for operation in operations if operation.name != MAKE)


def _lower_access(access: Operation, pointer: str, has_block_io: bool) -> None:
    descriptor = access.operands[0]
    if descriptor.name != MAKE:
        raise NotImplementedError("This rig cannot follow a descriptor out of a run-time `if`, or round a loop.")
    base = re.search(rf"{MAKE} (\S+),", descriptor.text)[1]
    shape, strides = (part.split(", ") for part in re.findall(r"\[(.*?)\]", descriptor.text))
    offsets = re.search(r"\[(.*?)\]", access.text)[1].split(", ")
    *block, element = re.search(r"tensordesc<tensor<(.*?)>", access.text)[1].split("x")
    axes = [str(axis) for axis in range(len(block))]
    order = axes[::-1]

    is_block_load = has_block_io and access.name == LOAD and _suits_block_io(descriptor, access, element)
    transpose = _foldable_transpose(access) if is_block_load else None
    result = access.result
    if transpose:
        shape, strides, offsets, block, order = (part[::-1] for part in (shape, strides, offsets, block, order))
        # The load stays where it is, which may be outside the region that defines the transpose's name.
        result = f"{pointer}_transposed"
        (user,) = transpose.users
        user.text = re.sub(rf"{transpose.result}(?![\w$.-])", result, user.text)
        transpose.text = ""

    tile = f"tensor<{'x'.join(block)}x{element}>"
    sizes = [f"{pointer}_size{axis}" for axis in axes]
    lines = [f"{wide} = arith.extsi {size} : i32 to i64" for wide, size in zip(sizes, shape, strict=True)]
    lines.append(
        f"{pointer} = tt.make_tensor_ptr {base}, [{', '.join(sizes)}], [{', '.join(strides)}], [{', '.join(offsets)}]"
        f" {{order = array<i32: {', '.join(order)}>}} : <{tile}>"
    )
    attributes = f"boundaryCheck = array<i32: {', '.join(axes)}>"
    if is_block_load:
        attributes += f', {BLOCK_IO} = "{"column_major" if transpose else "row_major"}"'
    if access.name == LOAD:
        lines.append(f"{result} = tt.load {pointer} {{{attributes}, padding = 1 : i32}} : !tt.ptr<{tile}>")
    else:
        value = re.search(r"\], (\S+)", access.text)[1]
        lines.append(f"tt.store {pointer}, {value} {{{attributes}}} : !tt.ptr<{tile}>")
    access.text = "\n".join(lines)


def _suits_block_io(descriptor: Operation, load: Operation, element: str) -> bool:
    """Returns whether the pitch is provably a multiple of 16 bytes, and the width and the column are aligned too."""
    if len(load.operands) != 3:
        return False
    bits = int(re.search(r"\d+", element)[0])
    _, _, width, pitch, _ = descriptor.operands
    column = load.operands[2]
    unit = max(32 // bits, 2)
    return ttir.is_divisible(pitch, 128 // bits) and all(ttir.is_divisible(part, unit) for part in (width, column))


def _foldable_transpose(load: Operation) -> Operation | None:
    """Returns the `.T` that 3.8 folds into this load: its only use, which leads to a `tl.dot` through single uses."""
    if len(load.users) != 1 or load.users[0].name != "tt.trans" or load.users[0].is_within("scf.while"):
        return None
    step = transpose = load.users[0]
    while step.name != "tt.dot":
        if len(step.users) != 1:
            return None
        step = step.users[0]
    return transpose
