"""Hand-made adapters: other models' names, pipeline stages, and configurations as people mistype them."""

import contextlib
import re

import pytest
import torch

from sglang_xpu.adapters import Layout, Refusal, SavedWeight, Target, convert

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ".*"}
QKV = Target("model.layers.0.qkv_proj", "qkv_proj", 4, (8, 2, 2))
QKVZ = Target("model.layers.1.linear_attn.in_proj_qkvz", "in_proj_qkvz", 4, (2, 2, 6, 6))
LAYOUT = Layout([QKV, QKVZ], torch.float32)
QUERY = "model.layers.0.self_attn.q_proj"


def factors(module, outputs, inputs=4, size=1.0):
    return {
        f"base_model.model.{module}.lora_A.weight": torch.randn(2, inputs),
        f"base_model.model.{module}.lora_B.weight": size * torch.randn(outputs, 2),
    }


@pytest.mark.parametrize("prefix", ["", "model.", "model.language_model.", "language_model.model."])
def test_the_classes_of_one_checkpoint_name_one_module(prefix):
    assert list(convert(CONFIG, factors(f"{prefix}layers.0.self_attn.q_proj", 8), LAYOUT).factors) == [QKV]


@pytest.mark.parametrize(
    ("module", "target", "slices"),
    [("model.layers.1.linear_attn.in_proj_qkv", QKVZ, 3), ("model.layers.0.self_attn.qkv_proj", QKV, 3)],
)
def test_one_projection_over_several_slices(module, target, slices):
    outputs = sum(target.widths[:slices])
    tensors = factors(module, outputs)
    a, b = convert(CONFIG, tensors, LAYOUT).factors[target]
    change = torch.cat([b @ a for a, b in zip(a.split(2), b.split(target.widths), strict=True)])
    given_a, given_b = tensors.values()
    torch.testing.assert_close(change[:outputs], given_b @ given_a)
    assert not change[outputs:].any()


@pytest.mark.parametrize("module", ["vision_tower.encoder.layers.0.self_attn.q_proj", "layers.0.cross_attn.q_proj"])
def test_a_lookalike_module_is_refused_unless_it_is_untrained(module):
    with pytest.raises(Refusal, match=re.escape(module)):
        convert(CONFIG, factors(QUERY, 8) | factors(module, 8), LAYOUT)
    query = factors(QUERY, 8)
    a, _ = convert(CONFIG, query | factors(module, 8, size=0), LAYOUT).factors[QKV]
    assert torch.equal(a[:2], next(iter(query.values())))
    with pytest.raises(Refusal, match="none of its modules"):
        convert(CONFIG, factors(module, 8, size=0), LAYOUT)


def test_two_updates_for_one_slice_are_refused():
    with pytest.raises(Refusal, match="overlap"):
        convert(CONFIG, factors(QUERY, 8) | factors("model.layers.0.self_attn.qkv_proj", 12), LAYOUT)


def test_a_pipeline_stage_leaves_the_other_layers_to_their_stage():
    stage = Layout([QKV], torch.float32, on_other_stage=lambda name: "layers.1." in name)
    tensors = factors(QUERY, 8) | factors("model.layers.1.self_attn.q_proj", 8)
    assert list(convert(CONFIG, tensors, stage).factors) == [QKV]


def test_weights_that_overflow_the_model_type_are_refused_and_large_ones_are_not():
    half, tensors = Layout([QKV], torch.float16), factors(QUERY, 8)
    assert (
        convert(CONFIG, {key: tensor.fill_(6e4) for key, tensor in tensors.items()}, half).factors[QKV][1].max() == 6e4
    )
    with pytest.raises(Refusal, match=r"too large for torch\.float16"):
        convert(CONFIG, {key: tensor.fill_(7e4) for key, tensor in tensors.items()}, half)


