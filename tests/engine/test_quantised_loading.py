"""A quantised checkpoint gives each GPU the weights that its dequantised twin gives. No token is served here."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.harness import TOLERANCE, EngineError, damage, full, in_child, models, quantised, reference, serve
from tests.harness.child import Child
from tests.harness.quantised_loading import load
from tests.harness.quantised_producers import BATCHES, produced

pytestmark = pytest.mark.simulator


LAYER = "model.layers.0"
DOWN, QKV = f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.qkv_proj.weight"


@pytest.fixture(scope="module")
def loads():
    with Child() as child:
        yield functools.partial(child.call, load)


def assert_same(loads, made, tp_size=1, **flags):
    """Returns what the last GPU loaded."""
    quantization = flags.pop("quantization", None)
    for rank in range(tp_size):
        ours = loads(made.folder, rank, tp_size=tp_size, quantization=quantization, **flags)
        twin = loads(made.twin, rank, tp_size=tp_size, **flags)
        assert ours.formats and not twin.formats
        torch.testing.assert_close(ours.weights, twin.weights, rtol=1e-6, atol=0, check_dtype=False)
    return ours


def edited(made, folder, change=lambda weights: None, **fields):
    weights = quantised.tensors(made.folder)
    change(weights)
    return made._replace(
        folder=quantised.save(made.folder, folder, weights, quantised.description(made.folder) | fields)
    )


@pytest.mark.parametrize(
    ("scheme", "held", "shard"),
    [
        ("w4a16", "int4/64", "int4/32"),
        ("w4a16-asymmetric", "int4/64+zeros", "int4/32+zeros"),
        ("w4a16-act-order", "int4/64+zeros+order", "int4/32+zeros+order"),
        ("w4a16-channel", "int4", "int4"),
        ("w4a8", "int4/64", "int4/32"),
        ("w8a16-asymmetric", "int8/64+zeros", "int8/32+zeros"),
        ("w8a8", "int8", "int8"),
        ("w4a16-16", "int4/16+zeros", "int4/16+zeros"),
        full("w8a16-16", "int8/16", "int8/16"),
        full("fp8-16", "fp8/16", "fp8/16"),
        ("nvfp4", "nvfp4/16", "nvfp4/16"),
        ("fp8-tensor", "fp8", "fp8"),
        ("fp8-channel", "fp8", "fp8"),
        ("fp8-block", "fp8/64", "fp8/32"),
    ],
)
def test_compressed_tensors(loads, scheme, held, shard):
    made = quantised.compressed(quantised.qwen3_moe(), scheme, also=["lm_head"])
    formats = assert_same(loads, made).formats
    assert len(formats) == 5 and set(formats.values()) == {held}
    assert assert_same(loads, made, tp_size=2).formats[f"{LAYER}.mlp.experts.w2_weight"] == shard


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor"])
def test_native_fp8(loads, scheme):
    """With two GPUs, k and v each take half of a block's rows."""
    assert len(assert_same(loads, quantised.native_fp8(quantised.llama(), scheme), tp_size=2).formats) == 4


@pytest.mark.parametrize("name", [*BATCHES[0][1], *(full(name) for _, batch in BATCHES[1:] for name in batch)])
def test_each_producer(loads, name):
    assert "checkpoint" not in assert_same(loads, produced(name)).log
    assert_same(loads, produced(name), tp_size=2)


def test_merged_modules_that_differ_stay_as_they_were_stored(loads):
    """auto-round's config also gives the head 4 bits, but it writes 16."""
    assert assert_same(loads, produced("auto-round, by layer")).formats == {
        QKV: "int4/64, int8/64",
        f"{LAYER}.mlp.gate_up_proj.weight": "int4/64, int4/32",
        f"{DOWN}.weight": "int4/64",
    }


