"""Each instruction gives what vISA's documents say. The section that a test follows is in its name or its comment."""

from fractions import Fraction

import numpy as np
import pytest

from tests.unit.xe2.listings import execute
from tools import xe2

INF, NAN = float("inf"), float("nan")
INT_MAX, INT_MIN = 2**31 - 1, -(2**31)
DTYPES = dict(b="i1", ub="u1", w="i2", uw="u2", d="i4", ud="u4", q="i8", uq="u8", hf="f2", bf="u2", f="f4", df="f8")
ULP = 2.0**-23  # of 1 in float32


def compute(opcode, datatype, *sources, before="", modifier=""):
    """Runs one instruction on 16 lanes. A source is a type, which may follow a modifier, and a list of values."""
    operands, given = [], {}
    for index, (kind, values) in enumerate(sources):
        sign, _, kind = kind.rpartition(" ")
        given[f"r{10 + 2 * index}"] = np.array(values, DTYPES[kind])
        operands.append(f"{sign}r{10 + 2 * index}.0<1;1,0>:{kind}")
    line = f"{opcode} (16|M0) {modifier}r20.0<1>:{datatype} {' '.join(operands)}"
    return execute(f"{before}\n{line}", **given).get(20, DTYPES[datatype], len(sources[0][1]))


def control(bits):
    return f"(W) mov (1|M0) cr0.0<1>:ud {bits:#x}:ud"


