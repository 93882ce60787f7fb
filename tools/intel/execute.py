"""Runs the ops' cases as Battlemage machine code in an interpreter, and compares the results with the references."""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from sglang_xpu import device
from sglang_xpu.bench import tables
from sglang_xpu.ops.core.compare import compare
from tools.intel import interpret, runs, selection, toolchain
from tools.intel.runs import Run

_waiting: list[Run] = []  # Cases do not pickle, so the forked workers find them here.


@dataclass(frozen=True)
class Outcome:
    seconds: float
    error: float = 0.0  # As a fraction of the tolerance.
    failure: str | None = None


def check(run: Run) -> Outcome:
    """Calls the op's own wrapper, and compares its results with the reference's at the op's own tolerance."""
    start = time.monotonic()
    try:
        with interpret.running(device.FAMILIES[run.gpu_family]):
            error = compare(run.op, run.case, run.op.triton, "cpu")
    except Exception as failure:  # One broken case must not hide the others' results.
        return Outcome(time.monotonic() - start, failure=f"{type(failure).__name__}: {failure}")
    return Outcome(time.monotonic() - start, error)


def _check_in_workers(chosen: list[Run], workers: int) -> Iterator[Outcome]:
    _waiting[:] = chosen
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker) as pool:
        yield from pool.map(_check_waiting, range(len(chosen)))


def _start_worker() -> None:
    torch.set_num_threads(1)
    # This makes `torch.empty` fill its result with NaN, so a read of it shows, and a launch's inputs always hash alike.
    torch.use_deterministic_algorithms(True, warn_only=True)


def _check_waiting(index: int) -> Outcome:
    return check(_waiting[index])


def _choose(args: argparse.Namespace) -> Iterator[Run]:
    for op in selection.chosen(args.ops):
        matching = [
            run
            for gpu_family in args.gpu_family or runs.GPU_FAMILIES
            for run in runs.every(op, gpu_family, more_edges=args.all or args.edges)
            if args.case in run.case.name and any(args.kernel in name for name, _ in run.kernels)
        ]
        if args.edges:
            yield from (run for run in matching if run.is_edge)
        else:
            yield from matching if args.all else runs.fewest(matching)


def _table(outcomes: list[tuple[Run, Outcome]]) -> str:
    rows = []
    for name in dict.fromkeys(run.op.name for run, _ in outcomes):
        own = [(run, outcome) for run, outcome in outcomes if run.op.name == name]
        kernels = ", ".join(sorted({f"`{kernel}`" for run, _ in own for kernel, _ in run.kernels}))
        errors = [outcome.error for _, outcome in own if not outcome.failure]
        rows.append((name, kernels, f"{len(errors)} of {len(own)}", f"{max(errors):.0%}" if errors else "-"))
    return tables.table(("Op", "Kernels", "Correct runs", "Worst error / tolerance"), rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.intel.execute", description=__doc__)
    selection.add_arguments(parser, runs.GPU_FAMILIES)
    parser.add_argument("--case", default="", help="only cases whose name contains this, such as ' float16'")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--all", action="store_true", help="run every case, and not one for each kernel and dtype")
    amount.add_argument("--edges", action="store_true", help="run every edge case")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="the number of processes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    start = time.monotonic()
    print(f"Interpreting the machine code from {toolchain.describe()}", flush=True)
    chosen = list(_choose(args))
    if not chosen:
        parser.error("no case matches this choice of ops, GPU families, kernels and cases")

    outcomes = []
    for run, outcome in zip(chosen, _check_in_workers(chosen, args.jobs), strict=True):
        outcomes.append((run, outcome))
        if outcome.failure:
            print(f"FAILED {run}\n    {outcome.failure}", flush=True)
        elif args.verbose:
            print(f"ok {run}: {outcome.error:.0%} of the tolerance, in {outcome.seconds:.1f} s", flush=True)
    print(f"\n{_table(outcomes)}\n")

    unreached = set()
    if not (args.ops or args.gpu_family or args.kernel or args.case or args.edges):
        unreached = runs.kernels_in_source() - {name for run in chosen for name, _ in run.kernels}
    for name in sorted(unreached):
        print(f"FAILED {name}: no case of any op launches this kernel")
    failures = sum(bool(outcome.failure) for _, outcome in outcomes)
    print(f"{failures} of {len(outcomes)} runs failed, in {time.monotonic() - start:.0f} s.")
    return int(bool(failures or unreached))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
