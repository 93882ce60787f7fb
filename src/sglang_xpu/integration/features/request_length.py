"""Lowers `max_tokens` to the room that the prompt leaves, and refuses a prompt that is too long with advice on flags.

Agents send a large `max_tokens` with every request, and mean it as an upper limit. SGLang refuses such a request,
unless --allow-auto-truncate also lets it cut prompts.
"""

from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features.attention import MIN_PAGED_TOKENS, PAGE_SIZE

FEATURE = Feature("answers up to what fits", if_missing="a max_tokens beyond what fits is refused")

_OVER_BUDGET = "Request prompt exceeds the KV memory budget"  # how the scheduler's own refusal begins


def _context_advice(manager: Any, needed: int) -> str:
    from sglang.srt.hf_transformers import get_context_length

    config = manager.model_config
    trained = get_context_length(config.hf_text_config)
    if needed <= trained:
        return f"The context is set to {config.context_len} tokens. Launch with --context-length {needed} or more."
    return (
        f"The model's own context is {trained} tokens. If its model card gives a rope scaling for longer texts, launch "
        f"with that in --json-model-override-args, and with --context-length {needed} or more."
    )


def _with_spare_pages(tokens: int) -> int:
    """Returns the size of a KV cache that admits a request of this length, at the page size that it gets by default."""
    return tokens if tokens < MIN_PAGED_TOKENS else (-(-tokens // PAGE_SIZE) + 2) * PAGE_SIZE


def _cache_advice(manager: Any, needed: int) -> str:
    limit = f"The KV cache holds {manager.max_req_len} tokens."
    user_limit = manager.server_args.max_total_tokens
    if user_limit is not None and user_limit < needed:
        return f"{limit} Launch with --max-total-tokens {_with_spare_pages(needed)} or more."
    ways = []
    if not manager.config_value("kv_cache_dtype").startswith("fp8"):
        ways.append("--kv-cache-dtype fp8_e4m3, which doubles it")
    if not manager.model_config.quantization:
        ways.append("--quantization int4, which leaves it more memory")
    ways.append(f"a --mem-fraction-static above {manager.config_value('mem_fraction_static'):.2f}")
    return f"{limit} For a larger one, launch with {', or '.join(ways)}."


def _require_room(manager: Any, length: int) -> None:
    """Raises if the prompt does not fit.

    The message opens with Anthropic's wording and then OpenAI's, on which clients match to shorten a conversation.
    """
    from sglang.srt.managers.utils import get_context_length_sentence

    limit = manager.max_req_input_len
    if length <= limit:
        return
    needed = length + manager.max_req_len - limit  # the prompt, plus the tokens that SGLang keeps back
    sentences = [f"The prompt is too long: {length} tokens > {limit} maximum.", get_context_length_sentence(limit)]
    if needed > manager.model_config.context_len:
        sentences.append(_context_advice(manager, needed))
    if manager.max_req_len < manager.model_config.context_len:
        sentences.append(_cache_advice(manager, needed))
    raise ValueError(" ".join([*sentences, "Otherwise, send a shorter prompt."]))


def _applies(manager: Any) -> bool:
    return manager.is_generation and not manager.allow_auto_truncate


def _cap_max_tokens(manager: Any, request: Any, input_ids: Any, **_: Any) -> None:
    if not _applies(manager):
        return
    length = len(input_ids if input_ids is not None else getattr(request, "input_embeds", None) or ())
    _require_room(manager, length)
    room = manager.max_req_len - length - manager.num_reserved_tokens
    asked = request.sampling_params.get("max_new_tokens")
    if isinstance(asked, int | float) and asked > room:
        # A new dictionary, since the prompts of a batch share theirs.
        request.sampling_params = request.sampling_params | {"max_new_tokens": room}


def _make_admissible(result: None, scheduler: Any, request: Any) -> None:
    """Shortens or refuses a request that SGLang would never admit, and that would block the queue for ever.

    SGLang caps max_new_tokens one token above what it admits for an ignore_eos request. It also queues a prompt whose
    pages leave none for the answer.
    """
    sampling, page_size = request.sampling_params, scheduler.page_size
    padded_prompt = -(-len(request.origin_input_ids) // page_size) * page_size
    sglang_cap = scheduler.max_total_num_tokens - padded_prompt - page_size - 1  # as in `max_new_tokens_for_memory`
    if scheduler.is_generation and page_size > 1 and sglang_cap < 0 and not sampling.max_new_tokens:
        request.set_finish_with_abort(f"{_OVER_BUDGET}: input_len={len(request.origin_input_ids)}.")
    elif sampling.ignore_eos and sampling.max_new_tokens == sglang_cap > 0:
        sampling.max_new_tokens -= 1
        sampling.min_new_tokens = min(sampling.min_new_tokens, sampling.max_new_tokens)


def _advise_a_larger_cache(request: Any, error_msg: str, *args: Any, **options: Any) -> Any:
    """Adds advice to the scheduler's own refusal. Only the scheduler knows what pages and sliding windows take."""
    if error_msg.startswith(_OVER_BUDGET):
        error_msg += (
            " The prompt is too long for the KV cache. For a larger one, launch with --kv-cache-dtype fp8_e4m3 or a"
            " higher --mem-fraction-static, and raise any --max-total-tokens. Otherwise, send a shorter prompt."
        )
    return (request, error_msg, *args), options


def _require_room_to_stream(result: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    if request.stream and _applies(serving.tokenizer_manager):
        _require_room(serving.tokenizer_manager, len(result.prompt_ids))


def _allow_any_max_tokens(serving: Any, request: Any, **options: Any) -> Any:
    return (serving, request), options | {"validate_max_output_tokens": False}


_CHAT = "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat"
_UNTIL = "SGLang can shorten an answer without cutting prompts."

SEAMS = (
    Seam(
        "sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_one_request",
        "self, obj, input_ids, is_multimodal, token_type_ids",
        "before",
        reason="SGLang refuses a max_new_tokens that does not fit, and advises cutting a prompt that does not.",
        until=_UNTIL,
        hook=_cap_max_tokens,
    ),
    Seam(
        f"{_CHAT}._validate_request",
        "self, request, validate_max_output_tokens",
        "before",
        reason="The chat routes refuse a max_tokens above --context-length.",
        until=_UNTIL,
        hook=_allow_any_max_tokens,
    ),
    Seam(
        f"{_CHAT}._process_messages",
        "self, request, is_multimodal, output_constrained",
        "after",
        reason="/v1/responses and /v1/messages begin a stream with status 200 before the prompt is measured.",
        until="Those routes measure the prompt first.",
        hook=_require_room_to_stream,
    ),
    Seam(
        "sglang.srt.managers.scheduler.Scheduler.init_req_max_new_tokens",
        "self, req",
        "after",
        reason="A request that would fill the cache can wait for ever, and so does each one behind it.",
        until="SGLang shortens or refuses such a request.",
        hook=_make_admissible,
    ),
    Seam(
        "sglang.srt.managers.req.Req.set_finish_with_abort",
        "self, error_msg, status_code, err_type",
        "before",
        reason="The scheduler's refusal of a prompt that its cache cannot hold names no flag.",
        until="That refusal names the flags.",
        hook=_advise_a_larger_cache,
    ),
    relies_on("sglang.srt.managers.utils.get_context_length_sentence", "max_tokens", "Clients match on this sentence."),
)
