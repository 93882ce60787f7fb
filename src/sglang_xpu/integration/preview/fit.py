"""Works out whether a model fits the GPU, and how much KV cache is left. SGLang's own code sizes the pools."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator, mm_runtime_reservation_gb
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor.model_runner_components.layer_setup import resolve_layer_indices
from sglang.srt.model_executor.model_runner_components.load_model_utils import resolve_sliding_window_size
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import resolve_spec_aux_hidden_state_config
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch.utils._pytree import tree_leaves

from sglang_xpu import settings
from sglang_xpu.integration.core import unloaded
from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.core.seam import relies_on
from sglang_xpu.integration.features.memory import shortfall
from sglang_xpu.integration.features.memory.budget import GIB

SEAMS = (
    relies_on(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._handle_max_mamba_cache",
        "self, total_rest_memory",
        "Takes the recurrent state's share from the memory that is left.",
    ),
)


@dataclass(frozen=True)
class Fit:
    """The memory budget of one GPU."""

    free_gib: float
    weights_gib: float  # including the LoRA pool and a draft model
    cache_tokens: int  # the KV cache's capacity, or 0 if the model does not fit
    shortfall: str | None  # if the model does not fit: a message that says by how much, and what would help


def of(layers: Layers) -> Fit:
    lora_pool = vars(layers.lora.memory_pool) if layers.lora else {}
    held = {*layers.model.parameters(), *layers.model.buffers(), *filter(torch.is_tensor, tree_leaves(lora_pool))}
    held |= _draft_tensors(layers)
    free, weights = shortfall.free_gib(), sum(tensor.nbytes for tensor in held) / GIB
    weights -= min(runtime_context.get_exec().offload.cpu_offload_gb, weights)
    left_gib = free * runtime_context.get_schedule().mem_fraction_static - weights
    if left_gib < shortfall.MIN_CACHE_GIB:
        why = shortfall.DoesNotFit(free, weights, shortfall.savings_gib(layers.model, layers.config))
        return Fit(free, weights, 0, str(why).removeprefix("sglang-xpu: "))
    transport, configurator = runtime_context.get_mm().mm_feature_transport, _configurator(layers)
    left_gib -= mm_runtime_reservation_gb(is_multimodal=layers.config.is_multimodal, mm_feature_transport=transport)
    if configurator.mambaish_config is not None:
        try:
            left_gib = configurator._handle_max_mamba_cache(left_gib)
        except RuntimeError as error:  # no request's state fits, and SGLang names the flags that would help
            return Fit(free, weights, 0, str(error))
    return Fit(free, weights, configurator.config_from_budget(int(left_gib * GIB)).max_total_num_tokens, None)


def _algorithm() -> Any:
    return SpeculativeAlgorithm.from_string(runtime_context.get_spec().speculative_algorithm)


def _draft_tensors(layers: Layers) -> set[torch.Tensor]:
    """Returns the tensors of the draft model, without the embedding and the head that it borrows."""
    if (draft := unloaded.draft(layers.config)) is None:
        return set()
    has_own_head = _algorithm().is_eagle3() and not getattr(draft, "load_lm_head_from_target", False)
    borrowed = {
        module.weight
        for module in draft.modules()
        if isinstance(module, VocabParallelEmbedding)
        and module.embedding_dim == layers.config.hidden_size
        and not (_algorithm().is_standalone() or (has_own_head and isinstance(module, ParallelLMHead)))
    }
    return {*draft.parameters(), *draft.buffers()} - borrowed


def _configurator(layers: Layers) -> Any:
    """Builds SGLang's pool sizer as a model runner would, without the parts that only allocation needs."""
    model, config, parallel = layers.model, layers.config, runtime_context.get_parallel()
    label, dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=runtime_context.get_model().kv_cache_dtype,
        quant_config=getattr(model, "quant_config", None),
        model_dtype=config.dtype,
        is_draft_worker=False,
        is_dflash=False,
        speculative_draft_attention_backend=None,
        model_config=config,
    )
    absent = "forward_stream", "req_to_token_pool", "sampling_params_pool", "token_to_kv_pool_allocator"
    return KVCacheConfigurator(
        device=settings.device_kind(),
        gpu_id=0,
        attn_dp_size=parallel.attn_dp_size,
        pp_size=parallel.pp_size,
        pp_group=parallel.pp_group,
        model=model,
        model_config=config,
        server_args=runtime_context.get_server_args(),
        kv_cache_dtype=dtype,
        kv_cache_dtype_str=label,
        model_dtype=config.dtype,
        page_size=runtime_context.get_schedule().page_size,
        sliding_window_size=resolve_sliding_window_size(model, config),
        spec_algorithm=_algorithm(),
        is_draft_worker=False,
        post_capture_kv_active=False,
        spec_aux_config=resolve_spec_aux_hidden_state_config(
            server_args=runtime_context.get_server_args(),
            model_config=config,
            spec_algorithm=_algorithm(),
            is_draft_worker=False,
        ),
        is_hybrid_swa=config.is_hybrid_swa,
        is_hybrid_swa_compress=config.is_hybrid_swa_compress,
        use_mla_backend=config.attention_arch == AttentionArch.MLA,
        layer_info=resolve_layer_indices(model=model, model_config=config, is_draft_worker=False),
        memory_pool_config=None,
        **dict.fromkeys(absent),
    )
