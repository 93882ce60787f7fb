"""Makes pages of 64 tokens, or else 32 or 16, the default where our attention kernels serve and SGLang allows it.

A page's keys lie in consecutive slots, so the kernels read them with 2D block loads. With SGLang's default, pages of
one token, they gather each key, which takes several times as many instructions on an Intel GPU.
"""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of
from sglang.srt.arg_groups.overrides import (
    caller_supplied,
    declare_resolution,
    mamba_cache_chunk_size,
    model_config_of,
    resolution_result,
    resolved_view,
)
from sglang.srt.configs.hybrid_arch import mambaish_config

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.attention import MIN_PAGED_TOKENS, PAGE_SIZE, scope

logger = logging.getLogger(__name__)

MIN_PAGE_SIZE = 16  # the kernels gather keys from smaller pages
SPARE_WINDOW_PAGES = 4  # what the sliding-window pool needs beyond one window, for rounding and for admission
# Each of these flags shares the KV cache with another program or a store, whose page size must match.
SHARING_FLAGS = (
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_flexkv",
    "enable_unified_cache_external_linker",
    "radix_cache_backend",
    "kv_events_config",
)


def _window_pool_obstacles(flags: Any, model: Any, window_ratio: float) -> Iterator[str]:
    if not model.full_attention_layer_ids or flags.pp_size > 1:
        yield "SGLang has no pages for a worker whose layers all have a sliding window"
    window = model.sliding_window_size or model.attention_chunk_size or 0
    pool_tokens = (flags.max_total_tokens or math.inf) * window_ratio
    if pool_tokens < window + SPARE_WINDOW_PAGES * PAGE_SIZE:
        yield "--max-total-tokens leaves the sliding-window pool no room for pages"


def _obstacles(server_args: Any, flags: Any, model: Any) -> Iterator[str]:
    """Yields each reason why larger pages would stop this launch, change its answers or cost it too much."""
    if model.is_encoder_decoder:
        yield "SGLang's paged allocator leaves out an encoder's tokens when it decodes"
    if algorithm := flags.speculative_algorithm:
        if algorithm not in scope.SHARED_TABLE_ALGORITHMS:
            yield f"{algorithm} drafts lay out the KV cache in their own way"
        elif flags.speculative_eagle_topk > 1:
            # SGLang refuses pages for a tree of n-grams, and reserves four pages for each branch of any other tree.
            yield "the drafts form a tree"
    has_state_cache = mambaish_config(model) is not None and not flags.disable_radix_cache
    if has_state_cache and not flags.mamba_radix_cache_strategy.startswith("extra_buffer"):
        yield "the prefix cache keeps recurrent states with the no_buffer strategy"
    if model.is_hybrid_swa and not flags.disable_hybrid_swa_memory:
        yield from _window_pool_obstacles(flags, model, resolution_result(server_args, "swa_full_tokens_ratio"))
    if (flags.max_total_tokens or math.inf) < MIN_PAGED_TOKENS:
        yield f"--max-total-tokens is below {MIN_PAGED_TOKENS}"
    if flags.disaggregation_mode != "null" or any(getattr(flags, name) for name in SHARING_FLAGS):
        yield "the KV cache is shared with another program or a store"


def _counts_to_divide(server_args: Any, flags: Any, model: Any) -> dict[str, int]:
    """Returns the token counts that a page must divide, by the names that a user knows."""
    counts = {"--chunked-prefill-size": flags.chunked_prefill_size} if flags.chunked_prefill_size > 0 else {}
    if mambaish_config(model) is not None:  # a cached prefix then ends where it would with pages of one token
        counts["--mamba-track-interval"] = flags.mamba_track_interval
        counts["the recurrent layers' chunk size"] = mamba_cache_chunk_size(server_args)
    return counts


def _set_page_size(server_args: Any, validate: Callable[[Any], None]) -> None:
    """Runs before SGLang's last validation, when the attention backend, the drafts and the chunk size are final."""
    flags, model = resolved_view(server_args), model_config_of(server_args)
    is_sglang_default = flags.page_size == 1 and not caller_supplied(server_args, "page_size")
    uses_our_attention = set(attention_backends_of(flags)) == {"triton"} and scope.expected_to_serve(flags, model)
    # An embedder never decodes, and pages would pad each of its short texts.
    if is_sglang_default and uses_our_attention and model.is_generation:
        counts = _counts_to_divide(server_args, flags, model)
        uneven = [f"{name} is not a multiple of {MIN_PAGE_SIZE}" for name, n in counts.items() if n % MIN_PAGE_SIZE]
        if reasons := [*_obstacles(server_args, flags, model), *uneven]:
            logger.info("sglang-xpu: --page-size stays 1, which slows attention, because %s.", " and ".join(reasons))
        else:
            declare_resolution(server_args, "sglang-xpu", page_size=math.gcd(PAGE_SIZE, *counts.values()))
    validate(server_args)


SEAMS = (
    Seam(
        "sglang.srt.arg_groups.resolution_hooks.register_resolution_hook",
        "name",
        "register",
        reason="SGLang's default is pages of one token, whose keys cannot be read with block loads.",
        until="An attention backend can declare the page size that it prefers.",
        hook=lambda register: register("handle_other_validations")(_set_page_size),
    ),
)
