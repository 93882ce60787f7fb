"""Each kind of attention through the real engine, against transformers.

The simulator serves in float32. The NVIDIA rig serves in bfloat16, where the bound is transformers' own error in that
type. One engine shows both modes: a batch of two replays a graph, and a batch of three is too large for any.
"""

import functools
from types import SimpleNamespace

import pytest
import torch

from tests.harness import FULL_RANGE_DTYPE, ON_GPU, full, inside, models, reference, serve

FAMILY = "paged_attention"
SGLANG_S = {"SGLANG_XPU_PROVIDER": f"{FAMILY}=sglang"}
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPTS = [reference.prompt(length, seed=length) for length in (21, 37, 5)]


def launch(model, **options):
    usual = {"dtype": FULL_RANGE_DTYPE, "chunked_prefill_size": 16, "graphs": True, "cuda_graph_bs_decode": [2]}
    return serve(model, **usual | {"attention_backend": "triton"} | options)


def assert_right(engine, new_tokens=4):
    """Prompts in chunks and decode in a graph; then the same prompts from the cache, and eager decode."""
    limit = reference.bound(engine.model, engine.get_server_info()["dtype"])
    with engine.recording() as ran:
        first = engine.compare([None] * 2, PROMPTS[:2], new_tokens)
    longer = [[*PROMPTS[0], *reference.prompt(11)], [*PROMPTS[1], 9], PROMPTS[2]]
    again = engine.compare([None] * 3, longer, new_tokens, score_prompt=False)
    print(f"errors {first.error:.2g} and {again.error:.2g}, bound {limit:.2g}")
    assert first.error < limit and again.error < limit
    assert ran.replays and again.outputs[0]["meta_info"]["cached_tokens"] >= 16  # a page is no larger than a chunk
    return first


def ours(ran):
    return {name.removeprefix(f"{FAMILY}.") for name in ran.ops if name.startswith(FAMILY)}


def _checked_with_the_draft_s(scheduler):
    found = inside.checked_variants(scheduler)
    if draft := getattr(scheduler.draft_worker, "draft_worker", None):
        found |= inside.checked_variants(SimpleNamespace(tp_worker=SimpleNamespace(model_runner=draft.draft_runner)))
    return found


def assert_checked(engine):
    (checked,) = engine.in_workers(_checked_with_the_draft_s)
    launched = {variant for variant in engine.since_launch().variants if variant.startswith(("paged_", "store_kv"))}
    assert launched and launched <= checked, "\n".join(launched - checked)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        pytest.param(models.gemma3, {}, id="a window with its own pool"),
        full(models.granite_with_sinks, {}, id="sinks"),
        full(models.gpt_oss, {"dtype": "bfloat16"}, id="gpt-oss, which an XPU serves only in bfloat16"),
        full(models.deepseek, {}, id="latent"),
        pytest.param(models.mistral, {"page_size": 4}, id="mistral's window, in pages"),
        full(models.gemma2, {}, id="a soft cap"),
        full(models.gemma4, {}, id="a shared cache and wide heads"),
        full(models.llama4, {}, id="chunks"),
        full(models.olmo3, {}, id="olmo3"),
        full(models.cohere2, {}, id="cohere2"),
        full(models.qwen2_with_window, {}, id="qwen2"),
        full(models.qwen2_with_window, {"model_impl": "transformers"}, id="SGLang's wrapper of transformers"),
    ],
)
def test_a_model_agrees_with_transformers(build, options):
    with launch(build(), **options) as engine:
        assert_right(engine)
        assert ours(engine.since_launch()) == {"decode", "prefill", "prompt", "store"}
        assert_checked(engine)


@pytest.mark.parametrize(
    "build", [models.gemma3, full(models.mistral), full(models.cohere2), full(models.granite_with_sinks)]
)
def test_sglang_s_kernels_see_the_whole_window(build):
    with launch(build(), env=SGLANG_S) as engine:
        assert_right(engine)
        assert not ours(engine.since_launch())


@pytest.mark.full
def test_torch_serves_a_window_in_graphs():
    with launch(models.gemma3(), env={"SGLANG_XPU_PROVIDER": "torch"}) as engine:
        assert_right(engine)
        ran = engine.since_launch()
    assert "decode" in ours(ran) and not ran.kernels


def test_a_long_context_is_split():
    model, prompt = models.llama(max_position_embeddings=1024, num_hidden_layers=1), reference.prompt(586)
    with launch(model, chunked_prefill_size=576, graphs=False) as engine:
        with engine.recording() as ran:
            assert engine.compare([None], [prompt]).error < reference.bound(model)
        assert ran.kernels["paged_merge"] >= 3
        assert_checked(engine)
        with engine.breaking("paged_merge"):
            assert engine.compare([None], [prompt], new_tokens=6).error > reference.bound(model)


@pytest.mark.parametrize(
    ("branches", "drafts", "env"),
    [full(2, 8, {}, id="tree"), full(1, 4, {}, id="chain"), full(1, 4, SGLANG_S, id="SGLang's")],
)
def test_a_draft_that_is_the_model_itself_is_accepted(branches, drafts, env):
    """The verify step is right if the logprobs are, and the draft's steps are if their tokens are accepted."""
    model = models.mistral()
    options = {"algorithm": "STANDALONE", "draft_model_path": model, "num_steps": 3, "eagle_topk": branches}
    options = {f"speculative_{name}": value for name, value in (options | {"num_draft_tokens": drafts}).items()}
    with launch(model, env=env, **options) as engine:
        result = assert_right(engine, new_tokens=9)
        if not env:
            assert {"verify", "decode"} <= ours(engine.since_launch())
            assert_checked(engine)
    steps = [output["meta_info"]["spec_verify_ct"] for output in result.outputs]
    assert max(steps) <= (2 if branches == 1 else 4) + ON_GPU


