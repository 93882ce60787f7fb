"""Formats verdicts as text for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sglang_xpu.bench.tables import table
from tools.intel.verdict import Verdict


def by_kernel(verdicts: Iterable[Verdict], gpu_families: Sequence[str]) -> str:
    """Returns a table with a row for each op and kernel, and a column for each GPU family."""
    groups: dict[tuple[str, str], list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.use.op, f"`{verdict.use.variant.name}`"].append(verdict)
    rows = []
    for key, group in groups.items():
        columns = ([verdict for verdict in group if verdict.use.gpu_family == name] for name in gpu_families)
        rows.append((*key, *map(_cell, columns)))
    return table(("Op", "Kernel", *gpu_families), rows)


def _cell(verdicts: list[Verdict]) -> str:
    binaries = [verdict.binary for verdict in verdicts if verdict.binary]
    if not verdicts or len(binaries) < len(verdicts):
        return "**not built**" if verdicts else "-"
    notes = ["DPAS"] if all(binary.dpas for binary in binaries) else []
    if any(binary.block_loads for binary in binaries):
        notes.append("2D")
    spill, registers = max(binary.spilled_bytes for binary in binaries), max(binary.registers for binary in binaries)
    count = f" ({len(binaries)})" if len(binaries) > 1 else ""
    return " ".join((f"{spill:,} / {registers}", *notes)) + count


def line(verdict: Verdict) -> str:
    """Describes one build, with the details needed to find its launch."""
    use, binary = verdict.use, verdict.binary
    outcome = verdict.failure or verdict.warning or f"{binary}, in {binary.folder}"
    level = "FAILED" if verdict.failure else "WARNING" if verdict.warning else "ok"
    settings = " ".join(f"{key}={value}" for key, value in use.variant.settings.items())
    return f"{level} {use.variant.name} on {use.gpu_family}: {outcome}\n    {use.op}: {use.call}\n    {settings}"
