"""Run what Intel's Triton makes of each op's small cases on Intel's CPU runtime, and compare with the reference."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from sglang_xpu import device, ops
from sglang_xpu.ops.compare import compare
from sglang_xpu.ops.spec import Case, Op
from tools.intel import compiler, launches, opencl, report, selection, toolchain

TIME_LIMIT = 180  # Seconds for a case. Nearly all of it goes on the runtime's own compile.


@dataclass(frozen=True)
class Outcome:
    error: float = 0.0  # As a share of the tolerance.
    kernels: frozenset[str] = frozenset()
    failure: str | None = None


def run(op: Op, case: Case, family: str) -> Outcome:
    """One case at a family's tiles, in this process."""
    runtime = opencl.Runtime()
    try:
        with device.assume(device.FAMILIES[family]), launches.diverted(runtime):
            error = compare(op, case, op.triton, "cpu")
    except Exception as failure:
        return Outcome(failure=f"{type(failure).__name__}: {failure}")
    return Outcome(error, frozenset(variant.name for variant in runtime.built))


def run_apart(op: Op, index: int, family: str) -> Outcome:
    """One of a declared op's edges in a process of its own: a wrong address is a crash here."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tools.intel.launches"])
    ours, theirs = context.Pipe()
    child = context.Process(target=_answer, args=(theirs, op.name, index, family))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(TIME_LIMIT) else Outcome(failure=f"no end in {TIME_LIMIT} s")
    except EOFError:
        child.join()
        return Outcome(failure=f"the process died with status {child.exitcode}")
    finally:
        child.kill()


def _answer(pipe: Connection, name: str, index: int, family: str) -> None:
    torch.set_num_threads(1)
    op = ops.declared()[name]
    pipe.send(run(op, op.edges[index], family))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.intel.execute", description=__doc__)
    selection.add_arguments(parser)
    parser.add_argument("-f", "--family", default="bmg", choices=compiler.FAMILIES, help="whose tiles to take")
    args = selection.parse(parser, argv)
    chosen = [op for op in selection.chosen(args.ops) if not op.declines(device.FAMILIES[args.family])]
    toolchain.triton_site(), toolchain.opencl_prefix()  # Unpacking must not count against a case's time.

    rows, failed = [], False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        pending = [[pool.submit(run_apart, op, index, args.family) for index in range(len(op.edges))] for op in chosen]
        for op, futures in zip(chosen, pending, strict=True):
            right = []
            for case, future in zip(op.edges, futures, strict=True):
                outcome = future.result()
                print(
                    f"{op.name} [{case.name}]: {f'FAILED: {outcome.failure}' if outcome.failure else 'ok'}", flush=True
                )
                right += [] if outcome.failure else [outcome]
            failed |= len(right) < len(op.edges)
            kernels = ", ".join(sorted({f"`{name}`" for outcome in right for name in outcome.kernels}))
            worst = f"{max(outcome.error for outcome in right):.0%}" if right else "-"
            rows.append((op.name, kernels, f"{len(right)} of {len(op.edges)}", worst))
    table = report.table(("Op", "Kernels that ran", "Cases right", "Worst error, of the tolerance"), rows)
    print(f"\n{table}")
    if args.docs:
        report.record("executed", table)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
