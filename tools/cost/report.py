"""Formats modelled times for a terminal."""

from collections.abc import Iterator, Mapping

from sglang_xpu.bench.tables import table
from tools.cost import bounds
from tools.cost.calls import Cost, Step
from tools.cost.instructions import Tally
from tools.cost.suites import Suite

HEADING = "Modelled times in microseconds, without launch overhead. None was measured."


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def call(name: str, cost: Cost, verbose: bool) -> str:
    """Formats a call on one line. A line for each kernel follows if it has several, or if `verbose`."""
    lines = [
        f"{name}: limit {number(cost.limit)}, floor {number(cost.floor)} ({cost.floor / cost.limit:.2f}x), "
        f"likely {number(cost.likely)} ({cost.likely / cost.limit:.2f}x), bound by {cost.bottleneck}"
    ]
    if verbose or len(cost.steps) > 1:
        for step in cost.steps:
            times = f"floor {number(step.bounds.floor_time)}, likely {number(step.bounds.likely_time)}"
            lines.append(f"  {step.name}: {times}, bound by {step.bounds.bottleneck}")
            if verbose:
                lines.extend(f"    {line}" for line in _details(step))
    return "\n".join(lines)


def goals(results: list[tuple[Suite, Mapping[str, Cost]]]) -> str:
    """Formats each suite's range of ratios beside its goal, and lists the workloads that miss the goal."""
    rows, misses = [], []
    for suite, costs in results:
        ratios = {name: (cost.floor / cost.limit, cost.likely / cost.limit) for name, cost in costs.items()}
        over = [name for name, (floor, likely) in ratios.items() if floor > suite.goal[0] or likely > suite.goal[1]]
        ranges = [f"{min(column):.2f} to {max(column):.2f}" for column in zip(*ratios.values(), strict=True)]
        met = f"{len(ratios) - len(over)} of {len(ratios)}"
        rows.append([suite.title, *ranges, " and ".join(map(str, suite.goal)), met])
        misses += over
    text = table(["Suite", "Floor / limit", "Likely / limit", "Goals", "Within both"], rows)
    return f"{text}\n\nOver a goal: {' '.join(misses)}" if misses else text


def _details(step: Step) -> Iterator[str]:
    yield f"at best: {_listed(step.bounds.best)}; likely: {_listed(step.bounds.likely)}"
    if not (profile := step.profile):
        return
    yield (
        f"{profile.groups:,} groups ({profile.busy_groups:,} busy) of {profile.warps} SIMD{profile.simd} threads; "
        f"{bounds.resident_groups(profile) * profile.warps} threads fit a core; {profile.registers} registers, "
        f"{profile.spilled_bytes:,} bytes spilled, {profile.shared_bytes:,} shared; {profile.moved_bytes:,.0f} moved"
    )
    yield f"listing: {profile.listing}"
    yield from _tally("the mean busy thread", profile.tally, profile.busy_groups * profile.warps)
    for loop in profile.hot_loops:
        title = f"loop {loop.label} ({loop.share:.0%} of the instructions, {number(loop.trips)} trips), each trip"
        yield from _tally(title, loop.trip, 1)


def _tally(title: str, tally: Tally, threads: float) -> Iterator[str]:
    counts = {"instructions": tally.instructions, "barriers": tally.barriers}
    cycles = dict(tally.cycles) | {"load/store (likely)": tally.likely_message_cycles}
    yield f"{title}: {_listed(counts, threads)}; cycles: {_listed(cycles, threads)}"
    yield f"  messages: {_listed(tally.messages, threads)}"


def _listed(values: Mapping[str, float], divisor: float = 1) -> str:
    return ", ".join(f"{name} {number(value / divisor)}" for name, value in values.items() if value / divisor >= 0.005)
