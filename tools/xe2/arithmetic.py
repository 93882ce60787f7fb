"""The instructions that compute in registers (vISA, instructions/*.md), except for DPAS.

Each is decoded once into a function that gives its result for all lanes of all threads.
"""

import operator
from collections.abc import Callable

import numpy as np

from tools.xe2 import datatypes, integers
from tools.xe2.datatypes import FLOATS, INTEGERS, STORAGE
from tools.xe2.errors import Fault, Unsupported
from tools.xe2.flow import Flow, Step
from tools.xe2.listing import Instruction
from tools.xe2.registers import Reader, Registers, Source, assign

_CONDITIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# The hardware approximates the `math` functions, by methods that Intel does not publish. These are NumPy's.
_FLOAT_FUNCTIONS: dict[str, tuple[int, Callable[..., np.ndarray]]] = {
    "add": (2, np.add),
    "mul": (2, np.multiply),
    "mad": (3, lambda a, b, c: a + b * c),
    "rndd": (1, np.floor),
    "rndu": (1, np.ceil),
    "rnde": (1, np.rint),
    "rndz": (1, np.trunc),
    "frc": (1, lambda a: a - np.floor(a)),
    "math.exp": (1, np.exp2),
    "math.log": (1, np.log2),
    "math.inv": (1, np.reciprocal),
    "math.sqt": (1, np.sqrt),
    "math.rsqt": (1, lambda a: 1 / np.sqrt(a)),
    "math.sin": (1, np.sin),
    "math.cos": (1, np.cos),
}
_ROUNDED_TO_ODD = {
    "add": datatypes.sum_rounded_to_odd,
    "mul": lambda a, b: datatypes.mad_rounded_to_odd(np.copysign(0, a * b), a, b),
    "mad": datatypes.mad_rounded_to_odd,
}


def bind(instruction: Instruction, registers: Registers, flow: Flow) -> Step:
    if len(instruction.operands) < 2:
        raise Unsupported("unknown instruction")
    if instruction.condition and instruction.condition not in _CONDITIONS:
        raise Unsupported(f"unknown condition {instruction.condition}")
    name = f"{instruction.opcode}.{instruction.function}" if instruction.function else instruction.opcode
    sources = [registers.source(text, instruction.size) for text in instruction.operands[1:]]
    if any(source.inverted for source in sources) and instruction.opcode not in integers.LOGICAL:
        raise Unsupported("a ~ on an instruction that is not logical")
    if name in ("macl", "mach", "addc", "subb"):
        return _with_accumulator(instruction, sources, registers, flow)
    write = registers.destination(instruction.operands[0], instruction.size)
    enabled = flow.writable_lanes(instruction)
    if name != "sel":  # Its predicate chooses a source, and disables no lane.
        enabled = flow.predicated(instruction, enabled)
    if name == "cmp":
        return _compare(instruction, sources, registers, write, enabled)

    compute = _result(name, instruction, sources, registers, flow)
    if not instruction.condition or name in ("sel", "csel"):
        return lambda: write(compute(), enabled())

    datatype, test = instruction.types[0], _CONDITIONS[instruction.condition]
    flag = registers.flag(instruction.flag, instruction.first_lane, instruction.size)

    def step() -> None:
        result, mask = compute().astype(STORAGE[datatype]), enabled()
        write(result, mask)
        assign(flag, test(datatypes.from_bfloat16(result) if datatype == "bf" else result, 0), mask)

    return step


def _result(name: str, instruction: Instruction, sources: list[Source], registers: Registers, flow: Flow) -> Reader:
    """Returns a function that gives the result in the destination's storage, or as a wider integer."""
    datatype = instruction.types[0]
    if name == "mov":
        _require_sources(sources, 1)
        return _converted(_value(sources[0]), sources, instruction, registers)
    if name in ("sel", "csel"):
        return _converted(_selection(instruction, sources, flow), sources, instruction, registers)
    if datatype in FLOATS and all(source.datatype in FLOATS for source in sources) and name in _FLOAT_FUNCTIONS:
        return _float_arithmetic(name, instruction, sources, registers)
    if datatype in INTEGERS and all(source.datatype in INTEGERS for source in sources):
        return _integer_arithmetic(name, instruction, sources)
    raise Unsupported("unknown instruction, or one that does not take these types")


def _require_sources(sources: list[Source], count: int) -> None:
    if len(sources) != count:
        raise Unsupported(f"the instruction takes {count} sources")


def _applied(function: Callable[..., np.ndarray], *readers: Reader) -> Reader:
    """Composes a function with its arguments' readers. A call with a list of arguments would be slower."""
    match readers:
        case (a,):
            return lambda: function(a())
        case (a, b):
            return lambda: function(a(), b())
        case (a, b, c):
            return lambda: function(a(), b(), c())
    raise Unsupported("unknown number of sources")


