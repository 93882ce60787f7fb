"""Quantised models, through the engine and in graphs, agree with transformers on their dequantised twins."""

import pytest

from tests.harness import TOLERANCE, full, models, quantised, reference, serve
from tests.harness.quantised_producers import produced

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def assert_right(made, *ops, tolerance=TOLERANCE, **options):
    """With an adapter beside the base."""
    adapters = {"a": models.adapter(made.twin, r=4, target_modules=ATTENTION)}
    with serve(made.folder, adapters=adapters, graphs=True, cuda_graph_bs_decode=[2], **options) as engine:
        result, ran = engine.compare(["a", None], model=made.twin), engine.since_launch()
    print(result, tolerance)
    assert result.error < tolerance < result.effect
    assert ran.replays and set(ops) <= ran.ops.keys()


def test_a_producer_s_moe_is_right_and_a_zero_point_that_is_off_by_one_is_not(tmp_path):
    """The faulty files come as an update, which has to reach the tensors that the graphs hold."""
    made = produced("auto-round, asymmetric MoE")

    def shifted(module):
        weights = quantised.tensors(made.folder)
        for name in weights:
            if name.endswith(f"{module}.qzeros"):
                weights[name] += 0x11111111
        return quantised.save(made.folder, tmp_path / module, weights, quantised.description(made.folder))

    with serve(made.folder, graphs=True, cuda_graph_bs_decode=[2]) as engine:

        def error(folder=None):
            assert not folder or engine.update_weights_from_disk(folder)[0]
            return engine.compare([None], model=made.twin, score_prompt=False).error

        assert error() < TOLERANCE
        assert error(shifted("o_proj")) > TOLERANCE and error(shifted("up_proj")) > TOLERANCE
        assert error(made.folder) < TOLERANCE
        ran = engine.since_launch()
    assert ran.replays and {"quant.int4", "experts"} <= ran.ops.keys()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("auto-round, by layer", "quant.int8"),
        ("auto-round, Qwen3.5", "quant.int4"),
        ("gptq, Qwen3.5 MoE", "experts"),
        pytest.param("gptqmodel, act-order", "quant.int4", marks=pytest.mark.simulator),
        pytest.param("llmcompressor, FP8_BLOCK MoE", "quant.fp8", marks=pytest.mark.simulator),
        pytest.param("llmcompressor, NVFP4 MoE", "quant.nvfp4", marks=pytest.mark.simulator),
        pytest.param("ModelOpt, NVFP4 and fp8", "experts", marks=pytest.mark.simulator),
    ],
)
def test_a_producer_s_checkpoint(name, op):
    assert_right(produced(name), op)


@pytest.mark.full
@pytest.mark.parametrize(
    ("scheme", "op"),
    [("w4a16-act-order", "quant.int4"), ("w8a8", "quant.int8"), ("fp8-block", "quant.fp8"), ("w4a16-16", "quant.int4")],
)
def test_compressed_tensors(scheme, op):
    assert_right(quantised.compressed(quantised.qwen3_moe(), scheme), op, "experts")


def test_nvfp4_beside_other_formats_in_one_layer():
    """q stays in 16 bits, k is in fp8, and v and the experts are in NVFP4. All three have a bias."""
    model = quantised.qwen3_moe(attention_bias=True)
    made = quantised.compressed(model, "nvfp4", ignore=["q_proj"], **{"fp8-channel": "k_proj"})
    assert_right(made, "quant.nvfp4", "quant.fp8", "experts")


@pytest.mark.full
def test_gpt_oss():
    made = quantised.gpt_oss()
    options = {"dtype": "bfloat16", "attention_backend": "triton"}
    assert_right(made, "experts", tolerance=reference.bound(made.twin, "bfloat16"), **options)


@pytest.mark.full
@pytest.mark.simulator
def test_two_gpus_split_groups_an_act_order_and_the_head():
    made = quantised.compressed(quantised.qwen3_moe(), "w4a16-act-order", also=["lm_head"])
    with serve(made.folder, tp_size=2) as engine:
        assert engine.compare([None], model=made.twin).error < TOLERANCE


@pytest.mark.parametrize(("build", "code"), [full(quantised.llama, "int4"), full(quantised.qwen3_moe, "fp8")])
def test_a_model_that_is_rounded_as_it_loads(build, code):
    assert_right(quantised.Made(build(), quantised.rounded(build(), code)), f"quant.{code}", quantization=code)


@pytest.mark.full
def test_weights_that_are_kept_in_main_memory_serve():
    made = quantised.compressed(quantised.qwen3_moe(), "w4a16-act-order")
    with serve(made.folder, cpu_offload_gb=1) as engine:
        assert engine.compare([None], model=made.twin).error < TOLERANCE
        assert engine.in_workers(_places_of_codes) == [{"cpu"}]


def _places_of_codes(scheduler):
    return {
        each.device.type for each in scheduler.tp_worker.model_runner.model.parameters() if not each.is_floating_point()
    }


@pytest.mark.full
def test_a_draft_layer_that_the_checkpoint_keeps_in_16_bits_speculates():
    made = quantised.compressed(models.qwen3_5_with_draft(), "w4a16-32", ignore=["mtp"], also=["lm_head"])
    drafts = {"speculative_num_steps": 2, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 3}
    with serve(made.folder, speculative_algorithm="NEXTN", **drafts) as engine:
        result = engine.compare([None], model=made.twin, new_tokens=6, score_prompt=False)
    assert result.error < TOLERANCE and result.outputs[0]["meta_info"]["spec_verify_ct"]
