"""The fused step in the real engine, against transformers with peft."""

import pytest
import torch
import transformers

from sglang_xpu import providers
from sglang_xpu.ops.core.spec import of_kind
from sglang_xpu.ops.fused.spec import FusedQkv, FusedSwiglu
from tests.engine.test_dense import assert_right, mixed_ranks
from tests.engine.test_failing_alone import changing
from tests.harness import TOLERANCE, EngineError, drafts, inside, models, quantised, reference, serve

ATTENTION = models.LINEAR[:4]


def fused(ran):
    return {op for op in ran.ops if op.startswith("fused.")}


@pytest.fixture(scope="module")
def int4():
    model = quantised.llama()
    made, adapters = quantised.compressed(model, "w4a16"), {"a": models.adapter(model), "b": models.adapter(model, r=3)}
    with serve(made.folder, adapters=adapters, env={"SGLANG_XPU_PROVIDER": "quant=triton"}) as engine:
        engine.model = made.twin
        yield engine


def decoded(engine, names, tokens):
    engine.flush_cache()
    with engine.recording() as ran:
        assert_right(engine.compare(names, new_tokens=tokens))
    return ran


@pytest.mark.parametrize(("names", "most"), [(["a"], 8), (["b", None, "a"], 10)])
def test_the_launches_of_a_quantised_layer_with_adapters(int4, names, most):
    """Attention counts as two, which it is where a context is split. The last norm and the sampler are no layer's."""
    step = decoded(int4, names, 3).kernels - decoded(int4, names, 2).kernels
    layers = int4.in_workers(lambda scheduler: scheduler.model_config.num_hidden_layers)[0]
    in_layers = sum(count for name, count in step.items() if not name.startswith(("sampling", "paged"))) - 1
    assert all(name.startswith(("fused", "linear_tile", "paged", "sampling")) for name in step), step
    assert in_layers / layers + 2 == most


def is_wrong(engine, names, prompts):
    """Noise can make the norm's mean square negative, and the server then refuses to answer."""
    try:
        return engine.compare(names, prompts, new_tokens=2).error > TOLERANCE
    except EngineError as error:
        return "The model computed NaN" in str(error)


def test_each_broken_fused_kernel_fails_the_comparison(int4):
    for names, kernels in (
        (["a"], ("fused_norm", "fused_rope", "fused_swiglu", "fused_row")),
        (["a", "b"], ["fused_tile"]),
    ):
        prompts = [reference.prompt(2, seed) for seed in range(len(names))]
        for kernel in kernels:
            with int4.breaking(kernel):
                assert is_wrong(int4, names, prompts), kernel


def test_projections_whose_segments_have_different_codecs_are_fused():
    model = quantised.llama(num_hidden_layers=1)
    made = quantised.compressed(model, "w4a16", w8a8="(v|up)_proj")
    with serve(made.folder, adapters={"a": models.adapter(model)}) as engine:
        engine.model = made.twin
        for names in ["a"], ["a", None]:
            assert_only_fused(steps_after_the_prompt(engine, names, 2))
        launched, (checked,), (specs,) = (
            engine.since_launch(),
            *map(engine.in_workers, (inside.checked_variants, inside.specs)),
        )
    assert [codec.name for codec, _ in of_kind(FusedQkv, specs)[0].qkv_proj.segments] == ["int4", "int8"]
    assert [codec.name for codec, _ in of_kind(FusedSwiglu, specs)[0].gate_up_proj.segments] == ["int4", "int8"]
    assert launched.variants <= checked, "\n".join(launched.variants - checked)


def test_a_hook_on_a_layer_still_sees_each_step(int4):
    def watch(scheduler):
        layer, scheduler.rows = scheduler.tp_worker.model_runner.model.model.layers[0].self_attn.o_proj, []
        scheduler.watch = layer.register_forward_hook(lambda _, x, out: scheduler.rows.append(len(out[0])))

    int4.in_workers(watch)
    ran = decoded(int4, ["a"], 2)
    [rows] = int4.in_workers(lambda scheduler: scheduler.watch.remove() or scheduler.rows)
    assert 1 in rows and not fused(ran)


@pytest.mark.parametrize("op", ["rope", "lora.linear", "fused.qkv"])
def test_another_provider_of_any_part_is_not_passed_over(int4, op):
    int4.in_workers(lambda scheduler: providers.prefer(op, "torch"))
    ran = decoded(int4, ["a"], 2)
    int4.in_workers(lambda scheduler: providers.prefer(op, "triton"))
    assert not fused(ran) and f"not fused, because torch serves {op}." in int4.log