def test_what_a_layer_cannot_hold_is_expanded_and_named(loads):
    """SGLang never quantises this router, and a layer's experts share one codec. Only those are expanded."""
    others = {"fp8-channel": "k_proj"}
    made = quantised.compressed(
        quantised.qwen3_moe(), "w4a16", ignore=["2.down_proj", "q_proj"], also=["gate$"], **others
    )
    found = assert_same(loads, made)
    assert found.formats[QKV] == "plain, fp8, int4/64"
    assert found.formats[f"{LAYER}.mlp.experts.w2_weight"] == "plain"
    assert re.search(r"experts.0.down_proj, .* and 1 more are quantised in the checkpoint but take 16 bits", found.log)


@pytest.mark.parametrize("tp_size", [1, full(2)])
def test_qwen3_5_s_merged_projections_may_differ(loads, tp_size):
    made = quantised.compressed(quantised.qwen3_5(), "nvfp4a16", **{"fp8-channel": "(in_proj_qkv|k_proj)"})
    formats = assert_same(loads, made, tp_size).formats.values()
    assert {"fp8, nvfp4/16", "nvfp4/16, fp8, nvfp4/16"} < set(formats)


def test_each_nvfp4_module_keeps_its_own_global_scale(loads):
    made = quantised.compressed(quantised.llama(), "nvfp4")
    stored = quantised.tensors(made.folder)
    assert len({stored[f"{LAYER}.self_attn.{part}_proj.weight_global_scale"].item() for part in "qkv"}) == 3
    assert assert_same(loads, made).formats[QKV] == "nvfp4/16"


def as_from_modelopt(folder, file, config):
    """ModelOpt's names for compressed-tensors' NVFP4. ModelOpt itself writes checkpoints in the full tests."""
    made, weights = quantised.compressed(quantised.llama(), "nvfp4a16"), {}
    for name, tensor in quantised.tensors(made.folder).items():
        if name.endswith("_global_scale"):
            name, tensor = name.replace("_global_scale", "_scale_2"), 1 / tensor[0]
        weights[name.removesuffix("_packed")] = tensor
    quantised.save(made.folder, folder, weights, config)
    if file:
        Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": file}))
    return made._replace(folder=str(folder))


MODELOPT = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "W4A16_NVFP4"}}}


@pytest.mark.parametrize(
    ("file", "config", "flag"),
    [
        (MODELOPT, None, None),
        (MODELOPT, None, "modelopt_fp4"),
        (None, MODELOPT | {"quant_method": "modelopt"}, "modelopt"),
        (MIXED, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, None),
    ],
    ids=["own file", "SGLang's flag", "config.json", "modules listed only in its own file"],
)
def test_modelopt_s_config_is_found_wherever_it_is(loads, file, config, flag, tmp_path):
    found = assert_same(loads, as_from_modelopt(tmp_path, file, config), quantization=flag)
    assert set(found.formats.values()) == {"nvfp4/16"}


@pytest.mark.parametrize("flag", ["modelopt", "modelopt_fp4"])
def test_modelopt_s_formats_are_not_made_at_load(loads, flag):
    with pytest.raises(EngineError, match=f"only int4 and fp8 are made at load, not {flag}"):
        loads(quantised.llama(), quantization=flag)


def with_scales(made, folder, dtypes):
    """Stores the scales of the modules that `dtypes` names in other dtypes, and returns the weights that result."""
    stored, twin = quantised.tensors(made.folder), quantised.tensors(made.twin)
    for name in [name for name in stored if name.endswith(".weight_scale")]:
        old, weight = stored[name], twin[name.removesuffix("_scale")]
        stored[name] = old.to(dtypes.get(name.split(".")[-2], torch.float16))
        groups = weight.view(*old.shape, -1)
        groups.copy_((groups / old[..., None]).round() * stored[name].float()[..., None])
    config = quantised.description(made.folder)
    return quantised.Made(
        quantised.save(made.folder, folder / "ours", stored, config), quantised.save(made.twin, folder / "twin", twin)
    )


