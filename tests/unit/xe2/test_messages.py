"""Gathers, scatters and atomics follow vISA's LSC_UNTYPED.md, and a bad address is a fault."""

import numpy as np
import pytest

from tests.unit.xe2.listings import execute, offsets_from, send
from tools import xe2

LANES = np.arange(16, dtype="i4")
ODD_LANES = "(W) mov (1|M0) f0.0<1>:uw 0xAAAA:uw\n"


def load(message, memory, offsets, result_registers=1, prefix="", lanes=16, **given):
    line = send(message, "r20", "r40", lanes=lanes, registers=(2, 0, result_registers), prefix=prefix)
    return execute(ODD_LANES + offsets_from(1) + line, memory=memory, r10=np.array(offsets, "i4"), **given)


def test_each_element_of_a_vector_has_its_own_register():
    result = load("load.ugm.d32x3.a64.ca.cc.flat[A-0x4]", np.arange(200, dtype="i4"), 40 * LANES + 4, 3)
    assert result.get(20, "i4", 48) == [10 * lane + element for element in range(3) for lane in range(16)]


def test_64_bit_elements_take_two_registers():
    result = load("load.ugm.d64x2.a64", np.arange(32) << 40, 16 * LANES, 4)
    assert result.get(20, "i8", 32) == [2 * lane + element << 40 for element in range(2) for lane in range(16)]


@pytest.mark.parametrize(("message", "dtype"), [("load.ugm.d8u32.a64", "u1"), ("load.ugm.d16u32.a64", "u2")])
def test_a_small_element_is_extended_with_zeros(message, dtype):
    memory = ~np.arange(16, dtype=dtype)
    assert load(message, memory, memory.itemsize * LANES, r20=~LANES).get(20, "u4") == memory.tolist()


def test_a_transposed_vector_lies_along_the_registers():
    result = load("load.ugm.d32x32t.a64", np.arange(40, dtype="i4"), [12], 2, lanes=1)
    assert result.get(20, "i4", 32) == list(range(3, 35))


def test_a_disabled_lane_keeps_its_register_and_may_have_any_address():
    offsets = np.where(LANES % 2, 4 * LANES, -(2**30))
    result = load("load.ugm.d32.a64", LANES + 100, offsets, prefix="(f0.0)", r20=-LANES)
    assert result.get(20, "i4") == [lane + 100 if lane % 2 else -lane for lane in range(16)]


def test_the_lanes_of_one_message_may_reach_two_buffers():
    body = ODD_LANES + offsets_from(1) + "(f0.0) " + offsets_from(2) + send("load.ugm.d32.a64", "r20", "r40")
    result = execute(body, memory=LANES + 100, other=LANES + 200, r10=4 * LANES)
    assert result.get(20, "i4") == [lane + (200 if lane % 2 else 100) for lane in range(16)]


@pytest.mark.parametrize(
    ("message", "dtype", "expected"),
    [
        ("store.ugm.d32x2.a64", "i4", [0, 0, 0x101, 0x111, 0, 0, 0x103, 0x113]),
        ("store.ugm.d8u32.a64", "u1", [0] * 8 + [1] + [0] * 15 + [3, 0]),
    ],
)
def test_a_store_writes_only_its_enabled_lanes(message, dtype, expected):
    memory = np.zeros(128, dtype)
    line = send(message, "null", "r40", "r20", registers=(2, 2, 0), prefix="(f0.0)")
    execute(ODD_LANES + offsets_from(1) + line, memory=memory, r10=8 * LANES, r20=np.arange(0x100, 0x120, dtype="i4"))
    assert memory[: len(expected)].tolist() == expected


@pytest.mark.parametrize(
    ("message", "offset", "complaint"),
    [
        ("load.ugm.d32.a64", 64, "4 bytes at offset 64 are outside the 64 bytes of memory"),
        ("load.ugm.d32.a64", 61, "4 bytes at offset 61 are outside"),
        ("load.ugm.d32.a64", -4, "at offset -4 are outside"),
        ("load.ugm.d32x2.a64", 60, "8 bytes at offset 60 are outside"),
        ("load.ugm.d32x2.a64", 2, "not aligned to 4 bytes"),
        ("load.ugm.d64.a64", 4, "not aligned to 8 bytes"),
        ("store.ugm.d16u32.a64", 64, "2 bytes at offset 64 are outside"),
        ("store.ugm.d32x2.a64", 2, "not aligned to 4 bytes"),
        ("atomic_iadd.ugm.d32.a64", 64, "are outside"),
        ("atomic_iadd.ugm.d32.a64", 2, "not aligned to 4 bytes"),
    ],
)
def test_one_bad_lane_is_a_fault(message, offset, complaint):
    body = offsets_from(1) + send(message, "r20", "r40", "r30", registers=(2, 2, 2))
    with pytest.raises(xe2.Fault, match=complaint):
        execute(body, memory=LANES.copy(), r10=np.where(LANES == 9, offset, 0).astype("i4"))


def test_a_single_32_bit_element_needs_no_alignment():
    assert load("load.ugm.d32.a64", np.arange(8, dtype="u2"), [2] * 16).get(20, "u2", 2) == [1, 2]


@pytest.mark.parametrize("addresses", ["r90", "r30"], ids=["never written", "null"])
def test_an_address_in_no_buffer_is_a_fault(addresses):
    with pytest.raises(xe2.Fault, match="is in no argument's storage"):
        execute(send("load.ugm.d32.a64", "r20", addresses))


