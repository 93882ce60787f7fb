"""Compiles every kernel for Intel's GPUs, in each variant that its op launches for real models' shapes."""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from sglang_xpu import ops
from sglang_xpu.ops.core.op import Op
from sglang_xpu.ops.core.spec import Specs
from tools.intel import compiler, launches, report, runs, selection, sglang_experts, sglang_kernels, toolchain
from tools.intel.launches import Use
from tools.intel.verdict import judge


def _in_both_dtypes(op: Op, models: dict[str, Specs]) -> dict[str, Specs]:
    """Adds each layer's other 16-bit dtype, because the compiler has faults that only one of them meets."""
    return {
        name: (*specs, *(layer for layer in runs.in_every_dtype(op, specs) if layer.dtype.itemsize == 2))
        for name, specs in models.items()
    }


def _uses(args: argparse.Namespace, gpu_families: Sequence[str]) -> Iterator[Use]:
    models = {name: specs for name, specs in ops.examples().items() if not args.model or name in args.model}
    for op in selection.chosen(args.ops):
        for gpu_family in gpu_families:
            yield from launches.uses(op, gpu_family, _in_both_dtypes(op, models) if gpu_family == "bmg" else models)
    if "sglang_attention" in args.ops or not args.ops:
        yield from sglang_kernels.attention(gpu_families, models)
    if "sglang_experts" in args.ops:  # SGLang's tiles spill enough to compile slowly.
        yield from sglang_experts.uses(gpu_families, models)
    if "sglang_request" in args.ops or not (args.ops or args.model or args.kernel):  # This starts an engine.
        yield from sglang_kernels.bookkeeping(gpu_families)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.intel", description=__doc__)
    selection.add_arguments(
        parser, compiler.GPU_FAMILIES, others=("sglang_attention", "sglang_experts", "sglang_request")
    )
    parser.add_argument("-m", "--model", action="append", choices=list(ops.examples()), help="may be repeated")
    args = parser.parse_args(argv)
    gpu_families = args.gpu_family or compiler.GPU_FAMILIES

    start = time.monotonic()
    print(f"Compiling with {toolchain.describe()}", flush=True)
    verdicts = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for verdict in pool.map(judge, (use for use in _uses(args, gpu_families) if args.kernel in use.variant.name)):
            verdicts.append(verdict)
            if verdict.failure or verdict.warning or args.verbose:
                print(report.line(verdict), flush=True)
    if not verdicts:
        parser.error("no kernel is launched for this choice of ops, GPU families, models and kernels")

    print("\nMost bytes spilled / most registers (variants)")
    for ours in True, False:
        if part := [verdict for verdict in verdicts if verdict.use.ours == ours]:
            print(f"\n{report.by_kernel(part, gpu_families)}")
    failures = sum(bool(verdict.failure) for verdict in verdicts)
    print(f"\n{failures} of {len(verdicts)} builds failed, in {time.monotonic() - start:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
