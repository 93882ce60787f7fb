"""The cost model's constants, each with its source. One that is marked ASSUMED has no published figure that we know.

Change a constant only for a source or a measurement, and never to make a kernel meet a goal.
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from sglang_xpu import device

# Intel's specifications. An Xe-core has eight vector engines, each with one matrix unit.
ENGINES = 8
# Intel's oneAPI GPU optimisation guide. The threads that a core holds, by the registers that each takes.
THREADS = {128: 64, 256: 32}
SHARED_BYTES = 128 << 10  # of a core; from the same guide
LINE_BYTES = 64  # of a cache line, and of a register
DPAS_FLOPS = 2 * 8 * 16 * 16  # A `dpas.8x8` multiplies 8 x 16 by 16 x 16, in 16 bits.
# The cycles of a `dpas.8x8`, by GPU family. They follow from Intel's int8 peaks of 233 TOPS for the B580 and 367 for
# the B70, which are halved in 16 bits, and from the Max series' 4,096 16-bit FLOPs a cycle in each core.
DPAS_CYCLES = {"bmg": 16, "pvc": 8}
# IGC's scheduler (visa/LocalScheduler/LatencyTable.cpp). A pipe takes 16 lanes of 32 bits in a cycle, and the math
# pipe takes four cycles for them.
PIPE_LANES, MATH_CYCLES = 16, 4

# The cycles until a result is ready. These are the figures of IGC's scheduler, in the same file and its header. That of
# DPAS differs by platform there, from 28 to 46.
LATENCY = {"alu": 10, "math": 21, "dpas": 33, "shared": 28, "l1": 45, "barrier": 30}
LATENCY |= {"l2": 250, "memory": 700}  # ASSUMED
# ASSUMED. A buffer is read from memory, rather than from the L2 cache, if it is larger than this and a launch's
# work-groups read it fewer than this many times over. This affects only the latency of a load.
CACHED_BYTES, CACHED_REREADS = 1 << 20, 3
# ASSUMED. Consecutive groups with this many threads in all run together, so a line that they share is fetched once.
# A B580 holds 640 threads, or twice as many of 128 registers.
WAVE_THREADS = 512

# ASSUMED. The shares of the peak bandwidth and of the matrix units' peak that a good kernel is likely to reach.
MEMORY_SHARE, DPAS_SHARE = 0.9, 0.85
# ASSUMED. The microseconds between two kernels of a graph. Only the likely time of a whole token includes them.
LAUNCH_GAP = 2.0


class MessageRate(NamedTuple):
    """The speed of a core's load/store unit, which serves the L1 cache and shared memory."""

    cycles: int  # the least that a message takes
    lines: int  # the cache lines, registers or rounds of shared memory's banks that it handles in a cycle


# ASSUMED. These decide the time of most kernels that are far from the hardware's limit.
BEST_RATE, LIKELY_RATE = MessageRate(cycles=1, lines=4), MessageRate(cycles=2, lines=2)


@dataclass(frozen=True)
class Card:
    name: str
    family: str
    cores: int
    gigahertz: float
    gigabytes_per_second: float

    @property
    def device(self) -> device.Device:
        """The card as the ops see it when they plan a launch."""
        return dataclasses.replace(device.FAMILIES[self.family], name=self.name, cores=self.cores)

    def cycles_time(self, cycles: float) -> float:
        """Returns microseconds, as do the next two."""
        return cycles / self.gigahertz / 1e3

    def memory_time(self, moved_bytes: float) -> float:
        return moved_bytes / self.gigabytes_per_second / 1e3

    def matmul_time(self, flops: float) -> float:
        return self.cycles_time(flops / DPAS_FLOPS * DPAS_CYCLES[self.family] / ENGINES / self.cores)


# Intel's specifications, with the highest clock. That a card holds that clock under load is ASSUMED.
B580 = Card("B580", "bmg", cores=20, gigahertz=2.85, gigabytes_per_second=456)
B70 = Card("B70", "bmg", cores=32, gigahertz=2.8, gigabytes_per_second=608)
MAX_1100 = Card("Max 1100", "pvc", cores=56, gigahertz=1.55, gigabytes_per_second=1229)  # only for the calibration
CARDS = {"b580": B580, "b70": B70}
