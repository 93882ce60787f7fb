"""The part of the command line that both tools share: which ops."""

import argparse
from collections.abc import Sequence

from sglang_xpu import ops
from sglang_xpu.ops.spec import Op


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="an op or a family of ops; all if none is named")
    parser.add_argument("--docs", action="store_true", help="write the tables into docs/intel-compiler.md")


def chosen(parser: argparse.ArgumentParser, names: Sequence[str]) -> list[Op]:
    known = list(ops.declared().values())
    if unknown := set(names) - {name for op in known for name in (op.name, op.family)}:
        parser.error(f"no op is called {', '.join(sorted(unknown))}; there are {', '.join(op.name for op in known)}")
    return [op for op in known if not names or op.name in names or op.family in names]