@pytest.mark.parametrize(
    ("opcode", "datatype", "sources", "expected"),
    [
        # 2_datatypes.md, "Type Conversion"
        ("mov", "d", [("f", [1.9, -1.9, 3e9, -3e9, INF, -INF, NAN])], [1, -1, INT_MAX, INT_MIN, INT_MAX, INT_MIN, 0]),
        ("mov", "ud", [("f", [3e9, 5e9, -0.0, NAN])], [3_000_000_000, 2**32 - 1, 0, 0]),
        ("mov", "q", [("f", [2.0**62, 2.0**63, -(2.0**64)])], [2**62, 2**63 - 1, -(2**63)]),
        ("mov", "q", [("d", [-2])], [-2]),
        ("mov", "q", [("ud", [2**32 - 2])], [2**32 - 2]),
        ("mov", "b", [("d", [0x1FF, 0x17F])], [-1, 127]),
        ("mov", "f", [("d", [2**24 + 1, 2**24 + 3])], [2**24, 2**24 + 4]),
        ("mov", "hf", [("f", [1 + 2**-11, 1 + 3 * 2**-11, 65520, 2**-24])], [1, 1 + 2**-9, INF, 2**-24]),
        ("mov", "f", [("hf", [2**-24, -INF])], [2**-24, -INF]),
        ("mov", "bf", [("f", [1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, NAN])], [0x3F80, 0x3F82, 0x7F80, 0x7FC0]),
        ("mov", "f", [("bf", [0xBFC0])], [-1.5]),
        ("mov", "bf", [("- bf", [0xBFC0])], [0x3FC0]),
        # Integers have extra precision until the result is written.
        ("add", "q", [("d", [INT_MAX]), ("d", [INT_MAX])], [2**32 - 2]),
        ("add", "q", [("q", [0]), ("- ud", [2**32 - 1])], [1 - 2**32]),
        ("add", "d", [("d", [INT_MAX]), ("w", [1])], [INT_MIN]),
        ("mov", "q", [("(abs) d", [INT_MIN, 5])], [2**31, 5]),
        ("add3", "d", [("d", [1]), ("- d", [10]), ("w", [-100])], [-109]),
        ("mul", "d", [("d", [-3]), ("uw", [65535])], [-196605]),
        ("mad", "d", [("d", [1]), ("w", [-2]), ("w", [30000])], [-59999]),
        ("and", "d", [("d", [0b1100]), ("~ d", [0b1010])], [0b0100]),
        ("or", "d", [("d", [1]), ("w", [-4])], [-3]),
        ("xor", "uw", [("uw", [0b1100]), ("uw", [0b1010])], [0b0110]),
        ("not", "d", [("d", [5])], [-6]),
        # SHL.md, SHR.md and ASR.md: the count has five bits, or six for a 64-bit result.
        ("shl", "d", [("d", [1, 1]), ("d", [31, 33])], [INT_MIN, 2]),
        ("shl", "q", [("d", [-1, 1]), ("d", [33, 65])], [-(2**33), 2]),
        ("shr", "ud", [("ud", [2**31, 8]), ("d", [31, 34])], [1, 2]),
        ("shr", "uw", [("uw", [0x8000, 0x8000]), ("w", [15, 16])], [1, 0]),
        ("shr", "uq", [("uq", [2**63]), ("w", [62])], [2]),
        ("asr", "d", [("d", [-8, -8]), ("w", [1, 31])], [-4, -1]),
        ("lzd", "ud", [("ud", [0, 1, 2**31])], [32, 31, 0]),
        ("fbl", "ud", [("ud", [0, 12, 2**31])], [2**32 - 1, 2, 31]),
        ("fbl", "ud", [("uw", [0, 0x8000])], [2**32 - 1, 15]),
        ("cbit", "ud", [("ud", [0, 0xF0F1])], [0, 9]),
        ("bfrev", "ud", [("ud", [0b1101])], [0xB0000000]),
        ("rol", "ud", [("ud", [0x80000001, 7]), ("ud", [4, 0])], [0x18, 7]),
        ("ror", "ud", [("ud", [0x18, 7]), ("ud", [4, 32])], [0x80000001, 7]),
        # (1 + u)^2 - (1 + 2u) is 0 unless the product is kept exact.
        ("mad", "f", [("- f", [1 + 2 * ULP]), ("f", [1 + ULP]), ("f", [1 + ULP])], [ULP**2]),
        ("mad", "df", [("- df", [1 + 2**-51]), ("df", [1 + 2**-52]), ("df", [1 + 2**-52])], [2**-104]),
        ("add", "hf", [("hf", [2048, 2048]), ("hf", [1, 3])], [2048, 2052]),
        ("mul", "f", [("bf", [0x4000]), ("-(abs) f", [-3])], [-6]),
        ("mul", "bf", [("bf", [0x4000]), ("f", [1 + 3 * 2**-8])], [0x4002]),
        ("rndd", "f", [("f", [1.5, -1.5])], [1, -2]),
        ("rndu", "f", [("f", [1.5, -1.5])], [2, -1]),
        ("rndz", "f", [("f", [1.5, -1.5])], [1, -1]),
        ("rnde", "f", [("f", [1.5, 2.5])], [2, 2]),
        ("frc", "f", [("f", [1.25, -1.25])], [0.25, 0.75]),
        ("math.exp", "f", [("f", [3, -INF])], [8, 0]),
        ("math.log", "f", [("f", [8, 0])], [3, -INF]),
        ("math.inv", "f", [("f", [4, -0.0])], [0.25, -INF]),
        ("math.sqt", "f", [("f", [9])], [3]),
        ("math.rsqt", "f", [("f", [4, 0])], [0.5, INF]),
        ("math.sin", "f", [("f", [np.pi / 2])], [1]),
        ("math.cos", "f", [("f", [np.pi])], [-1]),
    ],
)
def test_an_instruction(opcode, datatype, sources, expected):
    assert compute(opcode, datatype, *sources) == expected


def test_saturation():
    assert compute("mov", "f", ("f", [-1, 0.25, 2, NAN, INF]), modifier="(sat)") == [0, 0.25, 1, 0, 1]
    assert compute("add", "f", ("f", [0.75]), ("f", [0.5]), modifier="(sat)") == [1]
    assert compute("mov", "ub", ("d", [-1, 7, 256]), modifier="(sat)") == [0, 7, 255]
    assert compute("add", "d", ("d", [INT_MAX, INT_MIN]), ("d", [1, -1]), modifier="(sat)") == [INT_MAX, INT_MIN]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(0, [1, -1, 1]), (1, [1 + ULP, -1, 1]), (2, [1, -1 - ULP, 1 - ULP / 2]), (3, [1, -1, 1 - ULP / 2])],
    ids=["nearest", "up", "down", "towards zero"],
)
def test_rounding_modes_see_an_addend_that_float64_would_lose(mode, expected):
    sources = ("f", [1, -1, 1]), ("f", [2**-80, -(2**-80), -(2**-80)])
    assert compute("add", "f", *sources, before=control(0x4C0 | mode << 4)) == expected
    assert compute("mad", "f", *sources, ("f", [1, 1, 1]), before=control(0x4C0 | mode << 4)) == expected