@pytest.mark.parametrize("build", [quantised.llama, quantised.qwen3_moe])
def test_no_stored_scale_is_rounded_to_the_model_s_dtype(loads, build, tmp_path):
    """Only float32 holds both k's bfloat16 scales and the float16 ones of q and v."""
    dtypes = {"k_proj": torch.bfloat16, "o_proj": torch.bfloat16}
    made = with_scales(quantised.compressed(build(), "w4a16"), tmp_path, dtypes)
    ours, twin = loads(made.folder, dtype="bfloat16"), loads(made.twin)
    assert all(torch.equal(ours.weights[name], twin.weights[name]) for name in ours.formats)
    assert sorted(ours.formats.values()) == ["int4/64", "int4/64+float16", "int4/64+float16", "int4/64+float32"]
    assert ours.formats[QKV] == "int4/64+float32"


def _zeros(word):
    return lambda weights: [each.fill_(word) for name, each in weights.items() if name.endswith("qzeros")]


def _add_groups(weights):
    for name in [name for name in weights if name.endswith("qweight")]:
        weights[name.replace("qweight", "g_idx")] = torch.arange(8 * len(weights[name]), dtype=torch.int32) // 64


EIGHTS = 0x88888888 - 2**32
GPTQ = {"quant_method": "gptq"}
LABELS = {
    "v1": (_add_groups, GPTQ | {"checkpoint_format": "gptq"}, None),
    "v1 with v2's zeros": (_zeros(EIGHTS), GPTQ, None),
    "v2": (_zeros(EIGHTS), GPTQ | {"checkpoint_format": "gptq_v2"}, None),
    "not called symmetric": (_add_groups, GPTQ | {"sym": False}, None),
    "act-order with static groups": (_add_groups, GPTQ | {"desc_act": True}, None),
    "for Marlin": (_add_groups, GPTQ, "gptq_marlin"),
    "plain auto_round": (_zeros(EIGHTS), {"packing_format": "auto_round"}, None),
    "transformers' label": (len, {"packing_format": "auto_round:gptq"}, None),
    "auto": (len, {"packing_format": "auto"}, None),
    "auto, as a backend": (len, {"packing_format": None, "backend": "auto"}, None),
    "floats": (len, {"bits": 4.0, "group_size": 64.0}, None),
}


@pytest.mark.parametrize("label", LABELS)
def test_symmetric_gptq_is_the_same_under_each_label(loads, label, tmp_path):
    change, fields, flag = LABELS[label]
    found = assert_same(loads, edited(produced("auto-round"), tmp_path, change, **fields), quantization=flag)
    assert set(found.formats.values()) == {"int4/64"}


def test_auto_round_s_short_label_for_awq_s_packing(loads, tmp_path):
    assert_same(loads, edited(produced("auto-round, asymmetric MoE"), tmp_path, packing_format="auto_round:awq"))


@pytest.mark.parametrize("word", [0x55555555, 0])
def test_symmetric_weights_with_another_zero_point_are_refused(loads, word, tmp_path):
    with pytest.raises(EngineError, match="qzeros is not the middle code"):
        loads(edited(produced("auto-round"), tmp_path, _zeros(word), **GPTQ).folder)


OWN_FILES = {
    "awq": ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    "gptq, asymmetric": ("quantize_config.json", {"bits": 4, "group_size": 64, "sym": False, "desc_act": False}),
}


@pytest.mark.parametrize(("name", "flag"), [("awq", "awq"), ("awq", None), ("gptq, asymmetric", None)])
def test_an_older_checkpoint_has_its_config_in_a_file_of_its_own(loads, name, flag, tmp_path):
    made, (file, config) = produced(name), OWN_FILES[name]
    folder = quantised.save(made.folder, tmp_path, quantised.tensors(made.folder))
    for other in tmp_path.glob("quant*.json"):
        other.unlink()
    Path(folder, file).write_text(json.dumps(config))
    assert_same(loads, made._replace(folder=folder), quantization=flag)


