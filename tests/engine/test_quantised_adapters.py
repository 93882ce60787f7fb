"""Adapters on quantised bases, against peft on the dequantised twin. Each was trained on the 16-bit model."""

import functools

import pytest
import torch

from sglang_xpu.cli.demo.rounding import round_weights
from tests.harness import DTYPE, QUICK, TOLERANCE, expert_adapters, full, models, quantised, reference, serve
from tests.unit.adapters.samples import REFUSED

two_gpus = functools.partial(pytest.param, marks=[pytest.mark.full, pytest.mark.simulator])

POOL = {"max_lora_rank": 8, "lora_target_modules": ["all"], "max_device_loras": 3, "env": QUICK}
PROMPTS = [reference.prompt(length, seed=length) for length in (18, 3, 5)]
VOCABULARY = ["embed_tokens", "lm_head"]


def on_everything(model):
    return models.adapter(model, r=4, target_modules=[*models.LINEAR, *VOCABULARY])


def assert_right(engine, names, twin, tolerance=TOLERANCE, **options):
    result = engine.compare(names, PROMPTS[: len(names)], new_tokens=2, model=twin, **options)
    assert result.error < tolerance < result.effect / 2, result


def test_every_module_of_an_int4_model_whose_head_is_quantised_too():
    model = quantised.llama()
    made, later = quantised.compressed(model, "w4a16-asymmetric", also=["lm_head"]), models.adapter(model, seed=1)
    with serve(made.folder, adapters={"a": on_everything(model)}, graphs=True, **POOL) as engine:
        assert engine.load_lora_adapter("b", later).success
        with engine.recording() as ran:
            assert_right(engine, ["a", None, "b"], made.twin, adapters={"b": later})
        assert ran.replays and {"quant.int4", "lora.swiglu", "lora.embedding"} <= set(ran.ops)
        assert engine.compare([None], new_tokens=1, model=made.twin).error < TOLERANCE
        assert engine.compare(["a"], new_tokens=1, model=model).error > TOLERANCE


@pytest.mark.full
def test_what_reads_or_replaces_the_base_s_weights_is_refused(tmp_path):
    """peft saves a copy of each of the two vocabulary modules that it adapts. A quantised one cannot be compared."""
    import peft

    model = models.llama()
    made = quantised.compressed(model, "w4a16", also=["lm_head"])
    for name in VOCABULARY:
        config = peft.LoraConfig(r=4, target_modules=[name], init_lora_weights=False)
        peft.get_peft_model(reference.load_network(model), config).save_pretrained(tmp_path / name)
    copies = quantised.tensors(tmp_path / "lm_head")
    assert any(name.endswith("lm_head.base_layer.weight") for name in copies)
    with serve(made.folder, enable_lora=True, **POOL) as engine:
        for name in "dora", "pissa":
            refused = engine.load_lora_adapter(name, REFUSED[name].write(model, tmp_path / name))
            assert not refused.success and REFUSED[name].cause in refused.error_message
        refused = engine.load_lora_adapter("head", str(tmp_path / "lm_head"))
        assert not refused.success and "save_embedding_layers=False" in refused.error_message


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        two_gpus("w4a16-act-order", {"tp_size": 2}),
        two_gpus("nvfp4", {"tp_size": 2}),
        full("w8a16", {"lora_backend": "triton"}),
        full("fp8-block", {"lora_backend": "csgmv"}),
        full("w8a8", {"lora_backend": "torch_native"}),
    ],
    ids=str,
)
def test_other_formats_and_back_ends(scheme, options):
    made = quantised.compressed(model := quantised.llama(), scheme, also=["lm_head"])
    with serve(made.folder, adapters={"a": on_everything(model)}, **POOL, **options) as engine:
        assert_right(engine, ["a", None], made.twin)


def qwen3_moe():
    return models.qwen3_moe(num_hidden_layers=1, num_experts=4, moe_intermediate_size=64)


@pytest.mark.parametrize(
    ("build", "scheme", "options"),
    [
        pytest.param(qwen3_moe, "w4a16", {"graphs": True}),
        two_gpus(qwen3_moe, "w4a16-asymmetric", {"tp_size": 2}),
        two_gpus(qwen3_moe, "fp8-channel", {"tp_size": 2, "ep_size": 2}),
        two_gpus(qwen3_moe, "nvfp4a16", {"tp_size": 2}),
        full(models.qwen3_5, "w4a16", {"graphs": True}),
        two_gpus(models.qwen3_5, "w8a16", {"tp_size": 2}),
        full(models.qwen3_5_moe, "int4", {"graphs": True}),
        two_gpus(models.qwen3_5_moe, "fp8", {"tp_size": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_all_linear_on_other_architectures(build, scheme, options):
    model = build()
    if scheme in quantised.SCHEMES:
        folder, twin = quantised.compressed(model, scheme)
    else:
        folder, twin = model, quantised.rounded(model, scheme, options.get("tp_size", 1))
        options = options | {"quantization": scheme}
    targets = {"target_modules": "all-linear", "exclude_modules": ["shared_expert_gate"]}  # SGLang cannot adapt that
    adapters = {"a": models.adapter(model, r=4, lora_alpha=4, **targets)}
    if build is not models.qwen3_5:
        adapters["experts"] = expert_adapters.fused(model, r=3)
    with serve(folder, adapters=adapters, **POOL, **options) as engine, engine.recording() as ran:
        assert_right(engine, [*adapters, None], twin)
    assert any(op.startswith("quant.") for op in ran.ops) and bool(ran.replays) == options.get("graphs", False)
    assert ("expert_lora.add" in ran.ops) == ("experts" in adapters)


@pytest.mark.parametrize("options", [full({"graphs": True}), two_gpus({"tp_size": 2})], ids=str)
def test_gpt_oss_as_it_is_published(options):
    made = quantised.gpt_oss()
    adapters = {"a": expert_adapters.fused(made.twin, modules=models.LINEAR[:4], r=4, std=0.1)}
    with serve(made.folder, adapters=adapters, dtype="bfloat16", **POOL, **options) as engine:
        with engine.recording() as ran:
            assert_right(engine, ["a", None], made.twin, reference.bound(made.twin, "bfloat16"))
        assert {"experts", "expert_lora.add"} <= set(ran.ops) and bool(ran.replays) == options.get("graphs", False)


@pytest.mark.parametrize("code", ["int4", "fp8"])
def test_the_demo_and_the_perplexity_benchmark_round_as_the_engine_does(code):
    """The engine is held to this twin wherever a test serves with `quantization`."""
    network, twin = map(reference.load_network, (quantised.llama(), quantised.rounded(quantised.llama(), code)))
    round_weights(network, code, getattr(torch, DTYPE))
    torch.testing.assert_close(network.state_dict(), twin.state_dict(), rtol=0, atol=0)
