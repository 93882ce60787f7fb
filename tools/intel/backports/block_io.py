"""Aligns the base of each 2D block message to 64 bytes, as the hardware requires and the later versions do.

They round the base down, and add the difference to the surface's width and the block's column. For a load 3.3 adds the
difference but does not round, and for a store it does neither.
"""

import itertools
import re

_CALL = re.compile(
    r"^(?P<callee>.*call .*intel_sub_group_2d_block_(?P<kind>read|write)\D*(?P<bits>\d+)b_\w*\()"
    r"ptr addrspace\(1\)[^,]* (?P<base>%[\w.]+), i32 (?P<width>[^,]+), (?P<height_and_pitch>[^,]+, [^,]+), "
    r"<2 x i32> (?P<corner><[^>]*>|[^,]+),",
    re.MULTILINE,
)


def with_aligned_bases(llir: str) -> str:
    numbers = itertools.count()
    return _CALL.sub(lambda call: _aligned(call, f"%surface{next(numbers)}"), llir)


def _aligned(call: re.Match, name: str) -> str:
    lines = [
        f"{name}.address = ptrtoint ptr addrspace(1) {call['base']} to i64",
        f"{name}.rounded = and i64 {name}.address, -64",
        f"{name}.base = inttoptr i64 {name}.rounded to ptr addrspace(1)",
    ]
    width, corner = call["width"], call["corner"]
    if call["kind"] == "write":
        lines += [
            f"{name}.low = trunc i64 {name}.address to i32",
            f"{name}.bytes = and i32 {name}.low, 63",
            f"{name}.width = add i32 {width}, {name}.bytes",
            f"{name}.elements = udiv i32 {name}.bytes, {int(call['bits']) // 8}",
            f"{name}.given = extractelement <2 x i32> {corner}, i32 0",
            f"{name}.column = add i32 {name}.given, {name}.elements",
            f"{name}.corner = insertelement <2 x i32> {corner}, i32 {name}.column, i32 0",
        ]
        width, corner = f"{name}.width", f"{name}.corner"
    arguments = f"ptr addrspace(1) {name}.base, i32 {width}, {call['height_and_pitch']}, <2 x i32> {corner},"
    return "\n".join([*lines, call["callee"] + arguments])
