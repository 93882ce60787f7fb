"""The command-line arguments that select ops and kernels, which the compile and execute tools share."""

import argparse
from collections.abc import Sequence

from sglang_xpu import ops
from sglang_xpu.ops.core.op import Op


def add_arguments(parser: argparse.ArgumentParser, gpu_families: Sequence[str], others: Sequence[str] = ()) -> None:
    """Adds the arguments. `others` are names that the caller accepts besides those of ops."""
    names = sorted({name for op in ops.declared().values() for name in (op.name, op.family)} | set(others))

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return name

    parser.add_argument("ops", nargs="*", type=known, metavar="OP", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument(
        "-c", "--chip", dest="gpu_family", action="append", choices=gpu_families, help="may be repeated"
    )
    parser.add_argument("-k", "--kernel", default="", help="only kernels whose name contains this")
    parser.add_argument("-v", "--verbose", action="store_true", help="also print a line for each success")


def chosen(names: Sequence[str]) -> list[Op]:
    return [op for op in ops.declared().values() if not names or op.name in names or op.family in names]
