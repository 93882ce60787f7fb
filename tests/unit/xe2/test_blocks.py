"""2D block messages lay data out as Intel's documents say, and each documented limit is a fault."""

import numpy as np
import pytest

from tests.unit.xe2.listings import execute, program, send
from tools import xe2

ROWS, PITCH = 40, 128


def surface(size):
    """Returns a surface whose elements are not 0, and differ from their neighbours."""
    return (np.arange(ROWS * PITCH // size) % 251 + 1).astype(f"u{size}").reshape(ROWS, -1)


def block(message, memory, shape, x=0, y=0, base=0, width=96, height=36, pitch=PITCH, prefetch=False, **given):
    """`shape` is the number of blocks, and the rows and columns of each. `x` and `y` may be a list for the threads."""
    count, rows, columns = shape
    fields = base, 0, width - 1, height - 1, pitch - 1, x, y, count - 1 << 16 | rows - 1 << 8 | columns - 1
    headers = np.atleast_2d(np.stack(np.broadcast_arrays(*fields), axis=-1)).astype("i4")
    if message.startswith("store"):
        line = send(message, "null", "r10", "r12", lanes=1, registers=(1, 8, 0))
    else:
        line = send(message, "null" if prefetch else "r12", "r10", lanes=1, registers=(1, 0, 0 if prefetch else 30))
    body = "(W) add (1|M0) r10.0<1>:q r10.0<0;1,0>:q r1.1<0;1,0>:q\n" + line
    return execute(body, memory=memory, warps=len(headers), r10=headers, **given)


def element(memory, x, y):
    return int(memory[y, x]) if 0 <= x < 96 // memory.itemsize and 0 <= y < 36 else 0


def expected_registers(memory, shape, x, y, order):
    """Places one element at a time, by the rules of LOAD_BLOCK2D in vISA's LSC_UNTYPED.md."""
    count, rows, columns = shape
    in_dword, in_register = 4 // memory.itemsize, 64 // memory.itemsize
    row_size, row_count = (rows, columns) if order == "t" else (columns, rows)
    row_pitch = 2 ** int(np.ceil(np.log2(row_size)))
    block_pitch = int(np.ceil(row_pitch * row_count / in_register)) * in_register
    registers = [0] * (count * block_pitch)
    for index, row, column in np.ndindex(*shape):
        if order == "t":
            place = column * row_pitch + row
        elif order == "v":
            place = (row - row % in_dword) * row_pitch + column * in_dword + row % in_dword
        else:
            place = row * row_pitch + column
        registers[index * block_pitch + place] = element(memory, x + index * columns + column, y + row)
    return registers


@pytest.mark.parametrize(
    "places", [[(4, 2), (8, 3)], [(4, 33), (0, -3)], [(-4, 0), (20, 1), (88, 30), (200, 0)]], ids=str
)
@pytest.mark.parametrize(
    ("size", "order", "shape"),
    [
        (1, "", (2, 8, 32)),
        (1, "", (4, 3, 12)),
        (2, "", (2, 16, 16)),
        (2, "", (2, 1, 16)),
        (4, "", (1, 8, 16)),
        (4, "", (2, 4, 8)),
        (1, "v", (2, 32, 16)),
        (2, "v", (2, 16, 16)),
        (2, "v", (1, 4, 6)),
        (4, "t", (1, 16, 8)),
        (4, "t", (1, 12, 3)),
        (8, "t", (1, 8, 4)),
    ],
    ids=str,
)
def test_a_load_inside_and_across_each_edge(size, order, shape, places):
    memory, (xs, ys) = surface(size), zip(*places, strict=True)
    result = block(f"load_block2d.ugm.d{8 * size}{order}.a64", memory, shape, xs, ys, r12=np.full(1920, 9, "u1"))
    for thread, (x, y) in enumerate(places):
        expected = expected_registers(memory, shape, x, y, order)
        assert result.get(12, memory.dtype, len(expected))[thread].tolist() == expected


def test_the_examples_of_the_spirv_extension():
    """SPV_INTEL_2d_block_io, "Mapping Block Data to Invocations". An element here is 0xRC, for its row and column."""
    grid = 16 * np.arange(ROWS)[:, None] + np.arange(PITCH)
    transposed = block("load_block2d.ugm.d32t.a64", grid[:, :32].astype("u4"), (1, 4, 2))
    assert transposed.get(12, "u4", 8) == [0x00, 0x10, 0x20, 0x30, 0x01, 0x11, 0x21, 0x31]
    words = block("load_block2d.ugm.d16v.a64", grid[:, :64].astype("u2"), (1, 2, 4))
    assert words.get(12, "u4", 4) == [0x0010_0000, 0x0011_0001, 0x0012_0002, 0x0013_0003]
    octets = block("load_block2d.ugm.d8v.a64", grid.astype("u1"), (1, 4, 4))
    assert octets.get(12, "u4", 4) == [0x30201000, 0x31211101, 0x32221202, 0x33231303]


def test_a_length_of_31_registers_stands_for_32():
    kernel = program(send("load_block2d.ugm.d16.a64", "r12", "r10", lanes=1, registers=(1, 0, 31))).launch.kernel
    assert max(each.message.result_registers for each in kernel.code if each.message) == 32


def test_the_offsets_of_the_instruction_are_in_elements():
    memory = surface(2)
    result = block("load_block2d.ugm.d16.a64.flat[A+(0x10,-0x2)]", memory, (1, 1, 16), x=2, y=5)
    assert result.get(12, "u2") == memory[3, 18:34].tolist()


@pytest.mark.parametrize(("x", "y", "columns"), [(2, 1, 16), (40, 32, 16), (-2, -1, 12), (48, 0, 16)])
def test_a_store_writes_only_inside_the_surface(x, y, columns):
    memory, tile = surface(2), np.arange(1000, 1128, dtype="u2").reshape(8, 16)
    expected = memory.copy()
    for row, column in np.ndindex(8, columns):
        if element(memory, x + column, y + row):
            expected[y + row, x + column] = tile[row, column]
    block("store_block2d.ugm.d16.a64", memory, (1, 8, columns), x, y, r12=tile.ravel())
    assert (memory == expected).all()


@pytest.mark.parametrize("kind", ["load", "prefetch", "store"])
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"base": 32}, "base must be aligned to 64 bytes"),
        ({"width": 60}, "width must be 64 to 2"),
        ({"width": 2**24 + 16, "pitch": 2**25}, "width must be 64 to 2"),
        ({"width": 66}, "width must be a multiple of 4"),
        ({"height": 0}, "height must be 1 to 2"),
        ({"height": 2**24 + 1}, "height must be 1 to 2"),
        ({"pitch": 80}, "pitch must be at least its width"),
        ({"pitch": 104}, "pitch must be a multiple of 16"),
        ({"x": [0, 1]}, "x must be a multiple of 4 bytes"),
    ],
)
def test_a_surface_beyond_the_limits(kind, fields, complaint):
    message = f"{'store' if kind == 'store' else 'load'}_block2d.ugm.d16.a64"
    with pytest.raises(xe2.Fault, match=complaint):
        block(message, surface(2), (1, 8, 16), prefetch=kind == "prefetch", **fields)


