"""Dense models with LoRA through the real engine, against transformers with peft."""

import collections

import pytest
import torch

from sglang_xpu import providers, simulator
from tests.harness import ON_GPU, TOLERANCE, EngineError, models, reference, serve

MIXED = ["r1", None, "r24", "r8"]
FAR = 0.4  # ten times the widest tolerance

# One list for both rigs: what is measured on the NVIDIA one is what an XPU would call.
ATTENTION_OPS = {"paged_attention.prompt", "paged_attention.store", "paged_attention.decode"}
COMMON_OPS = ATTENTION_OPS | {"lora.linear", "lora.embedding", "norm.rms", "norm.add_rms", "rope"}


def mixed_ranks(model):
    return {
        "r1": models.adapter(model, r=1, lora_alpha=8),
        "r8": models.adapter(model, seed=1, r=8, target_modules=[*models.LINEAR, "embed_tokens", "lm_head"]),
        "r24": models.adapter(model, seed=2, r=24, lora_alpha=32),
    }


def assert_right(result, tolerance=TOLERANCE):
    print(result)
    assert result.error < tolerance
    assert all(effect > FAR for effect in result.effects)


def lora_kernels(ran):
    return [name for name in ran.kernels if name.startswith("lora")]


@pytest.fixture(scope="module")
def llama():
    model = models.llama()
    with serve(model, adapters=mixed_ranks(model)) as engine:
        yield engine


def test_mixed_ranks_and_base_rows(llama):
    with llama.recording() as ran:
        assert_right(llama.compare(MIXED))
    assert set(ran.ops) == COMMON_OPS | {"lora.swiglu", "fused.norm", "fused.qkv", "fused.swiglu"}
    assert lora_kernels(ran) and not ran.replays


def test_a_long_prefill_and_its_cached_prefix(llama):
    prompt = reference.prompt(150, seed=9)
    assert_right(llama.compare(["r24", "r8"], [prompt, prompt[:70]], new_tokens=1))
    again = llama.compare(["r24", "r1"], [[*prompt, 5, 6], prompt[:20]], score_prompt=False)
    assert again.error < TOLERANCE
    assert [output["meta_info"]["cached_tokens"] for output in again.outputs] == [128, 0]  # two whole pages


def test_a_batch_with_no_adapter_launches_no_lora_kernel(llama):
    with llama.recording() as ran:
        assert_right(llama.compare([None, None]))
    assert ran.kernels["gated_activation"] and not lora_kernels(ran)


def test_a_hook_on_gate_and_up_still_sees_their_output(llama):
    def watch(scheduler):
        layer, scheduler.widths = scheduler.tp_worker.model_runner.model.model.layers[0].mlp.gate_up_proj, []
        scheduler.watch = layer.register_forward_hook(lambda _, x, out: scheduler.widths.append(out[0].shape[1]))

    llama.in_workers(watch)
    assert_right(llama.compare(["r24"], [reference.prompt(4, seed=11)], new_tokens=1))
    [widths] = llama.in_workers(lambda scheduler: scheduler.watch.remove() or scheduler.widths)
    assert set(widths) == {2 * models.SIZES["intermediate_size"]}


@pytest.mark.parametrize("op", ["lora.linear", "activation"])
def test_another_provider_of_either_part_keeps_the_mlp_unfolded(llama, op):
    llama.in_workers(lambda scheduler: providers.prefer(op, "torch"))
    with llama.recording() as ran:
        result = llama.compare(["r24"], [reference.prompt(3, seed=len(op))], new_tokens=1)
    llama.in_workers(lambda scheduler: providers.prefer(op, "triton"))
    assert_right(result)
    assert ran.ops["activation"] and not ran.ops["lora.swiglu"]


def test_greedy_decoding_takes_the_likeliest_tokens(llama):
    prompt = reference.prompt(6, seed=3)
    tokens = llama.compare(["r24"], [prompt]).outputs[0]["output_ids"]
    table = reference.distributions(llama.model, llama.adapters["r24"], prompt + tokens)[len(prompt) - 1 : -1]
    assert (table.amax(1) - table[range(3), tokens]).max() < 2 * TOLERANCE


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.08}, {"min_p": 0.6}], ids=str)
def test_sampling_keeps_to_its_limit(llama, limit):
    prompt = reference.prompt(2, seed=4)
    chances, order = reference.distributions(llama.model, llama.adapters["r24"], prompt)[-1].exp().sort(descending=True)
    slack = 1 + 2 * TOLERANCE
    allowed = order[
        (chances * slack >= chances[limit.get("top_k", len(order)) - 1])
        & (chances.cumsum(0) - chances <= limit.get("top_p", 1) * slack)
        & (chances * slack >= limit.get("min_p", 0) * chances[0])
    ]
    outputs = llama.generate(
        input_ids=[prompt] * 16, lora_path=["r24"] * 16, sampling_params={"max_new_tokens": 1, **limit}
    )
    drawn = collections.Counter(output["output_ids"][0] for output in outputs)
    assert len(drawn) > 1 and set(drawn) <= set(allowed.tolist()) and len(allowed) < 16


