"""Names the index of a sharded checkpoint in the error for a damaged one."""

from collections.abc import Callable
from typing import Any

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.refusal import Refusal


def _follow_index(follow: Callable[..., list[str]], paths: list[str], folder: str, index: str, **more: Any) -> Any:
    try:
        return follow(paths, folder, index, **more)
    except RuntimeError as error:  # SGLang names the shards that are missing
        raise Refusal(str(error)) from None
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{folder}/{index} is not a JSON object with a weight_map ({error!r}).") from None


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader.filter_duplicate_safetensors_files",
        "hf_weights_files, hf_folder, index_file, allow_patterns",
        "around",
        reason="The error for a damaged index names no file.",
        until="SGLang names it.",
        hook=_follow_index,
    ),
)
