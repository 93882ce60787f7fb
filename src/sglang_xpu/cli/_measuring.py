"""The options and checks that `tune` and `bench` share. Both need a real GPU and a model's layers."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_xpu import device, integration, settings
from sglang_xpu.bench import checkpoints, shapes
from sglang_xpu.cli import Stop, require_settings
from sglang_xpu.errors import brief
from sglang_xpu.ops.core.spec import Specs

DEFAULT = shapes.LLAMA_8B


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="PATH", help=f"as for --model-path; by default, {DEFAULT.name}'s shapes")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float16", "bfloat16", "float32"])
    parser.add_argument("--quantization", type=str.lower, choices=["int4", "fp8"], help="as for the server")
    parser.add_argument("--tp-size", type=_positive, default=1, metavar="N", help="as for the server")
    parser.add_argument("--max-lora-rank", type=_positive, default=16, metavar="N", help="as for the server")


def flags(args: argparse.Namespace) -> dict[str, Any]:
    """Returns --dtype, --quantization and --tp-size as keyword arguments of SGLang's `ServerArgs`."""
    return {"dtype": args.dtype, "quantization": args.quantization, "tp_size": args.tp_size}


def specs(args: argparse.Namespace) -> Specs:
    """Returns the layer specs of rank 0 of a server with these options, and with LoRA on every module."""
    if args.model is None and args.tp_size > 1:
        raise Stop("--tp-size needs --model.")
    if why := integration.why_inactive():
        raise Stop(f"The plugin is off: {why}.")
    with tempfile.TemporaryDirectory() as folder, output_to_stderr():
        integration.activate()
        from sglang_xpu.integration.core import unloaded

        path = args.model or checkpoints.write_model(Path(folder, "model"), DEFAULT, layers=1)
        try:
            return unloaded.specs(str(path), args.max_lora_rank, **flags(args))
        except Exception as error:
            raise Stop(f"SGLang cannot build a language model from {str(path)!r}: {brief(error)}") from None


def require_gpu() -> None:
    require_settings()
    if not device.present():
        raise Stop(f"torch sees no {settings.device_kind().upper()} device, and `sglang-xpu doctor` says why.")
    if device.interpreted():
        raise Stop("Triton is interpreted here, so times would say nothing about a GPU.")


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Redirects standard output to standard error, subprocesses' included, so that SGLang cannot spoil the report."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