@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "pool"),
    [
        (models.bert, lambda states: states[0]),
        (lambda: models.gemma3(use_bidirectional_attention=True, sliding_window=28), lambda states: states.mean(0)),
    ],
    ids=["BERT", "a window with two sides"],
)
def test_an_encoder(build, pool):
    model = build()
    with launch(model, is_embedding=True, graphs=False, chunked_prefill_size=-1, disable_radix_cache=True) as engine:
        served = torch.tensor([output["embedding"] for output in engine.encode(None, input_ids=PROMPTS)])
        assert "prompt" in ours(engine.since_launch())
        assert_checked(engine)
    network = reference.load_network(model).base_model
    with torch.no_grad():
        right = torch.stack([pool(network(torch.tensor([ids])).last_hidden_state[0]) for ids in PROMPTS])
    assert (served - torch.nn.functional.normalize(right)).abs().max() < (0.01 if ON_GPU else 1e-5)


@pytest.mark.full
def test_a_tree_of_n_grams_on_a_window_with_its_own_pool():
    with launch(models.gemma3(), speculative_algorithm="NGRAM", speculative_num_draft_tokens=6) as engine:
        assert_right(engine, new_tokens=8)
        assert "verify" in ours(engine.since_launch())
        assert_checked(engine)


@pytest.mark.full
def test_an_image_s_tokens_see_each_other(tmp_path):
    import PIL.Image
    import transformers

    model, text = models.gemma3_with_images(), "See<start_of_image>What?"
    image = PIL.Image.fromarray(torch.randint(256, (56, 56, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "image.png")
    with launch(model, enable_multimodal=True, skip_tokenizer_init=False, chunked_prefill_size=-1) as engine:
        asked = {"image_data": str(tmp_path / "image.png"), "sampling_params": GREEDY | {"max_new_tokens": 3}}
        output = engine.generate(prompt=text, return_logprob=True, **asked)
        assert_checked(engine)
    inputs = transformers.AutoProcessor.from_pretrained(model)(text=[text], images=[image], return_tensors="pt")
    network, in_image = reference.load_network(model), (inputs["input_ids"] == 258).long()
    whole = reference.error(network, {**inputs, "token_type_ids": in_image}, output)
    causal = reference.error(network, {**inputs, "token_type_ids": 0 * in_image}, output)
    assert whole < reference.bound(model) and causal > 2 * whole


def _magnify_values(scale, scheduler):
    """The model's function stays the same, but its values no longer fit in 8 bits without a scale."""
    for block in scheduler.tp_worker.model_runner.model.model.layers:
        attention = block.self_attn
        if attention.attn.v_scale_float is None:
            attention.qkv_proj.weight.data[-attention.kv_size :] *= 2048
            attention.o_proj.weight.data /= 2048
        attention.attn.k_scale_float, attention.attn.v_scale_float = 0.5, scale


def _nans(scheduler):
    pool = scheduler.tp_worker.model_runner.token_to_kv_pool
    return sum(int(part.float().isnan().sum()) for layer in (0, 1) for part in pool.get_kv_buffer(layer))


@pytest.mark.parametrize("env", [{}, full(SGLANG_S)], ids=["ours", "SGLang's"])
def test_an_8_bit_cache_takes_its_scales_and_never_holds_nan(env):
    """Rounding to e4m3 moves this model's logprobs by about 0.1, and clamping its values by more than 1."""
    with launch(models.llama(head_dim=32), kv_cache_dtype="fp8_e4m3", graphs=False, env=env) as engine:
        engine.in_workers(functools.partial(_magnify_values, 1.0))
        assert engine.compare([None], PROMPTS[1:2]).error > 0.5
        assert engine.in_workers(_nans) == [0]
        if not env:
            engine.flush_cache()
            engine.in_workers(functools.partial(_magnify_values, 32.0))
            assert engine.compare([None], PROMPTS[1:2]).error < 0.3
            assert_checked(engine)


@pytest.mark.full
def test_deterministic_inference_gives_the_same_bits_in_any_batch():
    """On the simulator, torch's products on the CPU depend on the batch, so there the values need only be right."""
    model = models.llama(max_position_embeddings=2048)
    prompt = reference.prompt(1200 if ON_GPU else 75)
    options = {"chunked_prefill_size": 4096, "max_total_tokens": 8192, "enable_deterministic_inference": True}
    with launch(model, **options) as engine:

        def logprobs(*others):
            result = engine.compare([None] * (1 + len(others)), [*others, prompt], new_tokens=5, score_prompt=False)
            assert result.error < reference.bound(model)
            return result.outputs[-1]["meta_info"]["output_token_logprobs"]

        alone = logprobs()
        engine.flush_cache()
        engine.generate(input_ids=prompt[:69], sampling_params={"max_new_tokens": 1})
        assert logprobs(*PROMPTS) == alone or not ON_GPU
        assert ours(engine.since_launch()) == {"decode", "prefill", "store"}
        assert_checked(engine)
