"""Wraps a few lines of machine code in a kernel that loads their registers first, and stores them afterwards.

The lines may use r10 to r41, which start as zeros unless they are given. r1.1:uq points to `memory`, and r1.2:uq to
`other`.
"""

from dataclasses import dataclass

import numpy as np

from tools import xe2

FIRST, COUNT = 10, 32
ZE_INFO = """
kernels:
  - name: test
    execution_env: {{grf_count: 128, simd_size: {simd}, inline_data_payload_size: 32}}
    payload_arguments:
      - {{arg_type: arg_bypointer, offset: 0, size: 8, arg_index: 0, addrmode: stateless}}
      - {{arg_type: arg_bypointer, offset: 8, size: 8, arg_index: 1, addrmode: stateless}}
      - {{arg_type: arg_bypointer, offset: 16, size: 8, arg_index: 2, addrmode: stateless}}
    per_thread_memory_buffers:
      - {{type: scratch, size: 128}}
"""
END = "(W) send.gtwy (1|M0) null r127 null:0 0x0 0x02000010 {EOT} // wr:1+0, rd:0; end of thread"
BARRIER = """
    (W) mov (2|M0) r100.10<1>:ub r0.11<0;1,0>:ub
    (W) send.gtwy (1|M0) null r100 null:0 0x0 0x02000004 // wr:1+0, rd:0; signal barrier
    (W) sync.bar 0x0
"""
# Each thread finds its own part of the first argument, from its group and its place in the group.
_PROLOGUE = f"""
    (W) or (1|M0) cr0.0<1>:ud cr0.0<0;1,0>:ud 0x4C0:ud
    (W) mad (1|M0) r2.0<1>:d r0.8<0;0>:ub r0.11<0;0>:ub r0.2<0>:uw
    (W) mul (1|M0) r2.0<1>:d r2.0<0;1,0>:d {COUNT * 64}:w
    (W) add (1|M0) r3.0<1>:q r1.0<0;1,0>:q r2.0<0;1,0>:d
"""


def send(message, result="null", addresses="null", data="null", lanes=16, registers=(2, 0, 1), prefix=""):
    """Returns a line for a message. `registers` are the numbers for its addresses, its data and its result."""
    unit = "slm" if ".slm" in message else "ugm"
    comment = "wr:{}+{}, rd:{}; ".format(*registers) + message
    return f"{prefix} send.{unit} ({lanes}|M0) {result} {addresses} {data}:{registers[1]} 0x0 0x0 // {comment}\n"


def _transfers(operation):
    lines = ""
    for index in range(0, COUNT, 4):
        message, register = f"{operation}.ugm.d32x64t.a64.flat[A+{index * 64:#x}]", f"r{FIRST + index}"
        if operation == "load":
            lines += send(message, register, "r3", lanes=1, registers=(1, 0, 4), prefix="(W)")
        else:
            lines += send(message, "null", "r3", register, lanes=1, registers=(1, 4, 0), prefix="(W)")
    return lines


@dataclass
class Program:
    launch: xe2.Launch
    registers: np.ndarray  # [thread, byte]

    def get(self, register, dtype, count=16):
        """Returns a register's elements, as [thread, element], or as a list if there is one thread."""
        values = self.registers[:, (register - FIRST) * 64 :].view(dtype)[:, :count]
        return values[0].tolist() if len(values) == 1 else values

    def index_of(self, text):
        (index,) = (at for at, each in enumerate(self.launch.kernel.code) if text in each.text)
        return index


def program(body, memory=None, other=None, warps=1, groups=1, simd=16, shared_bytes=0, **given):
    """`given` names registers, such as r10=array. An array with two dimensions has a row for each thread."""
    registers = np.zeros((groups * warps, COUNT * 64), "u1")
    for name, values in given.items():
        values = np.ascontiguousarray(np.atleast_2d(values)).view("u1")
        registers[:, (int(name[1:]) - FIRST) * 64 :][:, : values.shape[1]] = values
    listing = "\n".join([_PROLOGUE, _transfers("load"), body, _transfers("store"), END])
    kernel = xe2.Kernel(listing, ZE_INFO.format(simd=simd), "test")
    arrays = {"registers": registers, "memory": memory, "other": other}
    pointers = [
        None if array is None else xe2.Pointer(array.reshape(-1).view("u1"), name=name)
        for name, array in arrays.items()
    ]
    return Program(xe2.Launch(kernel, (groups,), warps, pointers, shared_bytes), registers)


def execute(body, **options):
    made = program(body, **options)
    xe2.run(made.launch)
    return made


def offsets_from(pointer, offsets="r10", addresses="r40"):
    """Returns a line that makes 16 addresses from a pointer argument and 32-bit offsets."""
    return f"add (16|M0) {addresses}.0<1>:q r1.{pointer}<0;1,0>:q {offsets}.0<1;1,0>:d\n"