def test_such_a_file_beside_16_bit_weights_means_nothing(loads, tmp_path):
    folder = quantised.save(quantised.llama(), tmp_path, quantised.tensors(quantised.llama()))
    Path(folder, "quantize_config.json").write_text(json.dumps({"bits": 3, "group_size": 64}))
    assert_same(loads, quantised.Made(folder, quantised.rounded(quantised.llama(), "int4")), quantization="int4")


@pytest.mark.parametrize("flag", [None, "fp8"])
def test_quantised_weights_with_no_config_are_refused(loads, flag, tmp_path):
    made = quantised.native_fp8(quantised.llama(), "fp8-block")
    with pytest.raises(EngineError, match=r"down_proj.weight.* no quantization_config"):
        loads(quantised.save(made.folder, tmp_path, quantised.tensors(made.folder)), quantization=flag)


def test_a_wrong_label_for_asymmetric_zeros_shows(loads, tmp_path):
    with pytest.raises(AssertionError, match="not close"):
        assert_same(loads, edited(produced("gptq, asymmetric"), tmp_path, checkpoint_format="gptq_v2"))


@pytest.mark.parametrize("tp_size", [1, 2])
def test_gpt_oss(loads, tp_size):
    found = assert_same(loads, quantised.gpt_oss(), tp_size, dtype="bfloat16")
    assert len(found.formats) == 4 and set(found.formats.values()) == {"mxfp4/32"}


def test_gpt_oss_s_stacked_experts_are_dealt_out(loads):
    made = quantised.gpt_oss()
    second, twin = loads(made.folder, 1, tp_size=2, ep_size=2, dtype="bfloat16"), loads(made.twin, dtype="bfloat16")
    names = [name for name in twin.weights if ".experts." in name]
    assert names and all(torch.equal(second.weights[name].bfloat16(), twin.weights[name][1:]) for name in names)


@pytest.mark.parametrize("tp_size", [1, 2])
def test_gpt_oss_with_its_experts_one_by_one(loads, tp_size):
    made, flags = quantised.gpt_oss_by_expert("w4a16-asymmetric"), {"tp_size": tp_size, "dtype": "bfloat16"}
    ours, twin = loads(made.folder, tp_size - 1, **flags), loads(made.twin, tp_size - 1, **flags)
    # It is served only in bfloat16, which rounds the twin's weights by up to 2^-8.
    torch.testing.assert_close(ours.weights, twin.weights, rtol=2**-8, atol=0, check_dtype=False)
    assert sum(".experts." in name for name in ours.formats) == 4


@pytest.mark.full
def test_gpt_oss_through_auto_round():
    made = produced("auto-round, gpt-oss")
    assert f"{LAYER}.mlp.experts.1.up_proj.qweight" in quantised.tensors(made.folder)
    with serve(made.folder, dtype="bfloat16", env={"SGLANG_XPU_PROVIDER": "torch"}) as engine:
        error = engine.compare([None], model=made.twin).error
    print(error, reference.bound(made.twin, "bfloat16"))
    assert error < reference.bound(made.twin, "bfloat16")


def test_an_expert_that_gpt_oss_lacks_is_named(loads, tmp_path):
    expert = f"{LAYER}.mlp.experts.1.up_proj"
    with pytest.raises(EngineError, match=rf"{expert}.(weight|bias) is missing"):
        loads(edited(quantised.gpt_oss_by_expert("w4a16-asymmetric"), tmp_path, _drop(expert)).folder, dtype="auto")


@pytest.mark.parametrize("scheme", ["w4a16-32", full("w4a16-asymmetric"), full("nvfp4a16")])
def test_gemma_4_with_its_experts_in_stacks(loads, scheme):
    made = quantised.gemma4_in_stacks(scheme)
    assert f"{LAYER}.experts.gate_up_proj_packed" in quantised.tensors(made.folder)
    for tp_size in 1, 2:
        found = assert_same(loads, made, tp_size)
        assert f"{LAYER}.moe.experts.w13_weight" in found.formats and "not initialized" not in found.log


