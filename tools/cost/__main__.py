"""Prints the modelled time of some calls on an Intel GPU, and what bounds it. Nothing is measured."""

import argparse
import fnmatch
import json
import sys
from collections.abc import Sequence

from sglang_xpu import ops
from sglang_xpu.ops.core import tiles
from tools.cost import calls, report, workloads
from tools.cost.hardware import CARDS
from tools.cost.suites import SUITES
from tools.intel import toolchain


def _expanded(wanted: str) -> Sequence[str]:
    if wanted in SUITES:
        return SUITES[wanted].workloads
    if "*" not in wanted:
        workloads.named(wanted)
        return [wanted]
    if matches := fnmatch.filter((name for suite in SUITES.values() for name in suite.workloads), wanted):
        return matches
    raise workloads.UnknownWorkload(f"no workload of a suite matches {wanted!r}")


def _tiles(text: str) -> dict[str, dict[str, object]]:
    ops.declared()  # Importing the ops fills `tiles.TABLES`.
    chosen = json.loads(text)
    for name, values in chosen.items():
        if name not in tiles.TABLES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(tiles.TABLES)}")
        if unknown := values.keys() - tiles.TABLES[name].default.keys():
            raise argparse.ArgumentTypeError(f"{name} has no {', '.join(sorted(unknown))}")
    return chosen


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.cost",
        description=__doc__,
        epilog=f"The suites are {', '.join(SUITES)}.\n\n{workloads.__doc__}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help="a suite, a workload, or a pattern such as 'dense.*.16'"
    )
    parser.add_argument("--card", action="append", choices=CARDS, help="may be repeated; b580 by default")
    parser.add_argument("--tiles", type=_tiles, default={}, metavar="JSON", help="values to try, by tile table")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each kernel's counts and hot loops")
    args = parser.parse_args(argv)
    try:
        names = list(dict.fromkeys(name for wanted in args.names for name in _expanded(wanted)))
    except workloads.UnknownWorkload as error:
        parser.error(str(error))

    for card in (CARDS[name] for name in args.card or ["b580"]):
        print(f"{card.name}. {report.HEADING}", flush=True)
        costs = {}
        with tiles.trying(args.tiles):
            for name in names:
                costs[name] = calls.cost(workloads.named(name), card)
                print(report.call(name, costs[name], args.verbose), flush=True)
        results = [
            (suite, {name: suite.judged(costs[name]) for name in suite.workloads if name in costs})
            for suite in SUITES.values()
            if suite.goal and costs.keys() & suite.workloads
        ]
        if results:
            print(f"\n{report.goals(results)}\n")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except toolchain.ToolchainError as error:
        sys.exit(str(error))