@pytest.mark.parametrize(
    ("message", "shape", "complaint"),
    [
        ("load d8", (1, 8, 6), "multiple of 4 bytes"),
        ("load d16", (4, 8, 16), "64 bytes wide"),
        ("load d16", (1, 33, 2), "32 rows"),
        ("load d8", (3, 8, 16), "1, 2 or 4 blocks"),
        ("load d32", (4, 8, 4), "2 blocks of 32-bit elements"),
        ("store d16", (1, 16, 16), "at most 8 rows"),
        ("store d16", (2, 8, 16), "one block"),
        ("store d32t", (1, 8, 8), "cannot be transposed or VNNI"),
        ("store d16v", (1, 8, 16), "cannot be transposed or VNNI"),
        ("load d32tv", (1, 8, 8), "cannot be VNNI"),
        ("load d16t", (1, 16, 16), "32-bit or 64-bit elements"),
        ("load d32t", (2, 16, 8), "one block"),
        ("load d32t", (1, 16, 16), "32 bytes wide"),
        ("load d64t", (1, 16, 4), "has 8 rows"),
        ("load d32v", (1, 8, 16), "8-bit or 16-bit elements"),
        ("load d8v", (1, 8, 32), "16 elements wide"),
        ("load d8v", (1, 2, 16), "at least 4 bytes in each column"),
    ],
)
def test_a_shape_beyond_the_limits(message, shape, complaint):
    with pytest.raises(xe2.Fault, match=complaint):
        block(message.replace(" ", "_block2d.ugm.") + ".a64", surface(2), shape)


def test_a_surface_may_overrun_its_buffer_only_where_nothing_is_loaded():
    memory, message = surface(2), "load_block2d.ugm.d16.a64"
    assert block(message, memory, (1, 8, 16), y=32, height=99).get(12, "u2") == memory[32, :16].tolist()
    block(message, memory, (1, 8, 16), y=33, height=99, prefetch=True)
    with pytest.raises(xe2.Fault, match="outside the 5120 bytes of memory"):
        block(message, memory, (1, 8, 16), y=33, height=99)