@pytest.mark.full
def test_a_16_bit_draft_does_not_take_its_target_s_format(tmp_path):
    """This draft has no embedding of its own, as published ones do not."""
    made, layer = produced("awq"), quantised.tensors(produced("awq").twin)
    weights = {name.replace(LAYER, "midlayer"): each for name, each in layer.items() if "embed" not in name}
    weights |= {name: each.repeat(1, 2) for name, each in weights.items() if re.search("[qkv]_proj", name)}
    weights |= {"fc.weight": torch.randn(128, 128) / 12, "midlayer.hidden_norm.weight": torch.ones(128)}
    fields = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 256}
    fields |= {"eagle_config": {"use_aux_hidden_state": False, "eagle_aux_hidden_state_layer_ids": [0]}}
    options = {"algorithm": "EAGLE3", "num_steps": 2, "eagle_topk": 1, "num_draft_tokens": 3}
    options |= {"draft_model_path": str(damage.copy(made.twin, tmp_path, weights, **fields))}
    options = {f"speculative_{name}": value for name, value in options.items()}
    with serve(made.folder, quantization="awq", env={"SGLANG_XPU_PROVIDER": "torch"}, **options) as engine:
        result = engine.compare([None], model=made.twin, score_prompt=False)
    assert result.error < TOLERANCE and result.outputs[0]["meta_info"]["spec_verify_ct"]


@pytest.mark.parametrize(
    ("width", "scheme", "held"),
    [(192, "w4a16-asymmetric", "int4/16+zeros"), (160, "w4a16-32", "int4/32+order"), (160, "nvfp4", "nvfp4/16+order")],
)
def test_a_shard_that_splits_groups_takes_smaller_ones_or_is_padded(loads, width, scheme, held):
    made = quantised.compressed(quantised.llama(intermediate_size=width), scheme)
    assert_same(loads, made, tp_size=4)
    assert loads(made.folder, 1, tp_size=4).formats[f"{DOWN}.weight"] == held


def test_experts_are_dealt_out_among_gpus(loads):
    found = assert_same(loads, quantised.compressed(quantised.qwen3_moe(), "w4a16"), tp_size=2, ep_size=2)
    assert len(found.weights[f"{LAYER}.mlp.experts.w2_weight"]) == 2 and "no place" not in found.log


def phi3():
    """Its projections are fused in the checkpoint."""
    return models.tiny(transformers.Phi3Config(**models.BASE | quantised.SIZES))


def mixtral():
    return models.tiny(transformers.MixtralConfig(**models.SIZES, num_local_experts=2))


def qwen3_5_moe_with_vision():
    return quantised.qwen3_5(moe=True, vision=True)


def padded_vocabulary():
    return quantised.llama(vocab_size=300)


@pytest.mark.parametrize(
    "build",
    [
        quantised.qwen3_5,
        *map(full, (qwen3_5_moe_with_vision, phi3, mixtral, padded_vocabulary)),
        *map(full, (models.qwen2_with_window, models.deepseek, models.qwen3_next)),
    ],
)
def test_other_architectures(loads, build):
    assert_same(
        loads, quantised.compressed(build(), "w4a16-32", also=["lm_head", r"\.w\d$", "_qkvz", "_mqa"]), tp_size=2
    )


@pytest.mark.full
def test_a_layer_that_reads_another_s_cache_needs_no_keys(loads):
    made = quantised.compressed(models.gemma4(), "w4a16-32")
    assert "model.layers.2.self_attn.k_proj.weight_packed" not in quantised.tensors(made.folder)
    assert loads(made.folder).weights["model.layers.2.self_attn.qkv_proj.weight"].isfinite().all()


