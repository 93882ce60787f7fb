"""Run a command, and every Python that it starts, on two Intel GPUs imitated on the CPU."""

import argparse
import os
import signal
import sys

from sglang_xpu import simulator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--card", type=str.lower, choices=simulator.CARDS, help="the card to imitate (default: b580)")
    parser.add_argument("program", metavar="COMMAND", type=_program, help="the program to run, such as python")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments")


def _program(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty. Name a program to run, such as python.")
    return text


def run(args: argparse.Namespace) -> int:
    print(simulator.NOTICE, file=sys.stderr, flush=True)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    try:
        os.execvpe(args.program, [args.program, *args.arguments], simulator.environment(os.environ, args.card))
    except OSError as error:
        print(f"sglang-xpu simulate: cannot run {args.program!r}: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