def qwen2():
    return models.qwen2(), models.LINEAR, {"fused.qkv", "fused.swiglu"}


def qwen3():
    model = models.qwen3()
    return model, ["q_proj", "down_proj"], {"fused.qkv", "fused.swiglu"}


def biased_llama():
    return models.llama(attention_bias=True), ["o_proj", "up_proj"], {"fused.qkv", "fused.swiglu"}


def half_turned():
    config = transformers.Phi3Config(**models.SIZES, partial_rotary_factor=0.5, pad_token_id=0)
    return models.tiny(config), ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], {"fused.qkv", "fused.swiglu"}


def qwen3_moe():
    return models.qwen3_moe(), [*ATTENTION, "gate"], {"fused.qkv", "fused.moe"}


def qwen3_5():
    return models.qwen3_5(), "all-linear", {"fused.qkv", "fused.gdn", "fused.swiglu"}


def qwen3_5_moe():
    """The adapter covers the shared expert and the routed ones."""
    targets = [*models.LINEAR, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    return models.qwen3_5_moe(), targets, {"fused.qkv", "fused.gdn", "fused.moe"}


def assert_only_fused(kernels):
    """Checks that none of the kernels whose work the fused step does ran by itself."""
    assert not [name for name in kernels if name.startswith(("lora_", "rms_norm", "rotate_qk", "gated_"))], kernels


def steps_after_the_prompt(engine, names, new_tokens, **options):
    """Compares answers with transformers and peft, and returns the kernels of every step but the prefill."""
    kernels = []
    for tokens in 1, new_tokens:
        engine.flush_cache()
        with engine.recording() as ran:
            assert_right(engine.compare(names, new_tokens=tokens, **options))
        kernels.append(ran.kernels)
    return kernels[1] - kernels[0]


@pytest.mark.parametrize("build", [pytest.param(qwen3_5, marks=pytest.mark.full), qwen3_5_moe])
def test_all_of_qwen3_5_is_fused(build):
    model, targets, ops = build()
    with serve(model, adapters={"a": models.adapter(model, target_modules=targets)}) as engine:
        kernels = steps_after_the_prompt(engine, ["a", None], 3)
        assert kernels["fused_linear"] and fused(engine.since_launch()) == {"fused.norm", *ops}
    assert_only_fused(kernels)


def llama():
    return models.llama(), models.LINEAR, {"fused.qkv", "fused.swiglu"}


@pytest.mark.parametrize("build", [qwen3_5, *(pytest.param(x, marks=pytest.mark.full) for x in (llama, qwen3_5_moe))])
def test_verify_steps_are_fused_with_adapters(build):
    """N-grams have no draft model, so every step after the prefill is a verify step."""
    model, targets, ops = build()
    with serve(model, adapters={"a": models.adapter(model, target_modules=targets)}, **drafts.ngram(model)) as engine:
        assert_only_fused(steps_after_the_prompt(engine, ["a", None], 3, score_prompt=False))
        launched, (checked,) = engine.since_launch(), engine.in_workers(inside.checked_variants)
    assert launched.ops["paged_attention.verify"] and not launched.ops["paged_attention.decode"]
    assert fused(launched) == {"fused.norm", *ops}
    assert launched.variants <= checked, "\n".join(launched.variants - checked)


@pytest.mark.full
def test_verify_steps_are_fused_in_graphs():
    model, targets, ops = qwen3_5()
    adapters = {"a": models.adapter(model, target_modules=targets)}
    with serve(model, adapters=adapters, graphs=True, **drafts.ngram(model)) as engine:
        for names in ["a", None], [None]:
            with engine.recording() as ran:
                assert_right(engine.compare(names, score_prompt=False))
            assert ran.replays
        assert fused(engine.since_launch()) == {"fused.norm", *ops}


def _keep_captures(scheduler):
    """Keeps what each verify step hands to the draft model for its first token, which is the last accepted one."""
    body, scheduler.captures = scheduler.tp_worker.model_runner.model.model, {}

    def keep(_, arguments, keywords, result):
        batch = keywords.get("forward_batch") or arguments[2]
        if batch.forward_mode.is_target_verify():
            scheduler.captures[int(batch.positions[0])] = [layer[0].float().cpu() for layer in result[1]]

    body.register_forward_hook(keep, with_kwargs=True)


def _transformers_hidden_states(engine, model, adapter, ids):
    import peft

    network = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), adapter)
    with torch.no_grad():
        return network(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states


@pytest.mark.parametrize(
    ("build", "draft"),
    [
        (llama, drafts.eagle3),
        pytest.param(qwen3_moe, drafts.eagle3, marks=pytest.mark.full),
        pytest.param(qwen3_5, drafts.dflash, marks=pytest.mark.full),
    ],
)
def test_a_draft_captures_the_hidden_states_of_transformers_from_fused_steps(build, draft):
    (model, targets, ops), prompt = build(), reference.prompt(5)
    adapter = models.adapter(model, target_modules=targets, std=0.1)
    with serve(model, adapters={"a": adapter}, dtype="float32", **draft(model)) as engine:
        engine.in_workers(_keep_captures)
        with engine.recording() as ran:
            result = engine.compare(["a"], [prompt], score_prompt=False)
        (captures,) = engine.in_workers(lambda scheduler: scheduler.captures)
        states = engine.call(_transformers_hidden_states, model, adapter, prompt + result.outputs[0]["output_ids"])
    assert_right(result)
    assert fused(ran) == {"fused.norm", *ops} and len(prompt) in captures
    for position, (captured,) in captures.items():  # the draft asks for the output of layer 0
        if position < states[1].shape[1]:
            torch.testing.assert_close(captured, states[1][0, position], atol=1e-4, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("build", [qwen2, qwen3, biased_llama, half_turned, qwen3_moe, qwen3_5, qwen3_5_moe])
def test_each_architecture_in_graphs(build):
    model, targets, ops = build()
    with serve(model, adapters={"a": models.adapter(model, target_modules=targets, std=0.1)}, graphs=True) as engine:
        # Under this adapter, the third prompt is one on which Qwen3.5 in float16 is off by 0.1 in transformers too.
        for names in ["a", "a", None], [None]:
            with engine.recording() as ran:
                assert_right(engine.compare(names))
            assert ran.replays
        assert fused(engine.since_launch()) == {"fused.norm", *ops}


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_lora_rank": 65}, "not fused, because the LoRA pool's rank is over 64"),
        ({"setup": changing("sglang.srt.models.llama.LlamaAttention.forward")}, "each layer decodes in more launches"),
        ({"setup": changing("sglang.srt.layers.linear.RowParallelLinear.forward")}, "decodes in more launches"),
        ({"env": {"SGLANG_XPU_PROVIDER": "fused=sglang"}}, ""),
    ],
    ids=["rank", "a model's seam", "a shared seam", "by hand"],
)
def test_the_steps_are_taken_apart(options, words):
    model = models.llama()
    with serve(model, adapters={"r24": mixed_ranks(model)["r24"]}, **options) as engine:
        assert not fused(decoded(engine, ["r24"], 2)) and words in engine.log