@pytest.mark.parametrize(("datatype", "mode"), [("f", 0), ("f", 2), ("df", 0), ("df", 1), ("df", 2), ("df", 3)])
def test_mad_and_mul_round_the_exact_result_once(datatype, mode):
    random = np.random.default_rng(0)
    for _ in range(10):
        a, b, c = (random.normal(size=(3, 16)) * 2.0 ** random.integers(-40, 40, (3, 16))).astype(DTYPES[datatype])
        a[:4] = -b[:4] * c[:4]  # These sums cancel, and leave only what the product's rounding would lose.
        for opcode, sources in ("mad", (a, b, c)), ("mul", (b, c)):
            got = compute(opcode, datatype, *((datatype, each) for each in sources), before=control(0x4C0 | mode << 4))
            for result, *values in zip(np.array(got, a.dtype), *sources, strict=True):
                *addends, left, right = (Fraction(float(value)) for value in values)
                exact = sum(addends) + left * right
                near = [Fraction(float(np.nextafter(result, towards))) for towards in (-INF, result, INF)]
                below, above = max(x for x in near if x <= exact), min(x for x in near if x >= exact)
                nearest = min(near, key=lambda x, exact=exact: (abs(x - exact), x != near[1]))
                assert near[1] == (nearest, above, below, min(below, above, key=abs))[mode]


def test_conversions_round_towards_zero_in_that_mode():
    assert compute("mov", "f", ("uq", [2**64 - 1, 2**24 + 3]), before=control(0x4F0)) == [2**64 - 2**40, 2**24 + 2]
    assert compute("mov", "hf", ("f", [1e6, -1.9999]), before=control(0x4F0)) == [65504, -2 + 2**-10]


def test_denormals_are_flushed_unless_the_control_register_keeps_them():
    sources = ("f", [2**-130, 2**-126, 2**-126]), ("f", [2**20, 0.5, 1])
    assert compute("mul", "f", *sources) == [2**-110, 2**-127, 2**-126]
    assert compute("mul", "f", *sources, before=control(0x440)) == [0, 0, 2**-126]
    assert compute("mul", "hf", ("hf", [2**-14]), ("hf", [0.5]), before=control(0x0C0)) == [0]


def test_a_move_within_one_type_keeps_the_bits_of_nans_and_denormals():
    bits = np.array([0x7F800001, 0xFFFFFFFF, 1], "u4")
    assert execute(f"{control(0)}\nmov (16|M0) r20.0<1>:f r10.0<1;1,0>:f", r10=bits).get(20, "u4", 3) == bits.tolist()


def test_min_and_max_prefer_a_number_to_nan():
    sources = ("f", [1, NAN, 3]), ("f", [2, 5, NAN])
    assert compute("sel", "f", *sources, modifier="(lt)f0.0 ") == [1, 5, 3]
    assert compute("sel", "f", *sources, modifier="(ge)f0.0 ") == [2, 5, 3]
    assert compute("sel", "ud", ("ud", [2**31]), ("ud", [1]), modifier="(lt)f0.0 ") == [1]


def test_csel_tests_its_third_source():
    assert compute("csel", "f", ("f", [1, 1]), ("f", [2, 2]), ("f", [-1, 1]), modifier="(lt)f0.0 ") == [1, 2]


@pytest.mark.parametrize(
    ("condition", "expected"),
    dict(eq=[0, 1, 0, 0], ne=[1, 0, 1, 1], lt=[1, 0, 0, 0], le=[1, 1, 0, 0], gt=[0, 0, 1, 0], ge=[0, 1, 1, 0]).items(),
)
def test_a_comparison_sets_all_bits_and_a_flag(condition, expected):
    result = execute(
        f"""cmp (4|M0) ({condition})f1.1 r20.0<1>:f r10.0<1;1,0>:f 0.0:f
        (f1.1) sel (4|M0) r21.0<1>:d 1:w 0:w""",
        r10=np.array([-1, -0.0, 1, NAN], "f4"),
    )
    assert result.get(20, "i4", 4) == [-each for each in expected]
    assert result.get(21, "i4", 4) == expected


