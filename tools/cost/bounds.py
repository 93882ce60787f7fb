"""Turns a launch's counts into times. Each bound is the time that one resource alone would need, in microseconds."""

import math
from dataclasses import dataclass

from sglang_xpu.ops.core.cases import Work
from tools.cost import hardware
from tools.cost.hardware import Card
from tools.cost.profiles import Profile


@dataclass(frozen=True)
class Bounds:
    """The time of each resource, at its best rate and at its likely rate. A kernel takes as long as the slowest."""

    best: dict[str, float]
    likely: dict[str, float]

    @property
    def floor_time(self) -> float:
        return max(self.best.values())

    @property
    def likely_time(self) -> float:
        return max(self.likely.values())

    @property
    def bottleneck(self) -> str:
        """The resource that decides the likely time."""
        return max(self.likely, key=self.likely.__getitem__)

    @property
    def roofline(self) -> float:
        """The least time for the bytes that the kernel moves and the matmuls that it does, needed or not."""
        return max(self.best["memory"], self.best["DPAS"])


def of_work(work: Work, card: Card) -> Bounds:
    """Returns the bounds of an ideal kernel, whose floor is the hardware's limit. torch's kernels count as ideal."""
    return _roofline(card.memory_time(work.bytes), card.matmul_time(work.flops))


def resident_groups(profile: Profile) -> int:
    """Returns how many work-groups a core holds at once."""
    by_threads = hardware.THREADS[profile.registers] // profile.warps
    return min(by_threads, hardware.SHARED_BYTES // max(profile.shared_bytes, 1))


def of_launch(profile: Profile, card: Card) -> Bounds:
    tally, cycles = profile.tally, profile.tally.cycles
    messages = "shared memory" if 2 * tally.likely_shared_cycles > tally.likely_message_cycles else "messages"
    # A core takes whole groups, so the busiest core has more than the mean if the grid is small.
    busiest_share = math.ceil(profile.busy_groups / card.cores) / profile.busy_groups

    def on_core(total: float) -> float:
        return card.cycles_time(total * busiest_share)

    def on_engines(total: float) -> float:
        return on_core(total) / hardware.ENGINES

    # The math pipe shares its issue port with the integer pipe.
    integer = cycles["int"] + cycles["branch"] + cycles["math"] / hardware.MATH_CYCLES
    # A group holds its place on a core while it waits, so the grid runs in waves.
    waves = profile.total_latency / (card.cores * resident_groups(profile))
    ideal = _roofline(card.memory_time(profile.moved_bytes), on_engines(cycles["dpas"]))
    # At best the pipes all work at once. More likely, an engine issues to one of them in a cycle.
    best = {
        "arithmetic": on_engines(max(cycles["float"], integer, cycles["math"])),
        messages: on_core(tally.best_message_cycles),
    }
    likely = {
        "arithmetic": on_engines(cycles["float"] + integer + cycles["long"] + cycles["send"]),
        messages: on_core(tally.likely_message_cycles),
        "latency": card.cycles_time(max(waves, profile.longest_latency)),
    }
    return Bounds(ideal.best | best, ideal.likely | likely)


def _roofline(memory: float, dpas: float) -> Bounds:
    likely = {"memory": memory / hardware.MEMORY_SHARE, "DPAS": dpas / hardware.DPAS_SHARE}
    return Bounds({"memory": memory, "DPAS": dpas}, likely)
