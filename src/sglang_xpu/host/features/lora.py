"""The LoRA back end `xpu`: its name, and its place as the default."""

import argparse
import logging
from collections.abc import Callable
from typing import Any

from sglang_xpu.host import own_code
from sglang_xpu.host.lora_backend import XpuLoRABackend
from sglang_xpu.host.seam import Seam

logger = logging.getLogger(__name__)

NAME = XpuLoRABackend.name
BASE = "sglang.srt.lora.backend.base_backend.BaseLoRABackend"
NO_DEFAULT = "The flag's default becomes None, so that a platform can tell it from an explicit csgmv."
PUBLIC = "The back end interface is declared stable."


def _register(register_lora_backend: Callable[[str], Any]) -> None:
    register_lora_backend(NAME)(lambda: XpuLoRABackend)


def _command_line_default(result: None, parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(lora_backend=NAME)


def _keyword_default(server_args_class: type, kwargs: dict[str, Any]) -> None:
    kwargs.setdefault("lora_backend", NAME)


SEAMS = (
    Seam(
        "sglang.srt.lora.backend.lora_registry.register_lora_backend",
        "name",
        "register",
        reason="Adds the back end.",
        until="Never: this is SGLang's registry.",
        hook=_register,
    ),
    Seam(
        "sglang.srt.arg_groups.choices.LORA_BACKEND_CHOICES",
        None,
        "register",
        reason="Lets --lora-backend take its name.",
        until="The flag's choices come from the registry.",
        hook=lambda choices: choices.append(NAME),
    ),
    Seam(
        "sglang.srt.server_args.ServerArgs.add_cli_args",
        "parser",
        "after",
        reason="Makes it the command line's default.",
        until=NO_DEFAULT,
        hook=_command_line_default,
        family="lora",
    ),
    Seam(
        "sglang.srt.server_args.reject_removed_kwargs",
        "server_args_class, kwargs",
        "before",
        reason="Makes it the default of sglang.Engine, whose keywords pass through here.",
        until=NO_DEFAULT,
        hook=_keyword_default,
        family="lora",
    ),
    Seam(
        f"{BASE}.prepare_lora_batch",
        "self, forward_batch, weight_indices, lora_ranks, scalings, use_decode_cuda_graph, use_prefill_cuda_graph",
        "rely",
        reason="The back end overrides it.",
        until=PUBLIC,
    ),
    Seam(
        f"{BASE}.forward_with_base",
        "self, layer, x, base_fn, lora_a, lora_b, output_offset, offsets, all_reduce, kind, pruned_batch_info",
        "rely",
        reason="The back end overrides it.",
        until=PUBLIC,
    ),
)


def resolve_arguments(server_args: Any) -> None:
    if not (server_args.enable_lora or (server_args.enable_lora is None and server_args.lora_paths)):
        return
    backend, ours = server_args.lora_backend, not own_code.keeps("lora")
    if backend == "triton_v2" and server_args.device == "xpu":
        raise ValueError(
            "--lora-backend triton_v2 runs only on CUDA: on an XPU it would fail at the first request. "
            "Leave the flag out, or use xpu, triton, csgmv or torch_native."
        )
    if backend == NAME and not ours:
        raise ValueError("--lora-backend xpu asks for our LoRA, but SGLANG_XPU_PROVIDER leaves lora to SGLang.")
    if backend == "csgmv" and ours and server_args.launch_command is None:
        logger.warning(
            "sglang-xpu: this ServerArgs was built beforehand, so it keeps lora_backend='csgmv', which may be just "
            "SGLang's default. Build it with lora_backend='xpu' to use ours."
        )