def test_a_flag_is_also_an_integer_and_keeps_the_bits_of_disabled_lanes():
    result = execute(
        """(W) mov (1|M0) f2.0<1>:ud 0xABCD00FF:ud
        (f2.0) and (16|M0) (ne)f2.0 null<1>:d r10.0<1;1,0>:d 1:w
        (W) mov (1|M0) r20.0<1>:ud f2.0<0;1,0>:ud
        (W) mov (1|M0) r20.1<1>:ud f2.1<0;1,0>:uw
        (~f2.0) mov (16|M16) r21.0<1>:d 1:w
        (f2.0.any) mov (8|M0) r22.0<1>:d 1:w
        (f2.0.all) mov (8|M0) r22.8<1>:d 1:w""",
        r10=np.arange(16, dtype="i4"),
        simd=32,
    )
    assert result.get(20, "u4", 2) == [0xABCD00AA, 0xABCD]
    assert result.get(21, "i4") == [1 - (0xABCD >> lane & 1) for lane in range(16)]
    assert result.get(22, "i4") == [1] * 8 + [0] * 8


def test_every_boolean_function_is_its_own_truth_table():
    for first in range(0, 256, 16):
        lines = [
            f"bfn.{first + index:#x} (1|M0) r20.{index}<1>:ud r10.0<0;0>:ud r10.1<0;0>:ud r10.2<0>:ud"
            for index in range(16)
        ]
        result = execute("\n".join(lines), r10=np.array([0xAAAAAAAA, 0xCCCCCCCC, 0xF0F0F0F0], "u4"))
        assert result.get(20, "u4") == [table * 0x01010101 for table in range(first, first + 16)]


@pytest.mark.parametrize(("opcode", "shift"), [("macl", 0), ("mach", 32)])
def test_a_32_bit_product_takes_two_instructions(opcode, shift):
    a, b = 0xFEDCBA98, 0x89ABCDEF
    first_half = "mul (16|M0) acc0.0<1>:ud r10.0<1;1,0>:ud r12.0<2;1,0>:uw"
    assert compute(opcode, "ud", ("ud", [a]), ("ud", [b]), before=first_half) == [a * b >> shift & 0xFFFFFFFF]
    with pytest.raises(xe2.Fault, match="first half of this product"):
        compute(opcode, "ud", ("ud", [a]), ("ud", [b]))


@pytest.mark.parametrize(("opcode", "results", "carries"), [("addc", [1, 3], [1, 0]), ("subb", [-3, -1], [0, 1])])
def test_the_carry_goes_to_the_accumulator(opcode, results, carries):
    result = execute(
        f"""{opcode} (2|M0) r20.0<1>:ud r10.0<1;1,0>:ud 0x2:ud
        mov (2|M0) r21.0<1>:ud acc0.0<1;1,0>:ud""",
        r10=np.array([-1, 1], "i4"),
    )
    assert (result.get(20, "i4", 2), result.get(21, "i4", 2)) == (results, carries)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("r10.3<0;1,0>:d", [3] * 16),
        ("r10.1<2;1,0>:d", list(range(1, 32, 2))),
        ("r10.5<1;1,0>:d", list(range(5, 21))),  # It crosses into r11 in the middle of a half.
        ("r10.0<8;4,1>:d", [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27]),
        ("r10.0<1;4,0>:d", [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4),
        ("r10.0<2;0>:d", list(range(0, 32, 2))),
        ("0xF8765210:v", [0, 1, 2, 5, 6, 7, -8, -1] * 2),
        ("0xF8765210:uv", [0, 1, 2, 5, 6, 7, 8, 15] * 2),
        ("-7:w", [-7] * 16),
    ],
)
def test_a_region(source, expected):
    result = execute(f"mov (16|M0) r20.0<1>:d {source}", r10=np.arange(64, dtype="i4").reshape(2, 32), warps=2)
    assert result.get(20, "i4")[0].tolist() == expected
    assert (result.get(20, "i4")[1] - expected == (32 if source.startswith("r") else 0)).all()


