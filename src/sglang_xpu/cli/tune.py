"""Find each op's fastest tile sizes and provider on this GPU, and save them for the server.

Only candidates that match the op's reference are kept. You can stop it at any time, and the next run resumes there.
"""

import argparse
import time

from sglang_xpu import ops
from sglang_xpu.bench.tuner import OVERLAP, Tuner
from sglang_xpu.cli import Stop, _measuring, minutes
from sglang_xpu.ops.core.spec import of_kind
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.providers import tuned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _measuring.add_model_arguments(parser)
    parser.add_argument("--minutes", type=minutes, default=5, metavar="N", help="how long to go on (default: 5)")


def run(args: argparse.Namespace) -> int:
    _measuring.require_gpu()
    end, specs = time.monotonic() + args.minutes * 60, _measuring.specs(args)
    file = tuned.path(of_kind(tuned.ModelSizes, specs)[0] if args.model else None)
    if not (args.model or args.quantization):  # the file is for any model, so tune the quantised matmuls too
        specs += tuple(of_kind(QuantMatmul, ops.examples()[_measuring.DEFAULT.name]))
    try:
        tuner = Tuner(specs, file)
        steps = tuner.steps()
        for count, step in enumerate(steps, 1):
            # The steps that try LoRA on a second stream sort last, where a short run would never reach them.
            if time.monotonic() < end or step.name == OVERLAP:
                print(f"[{count}/{len(steps)}] {step.key}:", end=" ", flush=True)
                print(tuner.take(step))
        left = len(tuner.steps())
    except (OSError, ValueError) as error:
        raise Stop(str(error)) from None
    print(f"Out of time, with {left} left to try. Run this again to go on." if left else "Everything has been tried.")
    print(f"The server will use {file}. To start again, delete it.")
    return 0
