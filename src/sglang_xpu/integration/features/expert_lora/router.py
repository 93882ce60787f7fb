"""LoRA on an MoE layer's router, which peft adapts for `all-linear`. SGLang can wrap it, but does not know its name."""

import argparse

import torch

from sglang_xpu.integration.core.seam import Seam

ROUTER = "gate"
# These call their router as a module. Others read its weight themselves, and would pass its LoRA by.
BLOCKS = ("MixtralMoE", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
KNOWN = "SGLang counts the router among its LoRA targets."


def _with_router(targets: set[str], model: torch.nn.Module) -> set[str]:
    return targets | {ROUTER} if any(type(module).__name__ in BLOCKS for module in model.modules()) else targets


def _offer_router(result: None, parser: argparse.ArgumentParser) -> None:
    flag = parser._option_string_actions["--lora-target-modules"]
    flag.choices = [*(flag.choices or ()), ROUTER]


SEAMS = (
    Seam(
        "sglang.srt.server_args.ServerArgs.add_cli_args",
        "parser",
        "after",
        reason="Lets --lora-target-modules name the router.",
        until=KNOWN,
        hook=_offer_router,
    ),
    Seam(
        "sglang.srt.lora.utils.auto_detect_lora_target_modules",
        "model",
        "after",
        reason="Adds the router to the modules that can take LoRA.",
        until=KNOWN,
        hook=_with_router,
    ),
    Seam(
        "sglang.srt.lora.utils.REPLICATED_LINEAR_LORA_NAMES",
        None,
        "register",
        reason="Every tensor-parallel rank holds the whole router.",
        until=KNOWN,
        hook=lambda names: names.append(ROUTER),
    ),
)
