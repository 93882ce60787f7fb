"""Gives each attention layer the sliding window that its configuration means, and SGLang's kernels all of its keys.

A configuration's window counts the query's own key, and a layer's `sliding_window_size` does not. SGLang goes wrong in
three ways. Some models give their layers the configuration's number unchanged. Some give them no window. And its Triton
decode lists one key fewer than the layer should see.
"""

from collections.abc import Iterator
from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("sliding windows that are right", found_in=("1.0.1",))

# The model types to which transformers applies `sliding_window` and SGLang does not.
IGNORED_BY = (
    *("mistral", "ministral", "ministral3", "mixtral", "phi3", "phimoe", "smollm3", "starcoder2"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)


def _causal_layers(model: Any) -> Iterator[Any]:
    from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

    for module in model.modules():
        kept = getattr(module, "attention_instances", None)  # by SGLang's wrapper of transformers
        for layer in kept.values() if isinstance(kept, dict) else [module]:
            if isinstance(layer, RadixAttention) and layer.attn_type == AttentionType.DECODER:
                yield layer


def _sizes(model: Any) -> set[int]:
    return {layer.sliding_window_size for layer in _causal_layers(model) if (layer.sliding_window_size or 0) > 0}


def _mend_layers(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    config = model_config.hf_text_config
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None) or ()
    if not isinstance(window, int) or window < 2:
        return
    for layer in _causal_layers(model):
        listed = layer.layer_id < len(kinds)
        slides = kinds[layer.layer_id] == "sliding_attention" if listed else window < model_config.context_len
        ignored = config.model_type in IGNORED_BY and slides and layer.sliding_window_size == -1
        if ignored or layer.sliding_window_size == window:
            layer.sliding_window_size = window - 1


def _tell_the_runner(size: int | None, model: Any, model_config: Any) -> int | None:
    return max(_sizes(model), default=None) if size is None else size


def _keys(size: int | None, runner: Any) -> int | None:
    """A runner's window is either its layers' number or, already, the number of keys."""
    return size + 1 if size and size in _sizes(runner.model) else size


def _list_every_key(lengths: dict[str, int], backend: Any, model_runner: Any) -> dict[str, Any]:
    return {name: _keys(size, model_runner) for name, size in lengths.items()}


def _list_every_key_of_a_draft(result: None, backend: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
    backend.sliding_window_size = _keys(backend.sliding_window_size, model_runner)


_TRITON = "sglang.srt.layers.attention.triton_backend"
_LISTED = "SGLang's Triton decode lists as many keys as its prefill sees."

SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "after",
        reason="Some models ignore their configuration's window, and some make it one key too wide.",
        until="Every model gives its layers the configuration's window less one.",
        hook=_mend_layers,
    ),
    Seam(
        "sglang.srt.model_executor.model_runner_components.load_model_utils.resolve_sliding_window_size",
        "model, model_config",
        "after",
        reason="A back end lists a window's keys only if the runner has a window.",
        until="The runner takes its window from the layers.",
        hook=_tell_the_runner,
    ),
    Seam(
        f"{_TRITON}.TritonAttnBackend._window_lengths",
        "self, model_runner",
        "after",
        reason="Decode reads one key too few. The graphs' buffers take their sizes from here too.",
        until=_LISTED,
        hook=_list_every_key,
    ),
    Seam(
        f"{_TRITON}.TritonMultiStepDraftBackend.__init__",
        "self, model_runner, topk, speculative_num_steps",
        "after",
        reason="A draft's decode reads one key too few.",
        until=_LISTED,
        hook=_list_every_key_of_a_draft,
    ),
)