def test_any_broken_kernel_fails_the_comparison(llama):
    def compare(seed):
        return llama.compare(["r8"], [reference.prompt(4, seed)], new_tokens=3)

    with llama.recording() as ran:
        assert compare(seed=20).error < TOLERANCE
    assert len(ran.kernels) >= 5
    for seed, kernel in enumerate(ran.kernels, start=21):
        with llama.breaking(kernel):
            try:
                assert compare(seed).error >= TOLERANCE, kernel
            except EngineError as error:  # noise in a softmax's partial sum can make it negative
                assert "The model computed NaN" in str(error), kernel


@pytest.mark.full
@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.full)], ids=["eager", "graphs"])
def test_qwen2(graphs):
    model = models.qwen2(hidden_size=128, num_attention_heads=1, num_key_value_heads=1)
    with serve(model, adapters=mixed_ranks(model), graphs=graphs) as engine:
        with engine.recording() as ran:
            assert_right(engine.compare(MIXED))
        assert bool(ran.replays) == graphs and lora_kernels(ran)


def test_graphs_follow_the_adapters_of_each_batch():
    model = models.llama()
    adapters = mixed_ranks(model) | {"r4": models.adapter(model, seed=3, r=4)}
    with serve(model, adapters=adapters, graphs=True) as engine:
        runner = engine.in_workers(lambda scheduler: type(scheduler.tp_worker.model_runner.decode_cuda_graph_runner))
        assert ON_GPU or runner[0].__name__ == "XPUGraphRunner"
        for names in (["r1", "r4", "r8", "r24"], ["r24", None, "r4"], [None, None], ["r8"]):
            with engine.recording() as ran:
                assert_right(engine.compare(names))
            assert ran.replays >= 2


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        pytest.param("float16", 0.04, marks=pytest.mark.full),
        ("bfloat16", 0.15),
        pytest.param("float32", 0.01, marks=pytest.mark.gpu),
    ],
)
def test_other_dtypes(dtype, tolerance):
    model = models.llama()
    with serve(model, adapters=mixed_ranks(model), dtype=dtype) as engine:
        assert_right(engine.compare(MIXED), tolerance)
        assert lora_kernels(engine.since_launch())


@pytest.mark.simulator
def test_two_gpus():
    model = models.llama()
    with serve(model, adapters=mixed_ranks(model), tp_size=2, graphs=True) as engine:
        with engine.recording() as ran:
            assert_right(engine.compare(MIXED))
        places = engine.in_workers(lambda scheduler: next(scheduler.tp_worker.model_runner.model.parameters()).device)
    assert places == [torch.device("xpu", 0), torch.device("xpu", 1)]
    assert ran.replays and lora_kernels(ran)


@pytest.mark.parametrize("backend", ["triton", "csgmv", "torch_native"])
def test_sglang_s_own_back_ends_still_serve(backend):
    model = models.llama()
    adapters = {name: folder for name, folder in mixed_ranks(model).items() if name != "r8"}
    with serve(model, adapters=adapters, lora_backend=backend) as engine:
        assert_right(engine.compare(["r1", None, "r24"], new_tokens=2))
        assert engine.get_server_info()["lora_backend"] == backend
        assert not lora_kernels(engine.since_launch())


@pytest.mark.full
def test_torch_serves_every_op_in_graphs():
    model = models.llama()
    with serve(model, adapters=mixed_ranks(model), graphs=True, env={"SGLANG_XPU_PROVIDER": "torch"}) as engine:
        assert_right(engine.compare(MIXED))
        ran = engine.since_launch()
    assert set(ran.ops) == COMMON_OPS | {"activation"} and ran.replays and not ran.kernels


@pytest.mark.full
@pytest.mark.simulator
def test_a_card_without_float64():
    model = models.llama()
    with serve(model, adapters=mixed_ranks(model), setup=lambda: simulator.fit(simulator.A770)) as engine:
        assert_right(engine.compare(MIXED, temperature=1, top_p=0.9))
        assert engine.in_workers(lambda scheduler: torch.xpu.get_device_properties().has_fp64) == [False]


@pytest.mark.full
@pytest.mark.simulator
def test_a_trained_model():
    import huggingface_hub

    model = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors"]
    )
    with serve(model, adapters={"a": models.adapter(model, std=0.02)}, context_length=512) as engine:
        result = engine.compare(["a"], [[504, 3575, 282, 4649, 314]], new_tokens=2)
        ran = engine.since_launch()
    print(result)
    assert result.error < TOLERANCE and result.effect > 100 * TOLERANCE
    assert lora_kernels(ran) and ran.kernels["rms_norm"]
