"""Parses the listing that `ocloc disasm` prints, which is in the syntax of Intel's assembler, IGA.

    (W&~f1.0) add (16|M0) (lt)f0.0 (sat)r4.0<1>:f -r2.0<1;1,0>:f 1.5:f {F@1}
    predicate opcode lanes condition destination sources waits

`W` makes an instruction ignore the execution mask, and `M16` starts it at lane 16.
"""

import re
from dataclasses import dataclass

from tools.xe2.errors import Unsupported

_INSTRUCTION = re.compile(
    r"(?:\((?P<unmasked>W)?&?(?P<predicate>~?f\d\.\d(?:\.\w+)?)?\) )?"
    r"(?P<opcode>\w+)(?:\.(?P<function>\w+))?"
    r"(?: \((?P<size>\d+)\|M(?P<first_lane>\d+)\))?"
    r"(?: \((?P<condition>\w\w)\)(?P<flag>f\d\.\d))?"
    r"(?: (?P<saturate>\(sat\))?(?P<operands>[^{}]+?))?"
    r"(?: ?\{(?P<waits>[^{}]*)\})?"
)
# These options steer the encoding and the scheduling, and never change a value.
_WAIT = re.compile(r"\$\d+(\.dst|\.src)?|[AFILM]?@\d|Compacted|NoCompact|Atomic|Switch|NoPreempt|EOT")
_MESSAGE = re.compile(r"wr:(\d+)\+(\d+), rd:(\d+); (.*)")
_ACCESS = re.compile(
    r"(?P<name>(?P<operation>\w+)\.(?P<unit>ugm|slm)"
    r"\.d(?P<bits>8|16|32|64)(?P<widened>u32)?(?:x(?P<vector>\d+))?(?P<order>t|v|tv|vt)?)"
    r"\.a(?P<address_bits>32|64)(?:\.(?:df|uc|ca|cc|wb|wt|st|ri))*"
    r"(?:\.(?P<surface>flat|bti\[255\]|ss\[a0\.\d+\]))?(?:\[A(?P<offsets>[-+][^\]]+)?\])?"
)
_SPACES = {("ugm", "flat"): "global", ("ugm", "bti"): "payload", ("ugm", "ss"): "spill", ("slm", "flat"): "shared"}


@dataclass(frozen=True)
class Message:
    """What a `send` asks for, as the disassembler decodes it in the instruction's comment."""

    name: str  # Such as "load.ugm.d32x4".
    operation: str  # "load", "store", "load_block2d", "store_block2d", "atomic_...", "fence", "barrier" or "end".
    address_registers: int
    data_registers: int
    result_registers: int
    space: str = ""  # "global", "shared", "spill" or "payload".
    element_bytes: int = 0
    widened: bool = False  # An element of 8 or 16 bits takes 32 bits in the registers.
    vector: int = 1  # Elements for each address.
    transposed: bool = False
    vnni: bool = False
    address_bytes: int = 0
    offsets: tuple[int, ...] = ()  # Added to each address. A 2D block has two, for x and y.

    @property
    def prefetch(self) -> bool:
        return self.operation.startswith("load") and not self.result_registers


@dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    function: str  # What follows the opcode's dot, such as "exp" or "8x8".
    size: int  # The number of lanes.
    first_lane: int
    unmasked: bool
    predicate: str  # Such as "~f0.1", or empty.
    condition: str  # Such as "lt", or empty.
    flag: str  # The flag register that receives the condition's result.
    saturate: bool
    operands: list[str]  # The destination is first.
    waits: tuple[str, ...]
    message: Message | None

    @property
    def is_control_flow(self) -> bool:
        return self.opcode in ("jmpi", "goto", "join", "sync", "nop")

    @property
    def types(self) -> list[str]:
        return [operand.rpartition(":")[2] for operand in self.operands]


def parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """Returns the instructions, and the index of the instruction at each label."""
    code: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        text = " ".join(line.split())
        if re.fullmatch(r"\w+:", text):
            labels[text[:-1]] = len(code)
        elif text and not text.startswith("//"):
            code.append(_instruction(text))
    while code and code[-1].opcode == "illegal":  # The section is padded with these.
        code.pop()
    return code, labels


def _instruction(text: str) -> Instruction:
    body, _, comment = text.partition("//")
    parts = _INSTRUCTION.fullmatch(body.strip())
    if not parts:
        raise Unsupported(f"cannot parse `{text}`")
    waits = tuple(parts["waits"].replace(" ", "").split(",")) if parts["waits"] else ()
    for wait in waits:
        if not _WAIT.fullmatch(wait):
            raise Unsupported(f"unknown option {wait} in `{text}`")
    return Instruction(
        text=text,
        opcode=parts["opcode"],
        function=parts["function"] or "",
        size=int(parts["size"] or 1),
        first_lane=int(parts["first_lane"] or 0),
        unmasked=bool(parts["unmasked"]),
        predicate=parts["predicate"] or "",
        condition=parts["condition"] or "",
        flag=parts["flag"] or "",
        saturate=bool(parts["saturate"]),
        operands=(parts["operands"] or "").replace(", ", ",").split(),
        waits=waits,
        message=_message(comment.strip(), text) if parts["opcode"] == "send" else None,
    )


def _message(comment: str, text: str) -> Message:
    if described := _MESSAGE.fullmatch(comment):
        name = described[4]
        registers = int(described[1]), int(described[2]), int(described[3])
        if name.startswith("load_block2d") and registers[2] == 31:  # The field has five bits, so IGC writes 32 as 31.
            registers = *registers[:2], 32
        if name == "end of thread":
            return Message(name, "end", *registers)
        if name == "signal barrier":
            return Message(name, "barrier", *registers)
        if fence := re.fullmatch(r"(fence\.(?:slm|ugm|tgm))\.\w+\.\w+", name):
            return Message(fence[1], "fence", *registers)
        access = _ACCESS.fullmatch(name)
        if access and (space := _SPACES.get((access["unit"], (access["surface"] or "flat").partition("[")[0]))):
            return Message(
                access["name"],
                access["operation"],
                *registers,
                space=space,
                element_bytes=int(access["bits"]) // 8,
                widened=bool(access["widened"]),
                vector=int(access["vector"] or 1),
                transposed="t" in (access["order"] or ""),
                vnni="v" in (access["order"] or ""),
                address_bytes=int(access["address_bits"]) // 8,
                offsets=tuple(int(offset, 16) for offset in re.findall(r"-?0x\w+", access["offsets"] or "")),
            )
    raise Unsupported(f"unknown message in `{text}`")