@pytest.mark.parametrize("code", ["int4", "fp8"])
@pytest.mark.parametrize("build", [quantised.qwen3_moe, full(qwen3_5_moe_with_vision)])
def test_rounding_leaves_routers_embeddings_and_towers_alone(loads, build, code):
    made = quantised.Made(build(), quantised.rounded(build(), code, tp_size=2, dtype="float32"))
    assert_same(loads, made, tp_size=2, quantization=code)


@pytest.mark.parametrize("scheme", ["int4", "fp8", "w4a16-act-order"])
@pytest.mark.parametrize("build", [quantised.llama, full(quantised.qwen3_moe)])
def test_loading_takes_little_more_memory_than_the_weights(loads, build, scheme):
    model, rounds = build(num_hidden_layers=8), scheme in ("int4", "fp8")
    layer = sum(2 * each.numel() for name, each in quantised.tensors(model).items() if name.startswith(f"{LAYER}."))
    folder = model if rounds else quantised.compressed(model, scheme).folder
    found = loads(folder, dtype="float16", quantization=scheme if rounds else None)
    print(found.peak, found.final, layer)
    assert found.final < found.peak <= 1.15 * found.final + layer < loads(model, dtype="float16").peak


@pytest.mark.parametrize("scheme", ["int4", "fp8-block", "w4a16-act-order", "w8a8", "nvfp4"])
def test_dummy_weights_are_finite_and_keep_the_size_of_their_inputs(loads, scheme):
    model = quantised.qwen3_moe()
    folder, flag = (model, scheme) if scheme == "int4" else (quantised.compressed(model, scheme).folder, None)
    found = loads(folder, quantization=flag, load_format="dummy", dtype="float16")
    sizes = [found.weights[name].square().sum(-1).mean().sqrt() for name in found.formats]
    assert len(sizes) == (5 if flag else 4) and all(0.5 < size < 2 for size in sizes)


def _drop(start):
    return lambda weights: [weights.pop(name) for name in list(weights) if name.startswith(start)]


def _put(name, make):
    return lambda weights: weights.update({name: make(weights.get(name))})


def _double(module):
    """As if it had twice the outputs."""
    return lambda weights: weights.update({n: x.repeat(1, 2) for n, x in weights.items() if n.startswith(module)})


