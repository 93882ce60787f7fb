"""The default page size, and the promise behind it: each page of a request lies in consecutive slots."""

import collections
import logging

import pytest
import torch

from tests.engine.test_images import retract_often
from tests.engine.test_qwen3_5 import POOL
from tests.harness import TOLERANCE, TORCH, drafts, full, in_child, models, reference, serve
from tests.harness.arguments import resolved


def _ngram_chain(model):
    return drafts.ngram(model) | {"speculative_ngram_max_bfs_breadth": 1}


def _llama_s_own_draft(model):
    """With no sizes in the flags, SGLang gives a Llama's EAGLE draft four branches."""
    return {name: value for name, value in drafts.eagle(model).items() if name not in drafts.TREE}


# (model, flags or a function that makes them, page size, what the log says)
DEFAULTS = [
    (models.llama, {}, 64, None),
    (models.llama, {"enable_deterministic_inference": True, "kv_cache_dtype": "fp8_e4m3"}, 64, None),
    (models.llama, {"chunked_prefill_size": 4000}, 32, None),
    (models.llama, {"chunked_prefill_size": -1}, 64, None),
    (models.llama, {"chunked_prefill_size": 1000}, 1, "--chunked-prefill-size is not a multiple of 16"),
    (models.llama, {"max_total_tokens": 2047}, 1, "--max-total-tokens is below 2048"),
    (models.llama, {"page_size": 1}, 1, None),
    (models.llama, {"page_size": 4}, 4, None),
    (models.llama, {"attention_backend": "torch_native"}, 1, None),
    (models.llama, {"is_embedding": True}, 1, None),
    (models.llama, {"kv_events_config": '{"publisher": "null"}'}, 1, "shared with another program"),
    (models.llama, drafts.standalone, 64, None),
    (models.llama, _ngram_chain, 64, None),
    (models.llama, drafts.ngram, 1, "the drafts form a tree"),
    (models.llama, _llama_s_own_draft, 1, "the drafts form a tree"),
    (models.llama, drafts.dflash, 1, "DFLASH drafts"),
    (models.gemma3, {}, 64, None),
    (models.gemma3, {"pp_size": 2}, 1, "layers all have a sliding window"),
    (models.gemma3, {"max_total_tokens": 2048, "swa_full_tokens_ratio": 0.05}, 1, "sliding-window pool"),
    (models.qwen3_5, {}, 64, None),
    (models.qwen3_5, {"mamba_track_interval": 96}, 32, None),
    (models.qwen3_5, {"disable_overlap_schedule": True}, 1, "no_buffer"),
    (models.qwen3_5, {"enable_linear_replayssm": True}, 1, "no_buffer"),
    (models.qwen3_5, {"enable_linear_replayssm": True, "disable_radix_cache": True}, 64, None),
]


def _page_sizes(launches):
    logging.getLogger("sglang_xpu").setLevel(logging.INFO)
    return [
        resolved("Engine", model, {"attention_backend": "triton"} | flags, ["page_size"]) for model, flags in launches
    ]


def test_the_default_stands_aside_where_flags_rule_pages_out():
    launches = [(build(), flags(build()) if callable(flags) else flags) for build, flags, _, _ in DEFAULTS]
    for (_, flags, size, why), (values, log) in zip(DEFAULTS, in_child(_page_sizes, launches), strict=True):
        assert values["page_size"] == size, flags
        assert why in log if why else "--page-size" not in log, (flags, log)


def test_sglang_s_kernels_keep_its_page_size():
    env = {"SGLANG_XPU_PROVIDER": "paged_attention=sglang"}
    ((values, _),) = in_child(_page_sizes, [(models.llama(), {})], env=env)
    assert values["page_size"] == 1


def _watch_pages(scheduler):
    """Counts, at each attention call, whether the keys that a query sees continue their page in the next slot."""
    from sglang_xpu import providers

    serve_op, scheduler.pages = providers.serve, collections.Counter()

    def watch(spec, cache, batch, new_tokens):
        for first, cached, new in zip(batch.firsts.tolist(), batch.cached.tolist(), new_tokens, strict=False):
            start = max(cached + 1 - spec.window, 0) if spec.window else 0
            slots = batch.table[first + start : first + cached + new].long()
            follows = (slots if cache.mapping is None else cache.mapping[slots]).diff().cpu() == 1
            opens_page = torch.arange(start + 1, cached + new) % spec.page_size == 0
            scheduler.pages["jumps within a page"] += int((~follows & ~opens_page).sum())
            scheduler.pages["jumps between pages"] += int((~follows & opens_page).sum())
            scheduler.pages[f"pages of {spec.page_size}"] += 1

    def watched(name):
        def call(spec, q, k, v, cache, batch, *others):
            if not batch.scattered:
                watch(spec, cache, batch, batch.counts or [1] * len(q))
            return serve_op(name)(spec, q, k, v, cache, batch, *others)

        reads_cache = name in ("paged_attention.decode", "paged_attention.verify", "paged_attention.prefill")
        return call if reads_cache else serve_op(name)

    providers.serve = watched


def _pages(scheduler):
    return scheduler.pages


def _mtp(model):
    return {"speculative_algorithm": "NEXTN", **drafts.CHAIN, **POOL}


def _tree_in_pages(model):
    return drafts.standalone(model) | drafts.TREE | {"page_size": 64, "max_total_tokens": 8192}


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        pytest.param(models.gemma3, lambda model: {}, id="a window pool"),
        full(models.llama, lambda model: {"enable_mixed_chunk": True}, id="mixed chunks"),
        full(models.qwen3_5, lambda model: POOL, id="a hybrid"),
        full(models.qwen3_5_with_draft, _mtp, id="a hybrid's MTP"),
        full(models.gemma3, drafts.standalone, id="a chain"),
        full(models.gemma3, _ngram_chain, id="a chain of n-grams"),
        full(models.llama, _tree_in_pages, id="a tree, in pages that the user asked for"),
    ],
)
def test_each_page_lies_in_consecutive_slots(build, flags):
    """The requests take turns at the allocator, cross page ends in chunks and in decode, hit the cache and retract."""
    model, prompts = build(), [reference.prompt(length, seed=length) for length in (140, 61, 126)]
    options = {"attention_backend": "triton", "dtype": "float32", "chunked_prefill_size": 128} | flags(model)
    with serve(model, env=TORCH, **options) as engine:
        engine.in_workers(_watch_pages)
        first = engine.compare([None] * 3, prompts, new_tokens=6, score_prompt=False)
        engine.in_workers(retract_often)
        longer = [[*ids, *reference.prompt(50)] for ids in prompts]
        again = engine.compare([None] * 3, longer, new_tokens=6, score_prompt=False)
        (pages,) = engine.in_workers(_pages)
    assert max(first.error, again.error) < TOLERANCE
    assert again.outputs[0]["meta_info"]["cached_tokens"] >= 128
    assert set(+pages) == {"pages of 64", "jumps between pages"}, pages