def _value(source: Source, dtype: np.dtype | None = None) -> Reader:
    """Returns a function that gives a source as numbers, after its modifiers, and in `dtype` if there is one."""
    read, current = source.read, STORAGE[source.datatype]
    if source.datatype == "bf":
        read, current = _applied(datatypes.from_bfloat16, read), np.dtype("f4")
    elif current.kind != "f" and (source.absolute or (source.negated and dtype is None)):
        # The hardware negates with a bit to spare.
        read, current = _applied(operator.methodcaller("astype", "i8"), read), np.dtype("i8")
    if source.absolute:
        read = _applied(np.absolute, read)
    if dtype is not None and dtype != current:
        method = "view" if dtype.itemsize == current.itemsize else "astype"
        read = _applied(operator.methodcaller(method, dtype), read)
    if source.negated or source.inverted:
        read = _applied(np.negative if source.negated else np.invert, read)
    if not source.constant:
        return read
    constant = np.asarray(read())
    return lambda: constant


def _converted(read: Reader, sources: list[Source], instruction: Instruction, registers: Registers) -> Reader:
    """Converts the value of one of `sources` to the destination's type."""
    datatype = instruction.types[0]
    if datatype in INTEGERS:
        if instruction.saturate or any(source.datatype in FLOATS for source in sources):
            return lambda: datatypes.to_integer(read(), datatype)
        return read
    if instruction.saturate:
        read = _applied(datatypes.saturated, read)
    if all(source.datatype == datatype for source in sources):
        # A move within one type keeps every bit, even of a NaN: the compiler copies integers as floats.
        return (lambda: read().view("u4") >> 16) if datatype == "bf" else read

    def convert() -> np.ndarray:
        if registers.in_ieee_mode:
            return datatypes.to_float(read(), datatype)
        return datatypes.to_float_in_mode(read(), datatype, registers.control)

    return convert


def _selection(instruction: Instruction, sources: list[Source], flow: Flow) -> Reader:
    _require_sources(sources, 3 if instruction.opcode == "csel" else 2)
    values = [_value(source) for source in sources]
    if {"uq"} < {source.datatype for source in sources}:  # NumPy would mix this with a signed type in float64.
        values = [_value(source, INTEGERS["uq"]) for source in sources]
    if instruction.opcode == "sel" and instruction.predicate and not instruction.condition:
        return _applied(np.where, flow.predicate(instruction), *values)
    if not instruction.condition or (instruction.opcode == "sel" and instruction.predicate):
        raise Unsupported("a selection needs either a predicate or a condition")
    test = _CONDITIONS[instruction.condition]
    if instruction.opcode == "csel":
        return _applied(lambda a, b, c: np.where(test(c, 0), a, b), *values)
    if instruction.condition in ("lt", "ge"):  # These are min and max, which prefer a number to NaN (MIN_MAX.md).
        return _applied(np.fmin if instruction.condition == "lt" else np.fmax, *values)
    return _applied(lambda a, b: np.where(test(a, b), a, b), *values)


def _compare(
    instruction: Instruction, sources: list[Source], registers: Registers, write: Callable, enabled: Callable
) -> Step:
    _require_sources(sources, 2)
    if not instruction.condition or instruction.saturate:
        raise Unsupported("a comparison needs a condition, and cannot saturate")
    compare = _applied(_CONDITIONS[instruction.condition], *map(_value, sources))
    flag = registers.flag(instruction.flag, instruction.first_lane, instruction.size)
    if instruction.operands[0].startswith("null"):
        return lambda: assign(flag, compare(), enabled())
    dtype = STORAGE[instruction.types[0]]

    def step() -> None:
        truth, mask = compare(), enabled()
        write(np.negative(truth.astype(f"i{dtype.itemsize}")).view(dtype), mask)  # True sets every bit.
        assign(flag, truth, mask)

    return step


def _float_arithmetic(name: str, instruction: Instruction, sources: list[Source], registers: Registers) -> Reader:
    count, function = _FLOAT_FUNCTIONS[name]
    _require_sources(sources, count)
    datatype, single, double = instruction.types[0], np.dtype("f4"), np.dtype("f8")
    # The compiler divides 64-bit integers in float64, which needs a still wider type here.
    in_float64 = "df" in instruction.types
    wide = np.dtype(np.longdouble) if in_float64 else double
    # A product of float32 values is exact in float64, which makes `mad` fused. Its sum is rounded to 53 bits first, and
    # that changes the last bit of about one result in 2^29.
    usual = _applied(function, *(_value(source, double if name == "mad" else single) for source in sources))
    if instruction.saturate:
        usual = _applied(datatypes.saturated, usual)

    def in_any_mode() -> np.ndarray:
        control = registers.control
        values = [datatypes.flushed(_value(source, wide)(), source.datatype, control) for source in sources]
        exact = _ROUNDED_TO_ODD.get(name, function)(*values)
        exact = datatypes.flushed(datatypes.saturated(exact) if instruction.saturate else exact, datatype, control)
        if instruction.opcode == "math":  # The rounding mode does not apply to these.
            return datatypes.to_float(exact, datatype)
        return datatypes.to_float_in_mode(exact, datatype, control)

    if in_float64:
        return in_any_mode
    if datatype == "bf":
        usual = _applied(datatypes.to_bfloat16, usual)
    return lambda: usual() if registers.in_ieee_mode else in_any_mode()  # The write rounds to the nearest.


