"""Fails if a hot loop that was free of shared memory has gained it.

A small change to a kernel can send a matmul's operand through shared memory. The results stay right and nothing spills,
but on Intel the kernel is then several times slower. `shared_memory_free.txt` lists the kernels that must stay free of
it, each with a workload that launches it.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tools.cost import calls, workloads
from tools.cost.hardware import B580
from tools.cost.profiles import Loop
from tools.intel import toolchain

LIST = Path(__file__).with_name("shared_memory_free.txt")
UPDATE = "python -m tools.cost.gate --update"

# One workload for each main loop. They are small, but every main loop in them makes several trips.
WATCHED = (
    *(f"decode.{model}.16x1024" for model in ("llama-1b", "llama-8b", "qwen-4b")),
    "decode-fp8.llama-8b.16x1024",
    "verify.llama-8b.16x1024",
    *(f"prefill.{model}.1024+4096" for model in ("llama-8b", "qwen-4b")),
    "prompt.llama-1b.1024",
    "gdn.qwen-4b.512",
    "bench.attention.dense.0",
    *(f"dense.{name}.28672x4096.{rows}" for name in workloads.FORMATS for rows in (1, 16, 256)),
    *(f"dense.{name}.28672x4096.{rows}" for name in ("q4_k", "q6_k", "iq4_xs") for rows in (1, 16)),
    *(f"experts.{layer}.{tokens}" for layer in ("int4.qwen-30b", "mxfp4.gpt-oss") for tokens in (32, 2048)),
)


def hot_loops(workload: str) -> dict[str, list[Loop]]:
    """Returns the hot loops of each of our kernels that a workload launches on a B580."""
    found: dict[str, list[Loop]] = {}
    for step in calls.cost(workloads.named(workload), B580).steps:
        if step.profile:
            found.setdefault(step.name, []).extend(step.profile.hot_loops)
    return found


def _free_kernels() -> Iterator[tuple[str, str]]:
    for workload in WATCHED:
        for kernel, loops in hot_loops(workload).items():
            if loops and not any(loop.trip.shared_messages for loop in loops):
                yield workload, kernel


def _failure(workload: str, kernel: str) -> str | None:
    loops = hot_loops(workload).get(kernel)
    if loops is None:
        return f"{workload} does not launch {kernel}"
    if not loops:  # The compiler may have unrolled it, and then the gate would see nothing.
        return f"{kernel} has no hot loop in {workload}"
    if most := max(loop.trip.shared_messages for loop in loops):
        return f"{kernel} has gained {most:.3g} shared-memory messages in each trip of a hot loop, in {workload}"
    return None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.cost.gate", description=__doc__)
    parser.add_argument("--update", action="store_true", help="list the kernels that are free of it as they are")
    listed = [tuple(line.split()) for line in LIST.read_text().splitlines()]
    if parser.parse_args(argv).update:
        free = list(_free_kernels())
        LIST.write_text("".join(f"{workload} {kernel}\n" for workload, kernel in free))
        for workload, kernel in (entry for entry in listed if entry not in free):
            print(f"Left the list: {kernel} in {workload}")
        print(f"{LIST.name} lists {len(free)} kernels.")
        return 0

    failures = [failure for entry in listed if (failure := _failure(*entry))]
    for failure in failures:
        print(f"FAILED {failure}")
    print(
        f"{len(listed) - len(failures)} of {len(listed)} listed kernels are free of shared memory in their hot loops."
    )
    if failures:
        print(f"`python -m tools.cost WORKLOAD --verbose` shows the loops. If the change is meant, run `{UPDATE}`.")
    return int(bool(failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
