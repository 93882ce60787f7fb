"""Checks the weights files once SGLang has found or downloaded them, and before it reads any."""

from typing import Any

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.checkpoint import files


def _check(found: tuple[str, list[str], bool], *args: Any, **kwargs: Any) -> tuple[str, list[str], bool]:
    folder, paths, use_safetensors = found
    return folder, files.choose_and_check(paths), use_safetensors


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader.DefaultModelLoader._prepare_weights",
        "self, model_name_or_path, revision, fall_back_to_pt, allow_patterns_overrides, safetensors_index_file, "
        "verify_checksum",
        "after",
        reason="SGLang reads every file that it finds, and its error for a damaged one names none.",
        until="SGLang reads the files that transformers would, and names one that it cannot.",
        hook=_check,
    ),
)
