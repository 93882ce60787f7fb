"""Decides which models and KV caches our attention kernels support. SGLang's own kernels serve the rest."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, NoOpMHATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel

from sglang_xpu import ops, providers
from sglang_xpu.ops.paged_attention.spec import E4M3, E5M2

FAMILY = "paged_attention"
CACHE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, E4M3, E5M2)
CACHE_DTYPE_FLAGS = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")  # the values of --kv-cache-dtype for those

# Prefixes of the names of SGLang's model modules. These models add a bias to the scores, ask for the log-sum-exp, or
# read the backend's own metadata. Their layers do not show this before the first call.
UNSUPPORTED_MODELS = ("inkling", "iquest_q1", "dots3", "sarvam_moe", "unlimited_ocr")
# The same models, and Grok for its attention temperature, by the start of their architectures' names in lower case.
UNSUPPORTED_ARCHITECTURES = ("inkling", "iquestq1", "dots3", "sarvam", "unlimitedocr", "grok")
# The kinds of speculation whose drafts use the model's page table as it is. SGLang resolves NEXTN to EAGLE.
SHARED_TABLE_ALGORITHMS = ("EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


def left_to_sglang() -> bool:
    """Whether SGLANG_XPU_PROVIDER gives attention, or any one paged attention op, to SGLang. Either disables ours."""
    names = [name for name, op in ops.declared().items() if op.family == FAMILY]
    return providers.requested_provider("attention") == "sglang" or "sglang" in map(providers.requested_provider, names)


def expected_to_serve(flags: Any, model_config: Any) -> bool:
    """Predicts `why_not_model` and `why_not_cache` in the launcher, which has only the flags and the configuration."""
    architecture = model_config.hf_config.architectures[0].lower()
    return not (
        left_to_sglang()
        or flags.dllm_algorithm is not None
        or flags.dcp_size > 1
        or architecture.startswith(UNSUPPORTED_ARCHITECTURES)
        or flags.enable_unified_memory
        or flags.enable_page_major_kv_layout
        or envs.SGLANG_USE_HND_KVCACHE.get()
        or flags.kv_cache_dtype not in CACHE_DTYPE_FLAGS
    )


def why_not_model(model: torch.nn.Module) -> str | None:
    if left_to_sglang():
        return "SGLANG_XPU_PROVIDER says so"
    if get_exec().dllm.dllm_algorithm is not None:
        return "this is a diffusion language model"
    if get_parallel().attn_dcp_size > 1:
        return "the context is divided among GPUs"
    if type(model).__module__.removeprefix("sglang.srt.models.").startswith(UNSUPPORTED_MODELS):
        return f"{type(model).__name__} needs options that our kernels lack"
    for layer in (module for module in model.modules() if isinstance(module, RadixAttention)):
        if layer.xai_temperature_len > 0 or layer.window_anchor_at_start or layer.out_dtype:
            return "the model has a position-dependent temperature, an anchored window or a different output dtype"
    return None


def why_not_cache(runner: Any) -> str | None:
    """Returns why our kernels cannot read this model runner's KV cache, or None if they can."""
    pool = runner.token_to_kv_pool
    target_ids = getattr(pool, "follows_target_swa_ids", False)
    if runner.runner_ids.is_translating or target_ids or getattr(runner.token_to_kv_pool_allocator, "swa_req_ring", 0):
        return "the KV cache renumbers its slots"
    for sub_pool in pool.layer_router.sub_pools():
        view = pool.layer_router.view(sub_pool.name)
        if type(view) not in (MHATokenToKVPool, MLATokenToKVPool, NoOpMHATokenToKVPool):
            return f"the KV cache is a {type(view).__name__}"
        if getattr(view, "kv_cache_layout", "nhd") != "nhd":
            return f"the KV cache has the layout {view.kv_cache_layout}"
        if view.dtype not in CACHE_DTYPES or getattr(view, "is_quantized_kv_cache", False):
            return "the KV cache is quantised in blocks"
    return None
