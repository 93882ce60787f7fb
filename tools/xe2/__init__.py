"""An interpreter of the machine code that Intel's compiler makes for Xe2 (Battlemage) GPUs.

    kernel = Kernel(listing, ze_info, entry, constants)
    launch = Launch(kernel, grid, warps, [Pointer(x), Pointer(out), np.int32(n)], shared_bytes)
    run(launch)                            # Writes the results into the pointers' storage.
    counts = count(launch, [(0, 0, 0)])    # Runs one work-group, and counts what it does.

A *thread* is a hardware thread, which Triton calls a warp. Its *lanes* are Triton's threads. Comments that cite "vISA"
name files under documentation/visa in github.com/intel/intel-graphics-compiler.
"""

from tools.xe2.counts import Counts
from tools.xe2.errors import Error, Fault, Unsupported
from tools.xe2.kernel import Kernel
from tools.xe2.listing import Instruction, Message
from tools.xe2.machine import count, lengths, run
from tools.xe2.memory import Pointer, buffer_of
from tools.xe2.payload import Launch

__all__ = [
    "Counts",
    "Error",
    "Fault",
    "Instruction",
    "Kernel",
    "Launch",
    "Message",
    "Pointer",
    "Unsupported",
    "buffer_of",
    "count",
    "lengths",
    "run",
]
