"""DPAS follows the pseudo-code of vISA's DPAS.md."""

import numpy as np
import pytest

from tests.unit.xe2.listings import execute
from tools import xe2


def stored(values, datatype):
    if datatype == "bf":
        return (values.astype("f4").view("u4") >> 16).astype("u2")
    return values.astype(dict(hf="f2", tf32="f4", f="f4", b="i1", ub="u1", d="i4")[datatype])


def packed(b):
    """Lays out B: each 32-bit lane of a register holds consecutive rows of one column."""
    each = 4 // b.itemsize
    return np.array(
        [b[register * each + row, column] for register in range(8) for column in range(16) for row in range(each)]
    )


@pytest.mark.parametrize("rows", [1, 4, 8])
@pytest.mark.parametrize(
    ("a_type", "b_type", "sum_type", "depth"),
    [
        ("hf", "hf", "f", 16),
        ("bf", "bf", "f", 16),
        ("hf", "hf", "hf", 16),
        ("tf32", "tf32", "f", 8),
        ("b", "b", "d", 32),
        ("ub", "b", "d", 32),
    ],
)
def test_the_product(rows, a_type, b_type, sum_type, depth):
    random = np.random.default_rng(0)
    low, high = {"b": (-128, 128), "ub": (0, 256)}.get(a_type, (-8, 9))
    a, b = random.integers(low, high, (2, rows, depth)), random.integers(-8, 9, (2, depth, 16))
    c = random.integers(-100, 100, (2, rows, 16)) + (2**30 if sum_type == "d" else 0)
    result = execute(
        f"dpas.8x{rows} (16|M0) r30:{sum_type} r22:{sum_type} r10:{b_type} r18.0:{a_type}",
        warps=2,
        r10=np.stack([packed(stored(each, b_type)) for each in b]),
        r18=stored(a, a_type).reshape(2, -1),
        r22=stored(c, sum_type).reshape(2, -1),
    )
    assert (result.get(30, stored(c, sum_type).dtype, rows * 16) == (c + a @ b).reshape(2, -1)).all()


def test_a_may_start_in_the_middle_of_a_register_and_c_may_be_null():
    a = np.arange(32, dtype="f2")
    result = execute("dpas.8x1 (16|M0) r30:f null:f r10:hf r18.16:hf", r10=packed(np.eye(16, dtype="f2")), r18=a)
    assert result.get(30, "f4") == list(range(16, 32))


def test_tf32_has_ten_bits_of_mantissa():
    a, b = np.array([1 + 2**-10 + 2**-12], "f4"), np.ones(128, "f4")
    assert execute("dpas.8x1 (16|M0) r30:f null:f r10:tf32 r18.0:tf32", r10=b, r18=a).get(30, "f4", 1) == [1 + 2**-10]


@pytest.mark.parametrize("operands", ["r30:f null:f r10:hf r18.0:bf", "r30:f null:f r10:b r18.0:b"])
def test_types_that_do_not_go_together(operands):
    with pytest.raises(xe2.Unsupported, match="combination of types"):
        execute(f"dpas.8x8 (16|M0) {operands}")


@pytest.mark.parametrize("operands", ["r30:f null:f r10.16:hf r18.0:hf", "r30:f null:f r10:hf r18.8:hf"])
def test_a_misaligned_operand(operands):
    with pytest.raises(xe2.Fault, match="must"):
        execute(f"dpas.8x8 (16|M0) {operands}")
