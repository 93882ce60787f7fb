"""Reads a `PagedAttention` spec from each of SGLang's attention layers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.runtime_context import attention_backends, get_exec, get_model, get_schedule, get_spec

from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.features.attention import scope
from sglang_xpu.ops.paged_attention.spec import PagedAttention

SINK_ATTRIBUTES = ("sinks", "attention_sink_bias", "softmax_offset")


def _cache_kind(config: Any, parent: Any, layer: RadixAttention) -> Any:
    if get_schedule().prefill_only_disable_kv_cache:
        return "none"
    if config.attention_arch == AttentionArch.MLA:
        return "none" if layer is getattr(parent, "attn_mha", None) else "latent"
    return "shared" if layer.is_cross_attention or getattr(parent, "is_kv_shared_layer", False) else "own"


def _has_image_spans(layers: Layers, windowed: bool) -> bool:
    """Whether an image's tokens attend to each other in both directions.

    They do in every layer of Gemma 3, and in Gemma 4's sliding-window layers if its configuration asks for it.
    """
    if not hasattr(layers.model, "prepare_attn_masks"):
        return False
    text = layers.config.hf_text_config
    return "gemma4" not in text.model_type or (text.use_bidirectional_attention == "vision" and windowed)


def _page_size(config: Any) -> int:
    """Returns how many tokens lie in consecutive slots, in each of a request's pages from its first token on."""
    if config.is_encoder_decoder:  # the decoder's tokens follow the encoder's, from the middle of a page
        return 1
    if config.is_draft_model and get_spec().speculative_algorithm not in scope.SHARED_TABLE_ALGORITHMS:
        return 1
    return get_schedule().page_size


def with_parents(layers: Layers) -> Iterator[tuple[Any, RadixAttention]]:
    """Yields (parent module, attention layer) pairs. SGLang's transformers backend keeps its layers in a dict."""
    yield from layers.with_parents(RadixAttention)
    for module in layers.model.modules():
        if isinstance(kept := getattr(module, "attention_instances", None), dict):
            yield from ((module, layer) for layer in kept.values())


def describe(layers: Layers, parent: Any, layer: RadixAttention) -> PagedAttention:
    """Returns a layer's spec, without the fields that `with_cache` sets. `parent` is the module that holds it."""
    config = layers.config
    window = max((layer.sliding_window_size or -1) + 1, 0)  # ours counts the query's own key; 0 is no window
    chunk = (config.attention_chunk_size or 0) if layer.use_irope and not window else 0
    sinks = [found for name in SINK_ATTRIBUTES if (found := getattr(parent, name, None)) is not None]
    cache = _cache_kind(config, parent, layer)
    return PagedAttention(
        layers.dtype,
        layer.tp_q_head_num,
        layer.tp_k_head_num,
        layer.qk_head_dim,
        layer.v_head_dim,
        cache=cache,
        causal=layer.attn_type != AttentionType.ENCODER_ONLY,
        window=window if window < config.context_len else 0,
        chunk=chunk if chunk < config.context_len else 0,
        cap=float(max(layer.logit_cap or 0, 0)),
        sinks=sinks[0].dtype if sinks else None,
        spans=_has_image_spans(layers, window > 0),
        drafts=get_spec().speculative_num_draft_tokens or 0,
        branches=config.is_draft_model,
        invariant=get_exec().deterministic.enable_deterministic_inference,
        page_size=1 if cache == "none" else _page_size(config),
    )


def with_cache(spec: PagedAttention, dtype: torch.dtype, mapped: bool) -> PagedAttention:
    """Adds the KV cache's dtype to a spec, and whether the layer's slots map to a separate sliding-window pool."""
    if spec.cache == "none":
        return spec
    return dataclasses.replace(spec, cache_dtype=None if dtype == spec.dtype else dtype, mapped=mapped)


def _cache_dtype(layers: Layers) -> torch.dtype:
    speculation = get_spec()
    return configure_kv_cache_dtype(
        server_args_kv_cache_dtype=get_model().kv_cache_dtype,
        quant_config=getattr(layers.model, "quant_config", None),
        model_dtype=layers.dtype,
        is_draft_worker=layers.config.is_draft_model,
        is_dflash=False,
        speculative_draft_attention_backend=speculation.speculative_draft_attention_backend,
        speculative_draft_kv_cache_dtype=speculation.speculative_draft_kv_cache_dtype,
        model_config=layers.config,
    )[1]


def is_supported(layers: Layers) -> bool:
    """Whether our kernels will serve this model, as far as that is known before its KV cache exists."""
    wanted = "triton" in attention_backends() and not scope.why_not_model(layers.model)
    return wanted and _cache_dtype(layers) in scope.CACHE_DTYPES


def read_specs(layers: Layers) -> Iterator[PagedAttention]:
    if not is_supported(layers):
        return
    dtype, config = _cache_dtype(layers), layers.config
    swa_layer_ids = (config.is_hybrid_swa and config.swa_attention_layer_ids) or ()
    for parent, layer in with_parents(layers):
        yield (spec := with_cache(describe(layers, parent, layer), dtype, layer.layer_id in swa_layer_ids))
        if layer.attn_type == AttentionType.DECODER_BIDIRECTIONAL:  # the backend decides later if it is causal
            yield dataclasses.replace(spec, causal=False)
