"""Compile every kernel for Intel's GPU families, as its wrapper launches it at real models' shapes."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sglang_xpu.ops.models import MODELS
from tools.intel import compiler, launches, report, selection, toolchain
from tools.intel.verdict import judge


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.intel", description=__doc__)
    selection.add_arguments(parser)
    parser.add_argument("-f", "--family", action="append", choices=compiler.FAMILIES, help="may be repeated")
    parser.add_argument("-m", "--model", action="append", choices=[model.name for model in MODELS])
    parser.add_argument("-k", "--kernel", default="", help="only kernels whose name holds this")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every build")
    args = parser.parse_args(argv)
    families = args.family or compiler.FAMILIES
    models = [model for model in MODELS if not args.model or model.name in args.model]

    start = time.monotonic()
    uses = [
        use
        for op in selection.chosen(parser, args.ops)
        for family in families
        for use in launches.uses(op, family, models)
        if args.kernel in use.variant.name
    ]
    if not uses:
        parser.error("no kernel is launched for this choice of ops, families, models and kernels")
    print(f"{len(uses)} builds with {toolchain.describe()}", flush=True)
    verdicts = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for verdict in pool.map(judge, uses):
            verdicts.append(verdict)
            if verdict.failure or verdict.warning or args.verbose:
                print(report.line(verdict), flush=True)
    print("\nMost bytes spilled / most registers (variants)\n")
    print(report.by_kernel(verdicts, families, lambda verdict: verdict.use.op))
    failures = sum(bool(verdict.failure) for verdict in verdicts)
    print(f"\n{failures} of {len(verdicts)} builds failed, in {time.monotonic() - start:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