def test_a_destination_has_a_stride_and_may_overlap_its_source():
    result = execute("mov (16|M0) r10.1<2>:w r10.0<1;1,0>:w", r10=np.arange(32, dtype="i2"))
    assert result.get(10, "i2", 32) == [index // 2 if index % 2 else index for index in range(32)]


def test_indirect_operands():
    order = [(5 * lane) % 16 for lane in range(16)]
    result = execute(
        """(W) mov (16|M0) a0.0<1>:uw r12.0<1;1,0>:uw
        mov (16|M0) r20.0<1>:d r[a0.0,640]<1,0>:d
        mov (4|M0) r21.0<1>:d r[a0.1,640]<2;1,0>:d
        mov (2|M0) r[a0.1,1408]<1>:d 9:w""",
        r10=np.arange(100, 116, dtype="i4"),
        r12=4 * np.array(order, "u2"),
    )
    assert result.get(20, "i4") == [100 + index for index in order]
    assert result.get(21, "i4", 4) == [105, 107, 109, 111]
    assert result.get(22, "i4", 8) == [0, 0, 0, 0, 0, 9, 9, 0]


@pytest.mark.parametrize(
    ("immediate", "bits"),
    [("1.5:f", 0x3FC00000), ("3.58732e-43:f", 256), ("0xB4C00000:f", 0xB4C00000), ("-qnan(0x5):f", 0xFFC00005)],
)
def test_a_float_immediate(immediate, bits):
    assert execute(f"mov (1|M0) r20.0<1>:f {immediate}").get(20, "u4", 1) == [bits]


@pytest.mark.parametrize(("simd", "mask"), [(16, 0xFFFF), (32, 0xFFFFFFFF)])
def test_the_dispatch_mask(simd, mask):
    assert execute("(W) mov (1|M0) r20.0<1>:ud sr0.2<0;1,0>:ud", simd=simd).get(20, "u4", 1) == [mask]


def test_a_register_that_nothing_wrote_is_nan():
    result = execute("mov (16|M0) r20.0<1>:f r90.0<1;1,0>:f\nmov (16|M0) r21.0<1>:f r90.0<1;1,0>:hf")
    assert np.isnan(result.get(20, "f4", 32)).all()


@pytest.mark.parametrize(
    "line",
    [
        "frobnicate (16|M0) r20.0<1>:f r10.0<1;1,0>:f",
        "illegal",
        "math.gamma (16|M0) r20.0<1>:f r10.0<1;1,0>:f",
        "add (16|M0) r20.0<1>:f r10.0<1;1,0>:f",
        "add (16|M0) r20.0<1>:f r10.0<1;1,0>:f r10.0<1;1,0>:d",
        "add (16|M0) r20.0<1>:d ~r10.0<1;1,0>:d 1:w",
        "and (16|M0) r20.0<1>:d -r10.0<1;1,0>:d 1:w",
        "add (16|M0) (ov)f0.0 r20.0<1>:d r10.0<1;1,0>:d 1:w",
        "add (16|M0) r20.0<1>:d r10.0<1;1,0>:d 1:w {AccWrEn}",
        "sel (16|M0) r20.0<1>:d r10.0<1;1,0>:d 1:w",
        "mov (16|M0) r20.0<1>:e4m3 r10.0<1;1,0>:f",
        "mov (1|M0) r20.0<1>:ud tm0.0<0;1,0>:ud",
        "mov (32|M0) r20.0<1>:d 1:w",
        "(f0.0.any4h) mov (16|M0) r20.0<1>:d 1:w",
        "(W) or (1|M0) cr0.0<1>:ud cr0.0<0;1,0>:ud 0x1:ud",
        "call (1|M0) r20.0 L0",
        "sync.host",
    ],
)
def test_what_the_interpreter_does_not_know_is_an_error_that_quotes_it(line):
    with pytest.raises(xe2.Unsupported) as raised:
        execute(line)
    assert f"`{line}`" in str(raised.value)


def test_a_register_beyond_the_file_is_a_fault():
    with pytest.raises(xe2.Fault, match="beyond the 128 registers"):
        execute("mov (16|M0) r127.0<1>:q 1:w")