def _integer_arithmetic(name: str, instruction: Instruction, sources: list[Source]) -> Reader:
    datatype = instruction.types[0]
    if instruction.opcode in integers.LOGICAL and any(source.negated or source.absolute for source in sources):
        raise Unsupported("an arithmetic modifier on a logical instruction")
    if instruction.saturate:
        if name not in ("add", "add3", "mul") or {"q", "uq"} & set(instruction.types):
            raise Unsupported("saturation of this integer instruction")
        exact = _applied(integers.WRAPPING[name][1], *(_value(source, INTEGERS["q"]) for source in sources))
        return lambda: datatypes.to_integer(exact(), datatype)
    if name in ("shl", "shr", "asr"):
        return _shift(name, datatype, sources)
    if instruction.opcode == "bfn":
        count, function, dtype = 3, integers.boolean_function(int(instruction.function, 16)), INTEGERS[datatype]
    elif name in integers.WRAPPING:
        (count, function), dtype = integers.WRAPPING[name], INTEGERS[datatype]
    elif name in integers.ON_BITS and (
        sources[0].datatype in ("d", "ud") or (name, sources[0].datatype) == ("fbl", "uw")
    ):
        (count, function), dtype = integers.ON_BITS[name], INTEGERS["ud"]
    else:
        raise Unsupported("unknown instruction, or one that does not take these types")
    _require_sources(sources, count)
    return _applied(function, *(_value(source, dtype) for source in sources))


def _shift(name: str, datatype: str, sources: list[Source]) -> Reader:
    """A shift takes the low five bits of its count, or six for 64-bit operands (SHL.md, SHR.md, ASR.md)."""
    _require_sources(sources, 2)
    itemsize = INTEGERS[sources[0].datatype].itemsize
    dtype = {"shl": INTEGERS[datatype], "shr": np.dtype(f"u{itemsize}"), "asr": np.dtype(f"i{itemsize}")}[name]
    count_bits = 63 if 8 in (itemsize, INTEGERS[datatype].itemsize) else 31
    count = _value(sources[1], dtype)
    function = np.left_shift if name == "shl" else np.right_shift
    if sources[1].constant:
        constant = np.asarray(count() & count_bits)
        return _applied(function, _value(sources[0], dtype), lambda: constant)
    return _applied(function, _value(sources[0], dtype), lambda: count() & count_bits)


def _with_accumulator(instruction: Instruction, sources: list[Source], registers: Registers, flow: Flow) -> Step:
    """These instructions leave a second result in acc0."""
    _require_sources(sources, 2)
    if instruction.condition or instruction.saturate or not set(instruction.types) <= {"d", "ud", "w", "uw"}:
        raise Unsupported("unknown form of an instruction that writes the accumulator")
    read_a, read_b = (_value(source, INTEGERS["q"]) for source in sources)
    write = registers.destination(instruction.operands[0], instruction.size)
    read_accumulator = registers.source("acc0.0<1;1,0>:ud", instruction.size).read
    write_accumulator = registers.destination("acc0.0<1>:ud", instruction.size)
    enabled = flow.enabled(instruction)

    def carry() -> None:
        a, b, mask = read_a() & 0xFFFFFFFF, read_b() & 0xFFFFFFFF, enabled()
        total = a + b if instruction.opcode == "addc" else a - b
        write(total, mask)
        write_accumulator(total >> 32 & 1, mask)

    def finish_product() -> None:
        # A `mul` has put a times the low 16 bits of b in acc0, which is wider than it is here. So the product is made
        # again, after a check of the 32 bits that are here.
        a, b, mask = read_a(), read_b(), enabled()
        wrong = read_accumulator() != (a * (b & 0xFFFF)).astype("u4")
        if (wrong if mask is None else wrong & mask).any():
            raise Fault("acc0 does not hold the first half of this product")
        product = a * b
        write(product >> 32 if instruction.opcode == "mach" else product, mask)
        write_accumulator(product, mask)

    return carry if instruction.opcode in ("addc", "subb") else finish_product
