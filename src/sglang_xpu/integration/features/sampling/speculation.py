"""Makes speculation sample at the request's temperature. On an XPU, SGLang verifies drafts only greedily.

We draw a token at every node of the draft tree, and SGLang's greedy verification follows those in place of the argmax.
Each token that it commits was drawn from the model's distribution given the tokens before it, whatever the drafts were.
A node uses the random numbers of its position, so a seed gives the same tokens as it does without speculation.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features.sampling.drawing import draw

UNTIL = "SGLang verifies by sampling on an XPU."
_DFLASH = "sglang.srt.speculative.dflash_worker_v2.DFlashWorkerV2"

_block_draft_is_greedy = False  # whether this worker has a DFLASH draft that never samples
_restorations: ContextVar[contextlib.ExitStack | None] = ContextVar("restorations", default=None)  # of `_admit_min_p`


def _verify_drawn_tokens(accept: Callable[..., Any], **arguments: Any) -> Any:
    logits, info = arguments["next_token_logits"], arguments["sampling_info"]
    if not info.facts.all_greedy:
        tokens = draw(logits, info, arguments["verify_input"].positions)
        group = get_parallel().attn_tp_group if is_dp_attention_enabled() else get_parallel().tp_group
        if group.world_size > 1:  # ranks that accepted different numbers of drafts would deadlock
            group.broadcast(tokens, src=0)
        one_hot = torch.zeros_like(logits, dtype=torch.uint8)  # greedy verification takes the argmax of these
        arguments["next_token_logits"] = one_hot.scatter_(1, tokens.long()[:, None], 1)
    return accept(**arguments)


def _verify_drawn_block(accept: Callable[..., Any], worker: Any, **arguments: Any) -> Any:
    """Does the same for DFLASH, whose drafts are a chain. A draft that samples has its own rule, which is exact."""
    info = arguments["sampling_info"]
    if not info.facts.all_greedy and worker._selector_sample is None:
        starts = arguments["prefix_lens"]
        positions = starts[:, None] + torch.arange(worker.block_size, device=starts.device)
        arguments["target_predict"] = draw(arguments["next_token_logits"], info, positions.flatten()).long()
    return accept(worker, **arguments)


def _keep_logits_to_draw(can_skip: bool, worker: Any, verify: Any) -> bool:
    return can_skip and verify.batch.sampling_info.facts.all_greedy


def _note_block_draft(result: None, worker: Any, *args: Any, **kwargs: Any) -> None:
    global _block_draft_is_greedy
    _block_draft_is_greedy = worker.selector is None and worker.lilicorr is None and worker.corrector is None
    worker._warned_sampling_fallback = True  # SGLang would warn that it verifies greedily


def _drafts_are_greedy() -> bool:
    """Returns whether every token is ours to draw. Tree drafts are greedy unless rejection sampling is on."""
    flags = get_spec()
    algorithm = SpeculativeAlgorithm.from_string(flags.speculative_algorithm)
    drafts_a_tree = algorithm.is_eagle() or algorithm.is_standalone() or algorithm.is_ngram()
    return (drafts_a_tree or _block_draft_is_greedy) and not flags.speculative_use_rejection_sampling


def _honour_seeds(original: Callable[[Any, Any], bool], has_seed: Any, top_ks: Any) -> bool:
    """Returns whether any row samples with its own seed. SGLang says no under speculation, as drafts may sample too."""
    if _drafts_are_greedy():
        return bool((has_seed & (top_ks > 1)).any())  # a greedy row has top_k 1
    return original(has_seed, top_ks)


def _admit_min_p(admit: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Hides a new request's min_p while SGLang validates and queues it."""
    if not _drafts_are_greedy():
        return admit(*args, **kwargs)
    with contextlib.ExitStack() as restorations:
        restorations.callback(_restorations.reset, _restorations.set(restorations))
        return admit(*args, **kwargs)


def _hide_min_p(result: None, request: Any, *args: Any, **kwargs: Any) -> None:
    if (restorations := _restorations.get()) is not None:
        params = request.sampling_params  # the request's own copy
        restorations.callback(setattr, params, "min_p", params.min_p)
        params.min_p = 0.0


SEAMS = (
    Seam(
        "sglang.srt.speculative.eagle_utils._tree_accept",
        "verify_input, batch, logits_output, next_token_logits, vocab_shard, sampling_info, candidates, "
        "uno_target_max_top_k, watermark, simulated_acc_len, simulated_acc_len_rng, sparse_bonus_argmax, local_keys",
        "around",
        reason="Gives greedy verification a drawn token at each node.",
        until=UNTIL,
        hook=_verify_drawn_tokens,
        digest="f78c553e2d",
    ),
    relies_on(
        "sglang.srt.speculative.eagle_utils._verify_uses_greedy",
        "is_all_greedy, is_cpu, is_hip, is_xpu, use_rejection_sampling",
        "It must choose greedy verification for every batch on an XPU.",
        digest="b58a4635b2",
    ),
    Seam(
        f"{_DFLASH}._accept_block",
        "self, candidates, next_token_logits, sampling_info, draft_input, prefix_lens, bs, target_predict, "
        "cutoff_verify_lens, sparse_support",
        "around",
        reason="Gives DFLASH's greedy verification a drawn token at each position.",
        until=UNTIL,
        hook=_verify_drawn_block,
        private_attributes=("_selector_sample",),
    ),
    Seam(
        f"{_DFLASH}._can_skip_verify_logits",
        "self, verify",
        "after",
        reason="With several GPUs, SGLang would gather only the argmax of the logits.",
        until=UNTIL,
        hook=_keep_logits_to_draw,
    ),
    Seam(
        f"{_DFLASH}.__init__",
        None,
        "after",
        reason="Finds out whether the draft samples, in which case seeds stay off.",
        until=UNTIL,
        hook=_note_block_draft,
        private_attributes=("_warned_sampling_fallback",),
    ),
    Seam(
        "sglang.srt.sampling.sampling_params_pool._any_row_with_seed",
        "has_seed, top_ks",
        "around",
        reason="Makes a request's seed take effect under speculation.",
        until="SGLang keeps the seeds where its drafts do not need them.",
        hook=_honour_seeds,
        digest="c59615c115",
    ),
    Seam(
        "sglang.srt.managers.scheduler.Scheduler.handle_generate_request",
        "self, recv_req, mm_input_error",
        "around",
        reason="SGLang refuses min_p under speculation, because its own verification lacks it.",
        until="SGLang verifies with min_p.",
        hook=_admit_min_p,
    ),
    Seam(
        "sglang.srt.managers.req.Req.__init__",
        None,
        "after",
        reason="Hides min_p from that refusal.",
        until="SGLang verifies with min_p.",
        hook=_hide_min_p,
    ),
)
