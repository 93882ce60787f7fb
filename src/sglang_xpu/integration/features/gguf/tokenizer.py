"""Loads the tokenizer that was written for a GGUF file exactly as it was written."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerFast

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.gguf import folder


def _load(load: Callable[..., Any], tokenizer_name: str, *args: Any, **options: Any) -> Any:
    if folder.stands_for_gguf(tokenizer_name):
        return PreTrainedTokenizerFast.from_pretrained(tokenizer_name, *args, **options)
    return load(tokenizer_name, *args, **options)


SEAMS = tuple(
    Seam(
        f"sglang.srt.hf_transformers.tokenizer.{name}",
        "tokenizer_name, *args, **common_kwargs",
        "around",
        reason="For Qwen's architectures, AutoTokenizer replaces the normalizer and the pre-tokenizer with its own.",
        until="transformers lets a folder insist on its tokenizer.json.",
        hook=_load,
    )
    for name in ("_auto_tokenizer_from_pretrained", "_resolve_tokenizers_backend")
)
