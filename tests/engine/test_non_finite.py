"""A request whose logits are not finite gets an error, and harms no other: not in its batch, nor through the cache."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_qwen3_5 import CHAIN, POOL
from tests.harness import TOLERANCE, EngineError, building, full, models, reference, serve, tokenising

POISON = 251  # no prompt of `reference.prompt` holds it
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
CAUSE = "computed NaN or infinity"


def edited(model, ending, row, value):
    """A copy in which one row of the weight whose name has this ending begins with `value`."""

    def change(folder):
        weights = load_file(folder / "model.safetensors")
        next(weight for name, weight in weights.items() if name.endswith(ending))[row, 0] = value
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return building.variant(model, (ending, row, value), change)


def poisoned(model):
    return edited(model, ("embed_tokens.weight", "word_embeddings.weight"), POISON, torch.inf)


def _free_tokens(scheduler):
    return scheduler.token_to_kv_pool_allocator.available_size()


def request(ids, adapter=None, **sampling):
    return {"input_ids": ids, "sampling_params": GREEDY | sampling, "return_logprob": True, "lora_path": adapter}


def assert_harms_only_itself(engine, adapter=None, limit=TOLERANCE):
    """The engine's chunks have 48 tokens, and its pages at most 16. A bias forces the token that decodes to NaN."""
    short, long, free = reference.prompt(20), reference.prompt(100, seed=1), engine.in_workers(_free_tokens)
    good = [reference.prompt(5, seed=2), reference.prompt(4, seed=3)]
    bad = [
        request([*short, POISON], adapter),
        request([*long[:70], POISON, *long[70:]], adapter),
        request(reference.prompt(3, seed=4), adapter, logit_bias={str(POISON): 100.0}, temperature=1.0),
    ]
    first, *errors, last = engine.together([request(good[0], adapter), *bad, request(good[1], adapter)])
    assert [CAUSE in error for error in errors] == [True] * 3, errors
    folder = adapter and engine.adapters[adapter]
    assert reference.compare(engine.model, [folder] * 2, good, [first, last]).error < limit
    after = engine.compare([adapter] * 2, [short, long[:70]], new_tokens=2, score_prompt=False)
    assert after.error < limit and after.outputs[0]["meta_info"]["cached_tokens"] == 0
    engine.flush_cache()
    assert engine.in_workers(_free_tokens) == free


def test_with_an_adapter_in_graphs():
    model = poisoned(models.llama(num_hidden_layers=1))
    with serve(model, adapters={"a": models.adapter(model)}, graphs=True, chunked_prefill_size=48) as engine:
        assert_harms_only_itself(engine, "a")
        assert engine.since_launch().replays


@pytest.mark.parametrize(
    ("build", "options"),
    [
        full(models.llama, {}, id="two layers"),
        full(models.llama, {"disable_overlap_schedule": True}, id="no overlap"),
        full(models.llama, {"sampling_backend": "pytorch"}, id="SGLang's sampler"),
        full(models.llama, {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4}, id="n-grams"),
        full(models.qwen3_moe, {}, id="experts"),
        full(models.mistral, {"page_size": 4}, id="a window"),
        full(models.qwen3_5, POOL, id="a gated delta net"),
        full(models.qwen3_5_with_draft, {"speculative_algorithm": "NEXTN", **CHAIN, **POOL}, id="MTP"),
        pytest.param(models.llama, {"tp_size": 2}, id="two GPUs", marks=[pytest.mark.full, pytest.mark.simulator]),
        pytest.param(models.llama, {"pp_size": 2}, id="a pipeline", marks=[pytest.mark.full, pytest.mark.simulator]),
    ],
)
def test_a_request_that_overflows_harms_only_itself(build, options):
    with serve(poisoned(build()), chunked_prefill_size=48, **options) as engine:
        assert_harms_only_itself(engine)


def _stream(engine, asked):
    return list(engine.generate(stream=True, **asked))


@pytest.fixture(scope="module")
def chat():
    model = tokenising.with_tokenizer(poisoned(models.llama(vocab_size=258, eos_token_id=256)))
    # SGLang's beam search needs pages of one token.
    with serve(model, skip_tokenizer_init=False, page_size=1, env={"SGLANG_XPU_PROVIDER": "torch"}) as engine:
        yield engine


def test_a_stream_has_its_good_tokens_and_then_the_error(chat):
    last = chat.call(_stream, request([5, 6], logit_bias={str(POISON): 100.0}))[-1]
    assert last["output_ids"] == [POISON] and CAUSE in last["meta_info"]["finish_reason"]["message"]


@pytest.mark.parametrize("more", [{"max_new_tokens": 0}, {"beam_width": 2}], ids=["scoring", "beams"])
def test_a_request_that_does_not_sample_fails_too(chat, more):
    with pytest.raises(EngineError, match=CAUSE):
        chat.generate(input_ids=[5, POISON, 6], sampling_params={"max_new_tokens": 3} | more)


def test_a_row_with_no_finite_logit_names_the_settings(chat):
    sampling = {"regex": "a", "min_new_tokens": 3, "max_new_tokens": 4}
    with pytest.raises(EngineError, match=r"ValueError: No token can come next.*min_new_tokens"):
        chat.generate(input_ids=[5, 6], sampling_params=sampling)


@pytest.mark.full
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_logit_that_is_not_finite_is_enough(value):
    """An infinite weight makes that token's logit +inf after some prompts, and -inf after the others."""
    model = edited(models.llama(), "lm_head.weight", 7, value)
    prompts = [reference.prompt(4, seed) for seed in range(6)]
    with serve(model) as engine:
        outputs = engine.together([request(ids, max_new_tokens=1) for ids in prompts])
    expected = [bool(reference.distributions(model, None, ids)[-1].isnan().any()) for ids in prompts]
    assert [isinstance(output, str) and CAUSE in output for output in outputs] == expected and any(expected)


@pytest.mark.full
def test_an_embedding_that_is_not_finite_is_an_error():
    with serve(poisoned(models.bert()), is_embedding=True) as engine:
        before = engine.encode(None, input_ids=[5, 6])["embedding"]
        with pytest.raises(EngineError, match=CAUSE):
            engine.encode(None, input_ids=[5, POISON])
        assert engine.encode(None, input_ids=[5, 6])["embedding"] == before