def test_a_saved_embedding_may_be_rounded_differently_and_is_compared_by_shard():
    checkpoint = torch.randn(6, 4)
    head = Target("lm_head", "lm_head", 4, (6,), base=SavedWeight(checkpoint[3:].half(), start=3, address=0))
    layout, key = Layout([head], torch.float16), "base_model.model.lm_head.base_layer.weight"
    assert list(convert(CONFIG, factors("lm_head", 6) | {key: checkpoint.bfloat16()}, layout).factors) == [head]
    with pytest.raises(Refusal, match="differs"):
        convert(CONFIG, factors("lm_head", 6) | {key: (1.05 * checkpoint).bfloat16()}, layout)


def test_a_saved_head_may_differ_from_a_rounded_one_by_only_the_rounding():
    checkpoint, step = torch.randn(6, 4), 2**-6
    base = SavedWeight((checkpoint / step).round() * step, start=0, address=0, error=torch.full((6, 1), step / 2))
    head = Target("lm_head", "lm_head", 4, (6,), base=base)
    layout, key = Layout([head], torch.float32), "base_model.model.lm_head.base_layer.weight"
    assert list(convert(CONFIG, factors("lm_head", 6) | {key: checkpoint}, layout).factors) == [head]
    with pytest.raises(Refusal, match="differs"):
        convert(CONFIG, factors("lm_head", 6) | {key: checkpoint + step / 4}, layout)


def test_tied_factors_that_have_drifted_apart_are_refused():
    base = SavedWeight(torch.randn(6, 4), start=0, address=0)
    targets = [
        Target("embed_tokens", "embed_tokens", 6, (4,), base=base),
        Target("lm_head", "lm_head", 4, (6,), base=base),
    ]
    tensors = factors("embed_tokens", 4, inputs=6) | factors("lm_head", 6)
    assert len(convert(CONFIG, tensors, Layout(targets, torch.float32)).factors) == 2
    with pytest.raises(Refusal, match="ensure_weight_tying"):
        convert(CONFIG | {"ensure_weight_tying": True}, tensors, Layout(targets, torch.float32))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("r", value) for value in ("2", 0, 2.5, None, True)],
        *[("lora_alpha", value) for value in ("4", None, float("nan"), 1e40, 10**400)],
        ("use_rslora", "false"),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {"q_proj": "8"}),
        ("alpha_pattern", ["q_proj"]),
        ("target_modules", "*_proj"),
        ("target_modules", "q_proj,v_proj"),
        ("target_modules", 7),
        ("layers_to_transform", "0"),
        ("layers_to_transform", [1]),
        *[("init_lora_weights", value) for value in ("loftq", "pissa_niter_4", "corda", "astra", "lora_ga", "new")],
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_mistyped_field_is_named(field, value):
    with pytest.raises(Refusal, match=field):
        convert(CONFIG | {field: value}, factors(QUERY, 8), LAYOUT)


def test_whole_numbers_may_have_a_point():
    assert convert(CONFIG | {"r": 2.0, "layers_to_transform": [0.0]}, factors(QUERY, 8), LAYOUT).rank == 2


@pytest.mark.parametrize(
    ("version", "newer"),
    [(None, False), ("0.9.0", False), ("0.22.0", False), ("0.22.1.dev0@a1", True), ("0.100.0", True)],
)
def test_an_unknown_option_is_refused_only_from_a_newer_peft(version, newer, caplog):
    config = CONFIG | {"peft_version": version, "merge_weights": True, "useRslora": True}
    with pytest.raises(Refusal, match="useRslora") if newer else contextlib.nullcontext():
        assert convert(config, factors(QUERY, 8), LAYOUT).scale == 2
        assert "useRslora" in caplog.text and "merge_weights" not in caplog.text


def test_a_scale_that_float16_cannot_hold_is_refused():
    with pytest.raises(Refusal, match="lora_alpha gives it a scale of 500000"):
        convert(CONFIG | {"lora_alpha": 1e6}, factors(QUERY, 8), Layout([QKV], torch.float16))


def test_an_unknown_option_that_is_off_changes_nothing():
    assert (
        convert(
            CONFIG | {"peft_version": "9.0.0", "use_novelty": False, "novelty_config": None}, factors(QUERY, 8), LAYOUT
        ).scale
        == 2
    )
