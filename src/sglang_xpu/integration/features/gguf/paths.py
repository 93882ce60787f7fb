"""Replaces each GGUF model in a launch's arguments with the folder that stands for it."""

import logging
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.gguf import folder
from sglang_xpu.weights.refusal import Refusal

logger = logging.getLogger(__name__)


def _use_folders(server_args: Any) -> None:
    args, changes = resolving_view(server_args), dict[str, Any]()
    if found := folder.for_model(args.model_path, args.revision, args.download_dir):
        logger.info("sglang-xpu: the configuration and the tokenizer of %s are in %s.", args.model_path, found)
        if args.load_format not in ("auto", "gguf", "dummy"):
            raise Refusal(f"--load-format {args.load_format} cannot read a GGUF file. Leave it out.")
        changes["model_path"] = str(found)
        # Both flags would select SGLang's own GGUF code. The folder's config.json says whether it is quantised.
        changes |= {"load_format": "auto"} if args.load_format == "gguf" else {}
        changes |= {"quantization": None} if args.quantization == "gguf" else {}
        if args.served_model_name is None:
            changes["served_model_name"] = args.model_path
    others = {"tokenizer_path": args.revision, "speculative_draft_model_path": args.speculative_draft_model_revision}
    for field, revision in others.items():
        path = getattr(args, field)
        if path and (
            other := found if path == args.model_path else folder.for_model(path, revision, args.download_dir)
        ):
            changes[field] = str(other)
    if changes:
        declare_resolution(server_args, "sglang_xpu.gguf", **changes)


SEAMS = (
    Seam(
        "sglang.srt.arg_groups.model_path_hook.resolve_hf_gguf_model_path",
        "server_args",
        "before",
        reason="SGLang's GGUF code needs CUDA kernels, reads one file, and knows few architectures.",
        until="A platform can supply the configuration, the tokenizer and the weights of a model's path.",
        hook=_use_folders,
    ),
)