@pytest.mark.full
@pytest.mark.parametrize(("rank", "three_are_fused"), [(32, True), (33, False), (64, False)])
def test_a_pool_of_high_rank_is_fused_for_two_requests_at_most(rank, three_are_fused):
    model = models.llama()
    with serve(model, adapters={"a": models.adapter(model)}, max_lora_rank=rank) as engine:
        assert fused(decoded(engine, ["a", "a"], 2)) and fused(decoded(engine, [None] * 3, 2))
        assert bool(fused(decoded(engine, ["a", None, "a"], 2))) == three_are_fused


@pytest.mark.full
def test_graphs_on_both_sides_of_a_high_rank_s_limit():
    model = models.llama()
    with serve(model, adapters={"a": models.adapter(model)}, max_lora_rank=64, graphs=True) as engine:
        for names in ["a", None, "a"], ["a"], [None] * 3:
            with engine.recording() as ran:
                assert_right(engine.compare(names))
            assert ran.replays
        assert fused(engine.since_launch())


@pytest.mark.full
def test_layers_that_sglang_runs_twice_are_not_fused():
    loop = '{"start": 0, "end": 2, "k": 2}'
    with serve(models.llama(), training_free_loop=loop) as engine, engine.recording() as ran:
        engine.generate(input_ids=reference.prompt(3), sampling_params={"max_new_tokens": 2})
        assert "not fused, because the model has a LoopedLayerList" in engine.log
    assert not fused(ran)
