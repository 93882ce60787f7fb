"""Hands SGLang's loader the weights of the GGUF files that a folder stands for."""

from collections.abc import Callable, Iterator
from typing import Any

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.weights.gguf import folder


def _read(read: Callable[..., Iterator[Any]], loader: Any, source: Any, **options: Any) -> Iterator[Any]:
    if not folder.stands_for_gguf(source.model_or_path):
        return read(loader, source, **options)
    return ((source.prefix + name, weight) for name, weight in folder.weights(source.model_or_path))


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader.DefaultModelLoader._get_weights_iterator",
        "self, source, resolved_source, startup_prefetch_started, startup_prefetch_active",
        "around",
        reason="The folder that stands for a GGUF file has no weights files of its own.",
        until="A platform can supply the configuration, the tokenizer and the weights of a model's path.",
        hook=_read,
    ),
)