K, EXPERT = f"{LAYER}.self_attn.k_proj", f"{LAYER}.mlp.experts.2.up_proj"
FAULTS = {
    "no scales": (_drop(f"{K}.scales"), f"{K} is missing its scales"),
    "no module": (_drop(K), f"{K}.weight is missing"),
    "no expert": (_drop(EXPERT), f"{EXPERT}.weight is missing"),
    "no norm": (_drop(f"{LAYER}.input_layernorm"), f"{LAYER}.input_layernorm.weight is missing"),
    "no head": (_drop("lm_head"), "lm_head.weight is missing"),
    "another format's tensor": (_put(f"{K}.weight_scale", lambda _: torch.ones(1)), f"{K}.weight_scale has no place"),
    "an unknown tensor": (_put(f"{K}.smoothing", lambda _: torch.ones(1)), f"{K}.smoothing has no place"),
    "an order": (_put(f"{K}.g_idx", lambda _: torch.arange(128) % 2), f"{K}.g_idx reorders the inputs"),
    "other groups": (
        _put(f"{K}.scales", lambda x: x.repeat(2, 1)),
        rf"{K}.scales has the shape \[4, 128\].*\[2, 128\]",
    ),
    "another type": (_put(f"{K}.qweight", lambda x: x.short()), f"{K}.qweight has the dtype torch.int16"),
    "NaN": (_put(f"{K}.scales", lambda x: x * torch.nan), f"{K}.scales holds NaN"),
    "more rows": (_double(K), rf"{K}.weight has the shape \[256, 128\]"),
    "more rows in an expert": (_double(EXPERT), rf"{EXPERT} has the shape \[384, 128\]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_tensor_is_named(loads, fault, tmp_path):
    with pytest.raises(EngineError) as caught:
        loads(edited(produced("auto-round, asymmetric MoE"), tmp_path, FAULTS[fault][0]).folder)
    assert re.search(FAULTS[fault][1], str(caught.value.cause))


def _nan(codes):
    return codes.view(torch.uint8).index_fill(1, torch.tensor(5), 255).view(codes.dtype)


@pytest.mark.parametrize(
    ("scheme", "change", "words"),
    [
        ("fp8-block", _put(f"{K}.weight", _nan), f"{K}.weight holds NaN"),
        ("fp8-block", _drop(f"{K}.weight_scale"), f"{K} is missing its weight_scale"),
        ("nvfp4", _drop(f"{K}.weight_global_scale"), f"{K} is missing its weight_global_scale"),
        ("nvfp4", _put(f"{K}.weight_global_scale", torch.zeros_like), f"{K}.weight_global_scale is zero"),
        ("nvfp4", _put(f"{K}.weight_scale", _nan), f"{K}.weight_scale holds NaN"),
        ("w4a16-act-order", _put(f"{K}.weight_g_idx", lambda x: x.flip(0)), "k_proj.* their act-orders differ"),
        ("w4a16", _put(f"{K}.weight_zero_point", lambda _: torch.ones(8, 2)), "k_proj.weight_zero_point has no place"),
    ],
)
def test_a_faulty_compressed_tensor_is_named(loads, scheme, change, words, tmp_path):
    with pytest.raises(EngineError) as caught:
        loads(edited(quantised.compressed(quantised.llama(), scheme), tmp_path, change).folder)
    assert re.search(words, str(caught.value.cause))


def test_a_module_that_the_model_lacks_is_named(loads, tmp_path):
    def add(weights):
        weights |= {n.replace("down_proj", "side"): x for n, x in weights.items() if n.startswith(DOWN)}

    with pytest.raises(EngineError, match=f"no place for {LAYER}.mlp.side"):
        loads(edited(produced("awq"), tmp_path, add).folder)


def _floats(bits, form):
    weights = {"num_bits": bits, "type": "float", "group_size": 16, "strategy": "tensor_group"}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "ModelOpt's MXFP8"),
        ({"quant_method": "hqq"}, "hqq"),
        (_floats(4, "mxfp4-pack-quantized"), "mxfp4"),
        (GPTQ | {"bits": 3, "group_size": 128}, "3-bit"),
        (GPTQ | {"bits": 4, "group_size": 8}, "groups of 8"),
    ],
)
def test_other_formats_are_refused_before_any_weight_is_read(loads, config, words, tmp_path):
    with pytest.raises(EngineError) as caught:
        loads(quantised.save(quantised.llama(), tmp_path, {}, config))
    assert re.search(f"{words}.* Use a GPTQ, AWQ", str(caught.value.cause))


def test_the_workaround_leaves_sglang_s_own_methods():
    def method():
        from sglang.srt.layers.quantization import get_quantization_config
        from sglang.srt.plugins import load_plugins

        load_plugins()
        return get_quantization_config("gptq").from_config.__module__.partition(".")[0]

    assert (
        in_child(method) == "sglang_xpu" and in_child(method, env={"SGLANG_XPU_PROVIDER": "quant=sglang"}) == "sglang"
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ["awq", "gptq, asymmetric"])
def test_sglang_s_own_methods_are_held_to_a_whole_checkpoint_too(name, tmp_path):
    with Child({"SGLANG_XPU_PROVIDER": "quant=sglang"}) as child:
        assert not child.call(load, produced(name).folder, dtype="float16").formats
        with pytest.raises(EngineError, match=f"{K}.scales is missing"):
            child.call(load, edited(produced(name), tmp_path, _drop(f"{K}.scales")).folder, dtype="float16")