def test_an_address_that_lacks_its_carry_is_a_fault():
    body = "(W) mov (1|M0) r40.0<1>:q r1.1<0;1,0>:q\n(W) add (1|M0) r40.0<1>:d r40.0<0;1,0>:d 1024:w\n"
    with pytest.raises(xe2.Fault, match="are outside"):
        execute(body + send("load.ugm.d32x1t.a64", "r20", "r40", lanes=1), memory=np.zeros(2048, "u1"))


def test_a_prefetch_may_have_any_address():
    assert execute(send("load.ugm.d32.a64", "null", "r90", registers=(2, 0, 0)), r20=LANES).get(20, "i4")[5] == 5


def test_a_message_with_too_few_registers_is_a_fault():
    with pytest.raises(xe2.Fault, match="needs 4 registers at r20, but has 2"):
        load("load.ugm.d32x4.a64", np.zeros(4, "i4"), LANES * 0, result_registers=2)


def test_shared_memory_starts_as_nan_and_has_the_size_of_the_launch():
    line = send("load.slm.d32.a32", "r20", "r10", registers=(1, 0, 1))
    assert np.isnan(execute(line, shared_bytes=64, r10=4 * LANES).get(20, "f4")).all()
    with pytest.raises(xe2.Fault, match="4 bytes at offset 60 are outside the 62 bytes of shared memory"):
        execute(line, shared_bytes=62, r10=4 * LANES)


def test_each_thread_has_its_own_spill_memory():
    def spill(offset):
        surface = f"d32x16t.a32.ss[a0.2][A-{0x10000 - offset:#x}]"
        body = send(f"store.ugm.{surface}", "null", "r10", "r12", lanes=1, registers=(1, 1, 0))
        body += send(f"load.ugm.{surface}", "r20", "r10", lanes=1, registers=(1, 0, 1))
        return execute(body, warps=2, r10=np.array([0x10000], "i4"), r12=np.stack([LANES, -LANES]))

    assert (spill(64).get(20, "i4") == [LANES, -LANES]).all()
    with pytest.raises(xe2.Fault, match="outside the 128 bytes of spill memory"):
        spill(128)


def test_a_reload_may_end_past_the_spill_memory_but_not_start_there():
    def reload(offset):
        message = f"load.ugm.d32x32t.a32.ss[a0.2][A-{0x10000 - offset:#x}]"
        execute(send(message, "r20", "r10", lanes=1, registers=(1, 0, 2)), r10=np.array([0x10000], "i4"))

    reload(64)
    with pytest.raises(xe2.Fault, match="outside the 128 bytes of spill memory"):
        reload(128)


def test_atomics_at_one_address_each_see_the_one_before():
    memory = np.array([100, 200], "i4")
    body = offsets_from(1) + send("atomic_iadd.ugm.d32.a64", "r20", "r40", "r12", registers=(2, 1, 1))
    result = execute(body, memory=memory, warps=2, r10=LANES % 2 * 4, r12=LANES * 0 + 3)
    assert memory.tolist() == [148, 248]
    assert sorted(result.get(20, "i4").ravel()) == [*range(100, 148, 3), *range(200, 248, 3)]


@pytest.mark.parametrize(
    ("operation", "dtype", "operands", "expected"),
    [
        ("load", "i4", [], 6),
        ("iinc", "i4", [], 7),
        ("idec", "i4", [], 5),
        ("store", "i4", [-3], -3),
        ("isub", "i8", [-3], 9),
        ("smin", "i4", [-3], -3),
        ("smax", "i4", [-3], 6),
        ("umin", "i4", [-3], 6),
        ("umax", "i4", [-3], -3),
        ("and", "i4", [3], 2),
        ("or", "i4", [3], 7),
        ("xor", "i4", [3], 5),
        ("icas", "i4", [6, 9], 9),
        ("icas", "i4", [5, 9], 6),
        ("fadd", "f4", [0.5], 6.5),
        ("fadd", "f2", [0.5], 6.5),
        ("fsub", "f4", [0.5], 5.5),
        ("fmin", "f4", [0.5], 0.5),
        ("fmax", "f4", [0.5], 6),
    ],
)
def test_an_atomic(operation, dtype, operands, expected):
    memory = np.array([6], dtype)
    message = f"atomic_{operation}.ugm.{ {2: 'd16u32', 4: 'd32', 8: 'd64'}[memory.itemsize] }.a64"
    body = offsets_from(1) + send(message, "r20", "r40", "r12", lanes=1, registers=(1, len(operands), 1))
    given = {f"r{12 + index}": np.array([operand], dtype) for index, operand in enumerate(operands)}
    assert execute(body, memory=memory, **given).get(20, dtype, 1) == [6]
    assert memory[0] == expected


@pytest.mark.parametrize(
    "message",
    [
        "load_quad.ugm.d32.xz.a64",
        "load_status.ugm.d32.a64",
        "load.tgm.d32.a32",
        "load.ugm.d32.a32.bti[3]",
        "load.ugm.d16u32h.a64",
        "load.ugm.d16.a64",
        "load.ugm.d32.a64.flat[4*A]",
        "load.ugm.d32x4t.a64",
        "atomic_bfadd.ugm.d16u32.a64",
    ],
)
def test_an_unknown_message_is_an_error(message):
    with pytest.raises(xe2.Unsupported):
        execute(send(message, "r20", "r40", registers=(2, 0, 4)))
