"""What `tune` and `bench` share: a real GPU, and a model's sizes."""

import argparse
import dataclasses

import torch
import triton

from sglang_xpu import device, settings
from sglang_xpu.cli import Stop, require_settings
from sglang_xpu.ops.models import MODELS, Model


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="PATH", help=f"a folder or hub name; by default, {MODELS[0].name}'s shapes")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float16", "bfloat16", "float32"])
    parser.add_argument("--tp-size", type=_positive, default=1, metavar="N", help="as for the server")
    parser.add_argument("--max-lora-rank", type=_positive, default=16, metavar="N", help="as for the server")


def model(args: argparse.Namespace) -> Model:
    if args.model is None:
        if args.tp_size > 1:
            raise Stop("--tp-size needs --model.")
        dtype = MODELS[0].dtype if args.dtype == "auto" else getattr(torch, args.dtype)
        return dataclasses.replace(MODELS[0], dtype=dtype, lora_rank=args.max_lora_rank)
    from sglang_xpu.bench import configs

    try:
        return configs.read(args.model, args.dtype, args.tp_size, args.max_lora_rank)
    except (OSError, ValueError, AttributeError) as error:
        raise Stop(f"{args.model!r} has no language model's config that can be read: {error}") from None


def require_gpu() -> None:
    require_settings()
    if not device.present():
        raise Stop(f"torch sees no {settings.device_kind().upper()} device, and `sglang-xpu doctor` says why.")
    if triton.knobs.runtime.interpret:
        raise Stop("Triton is interpreted here, so times would say nothing about a GPU.")
