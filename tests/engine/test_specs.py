"""One piece of code reads a model's specs, whether the model is loaded or there is only its configuration."""

import pytest
import torch
import transformers

from sglang_xpu import integration, ops
from sglang_xpu.bench import checkpoints, shapes
from sglang_xpu.bench.tuner import Tuner
from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.core.spec import LLAMA_1B, QWEN3_5, of_kind
from sglang_xpu.ops.embedding.spec import QuantEmbedding
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.fused.spec import FusedBlockSpec
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.ops.moe.layout import Rule
from sglang_xpu.ops.moe.spec import Selector
from sglang_xpu.ops.rope.spec import Rope
from sglang_xpu.providers import tuned
from sglang_xpu.weights.codecs.plain import PLAIN
from tests.harness import DTYPE, in_child, inside, models, serve


def _unloaded(folder, lora_rank, flags):
    integration.activate()
    from sglang_xpu.integration.core import unloaded

    return unloaded.specs(str(folder), lora_rank, **flags)


def unloaded(folder, lora_rank=0, **flags):
    return in_child(_unloaded, folder, lora_rank, flags)


def examples_in_16_bits(name):
    examples = ops.examples()[name]
    packed = [layer for layer in of_kind(ExpertLayer, examples) if layer.formats != (PLAIN, PLAIN)]
    packed += [each for each in of_kind(FusedBlockSpec, examples) if each.is_quantised]
    return set(examples) - {*of_kind(QuantMatmul, examples), *of_kind(QuantEmbedding, examples), *packed}


@pytest.mark.parametrize(
    "build", [models.qwen3_moe, pytest.param(models.qwen3_5, marks=pytest.mark.full)], ids=["MoE", "hybrid"]
)
def test_a_configuration_gives_what_the_loaded_model_gives(build):
    with serve(build(), enable_lora=True, max_lora_rank=4, lora_target_modules=["all"]) as engine:
        (loaded,) = engine.in_workers(inside.specs)
    assert unloaded(build(), 4, dtype=DTYPE) == loaded


def test_a_configuration_gives_one_gpu_s_sizes():
    sizes = {"intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 16}
    specs = unloaded(models.llama(hidden_size=96, **sizes), tp_size=2)
    assert specs[0] == tuned.ModelSizes(torch.bfloat16, hidden=96, heads=3, kv_heads=1, head_size=16, vocab=256)
    assert of_kind(Activation, specs) == [Activation(torch.bfloat16, 80)]
    assert [(rope.heads, rope.rotary) for rope in of_kind(Rope, specs)] == [((3, 1), 16)]


@pytest.mark.parametrize("shape", [shapes.LLAMA_8B, shapes.LLAMA_1B, shapes.QWEN3_MOE], ids=lambda shape: shape.name)
def test_the_examples_are_what_sglang_builds(shape, tmp_path):
    model = checkpoints.write_model(tmp_path / "model", shape, layers=2)
    specs = unloaded(model, 64 if shape.name == LLAMA_1B else 16, moe_runner_backend="triton")
    by_default = unloaded(model, 16) if shape.experts else specs
    assert examples_in_16_bits(shape.name) <= {*specs, *by_default}
    assert shapes.nearest(shape.name, specs) == shapes.nearest(shape.name, by_default) == shape


def test_the_examples_of_qwen3_5_are_what_sglang_builds(tmp_path):
    sizes = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 4, "full_attention_interval": 4}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    config = transformers.Qwen3_5TextConfig(**sizes, rope_parameters=rope, architectures=["Qwen3_5ForCausalLM"])
    config.full_attention_interval = 4
    config.save_pretrained(tmp_path)
    assert examples_in_16_bits(QWEN3_5) <= set(unloaded(tmp_path, dtype="bfloat16"))


def test_tune_covers_the_fused_head_norm_of_qwen3_moe(tmp_path):
    specs = unloaded(checkpoints.write_model(tmp_path / "model", shapes.QWEN3_MOE, layers=1), 16)
    tuned_ops = {step.op.name for step in Tuner(specs, tmp_path / "tuning.json").steps() if step.table}
    assert {"qk_norm_rope", "moe.route", "expert_lora.add", "norm.rms"} <= tuned_ops and "rope" not in tuned_ops


def test_a_biased_router_is_checked_as_it_runs():
    routers = of_kind(Selector, unloaded(models.glm4_moe()))
    assert {(router.rule, router.bias) for router in routers} == {(Rule("sigmoid"), torch.float32)}


@pytest.mark.simulator
def test_weight_formats_are_told_apart(tmp_path):
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1)
    config.save_pretrained(tmp_path / "plain")
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    config.save_pretrained(tmp_path / "packed")
    plain, packed = (unloaded(tmp_path / name)[0] for name in ("plain", "packed"))
    assert (plain.quantisation, packed.quantisation) == ("", "gptq-4") and tuned.path(plain) != tuned.path(packed)
