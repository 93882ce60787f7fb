"""int4 as an Intel card serves it with no flags: oneDNN's matmul, fused steps and graphs. The simulator imitates it."""

import functools

import pytest

from sglang_xpu import providers
from sglang_xpu.providers import by_rows, onednn
from sglang_xpu.simulator import onednn as imitation
from tests.engine.test_fused import fused
from tests.harness import faults, inside, models, quantised, reference, serve

pytestmark = pytest.mark.simulator

DEFAULT_GRAPHS = {"cuda_graph_backend_decode": None, "max_running_requests": 4}
TOLERANCE = 0.01  # of a logprob in float16, where rounding gives about 0.002


def provider(engine):
    return engine.in_workers(lambda scheduler: providers.choice("quant.int4").provider)[0]


@pytest.fixture(scope="module")
def engine():
    made = quantised.compressed(model := quantised.llama(), "w4a16")
    adapters = {"a": models.adapter(model), "b": models.adapter(model, r=3)}
    with serve(made.folder, adapters=adapters, dtype="float16", **DEFAULT_GRAPHS) as engine:
        engine.model = made.twin
        yield engine


@pytest.mark.parametrize("names", [["a"], ["b", None, "a"]], ids=str)
def test_it_serves_with_fusion_adapters_and_graphs(engine, names):
    with engine.recording() as ran:
        result = engine.compare(names)
    assert result.error < TOLERANCE < result.effect / 10
    assert ran.replays and ran.ops["quant.int4"] and provider(engine) == "onednn"
    launched = engine.since_launch()
    assert fused(launched) == {"fused.norm", "fused.qkv", "fused.swiglu"}
    assert not launched.kernels.keys() & {"linear_row", "linear_tile", "unpack_weights", "fused_row", "fused_tile"}


def _as_timed_on_a_card():
    """The simulator cannot time kernels. These winners give decode steps, with and without graphs, to both sides."""
    by_rows._saved = lambda specs, graphs: {1: "triton", 2: "onednn", 16: "triton", 2048: "onednn"}


def test_each_number_of_rows_takes_its_winner_checked_and_warmed_up():
    made = quantised.compressed(model := quantised.llama(), "w4a16")
    options = DEFAULT_GRAPHS | {"dtype": "float16", "cuda_graph_bs_decode": [1, 2]}
    with serve(made.folder, adapters={"a": models.adapter(model)}, setup=_as_timed_on_a_card, **options) as engine:
        assert "the int4 matmul is triton's up to 1 rows, then onednn's up to 2 rows" in engine.log
        for names in ["a"], ["a", None], ["a", None, "a"]:
            with engine.recording() as ran:
                result = engine.compare(names, model=made.twin)
            assert result.error < TOLERANCE < result.effect / 10 and not ran.variants
        launched, (checked,) = engine.since_launch(), engine.in_workers(inside.checked_variants)
    assert {"fused_row", "fused_tile"} <= launched.kernels.keys() and "unpack_weights" not in launched.kernels
    assert launched.variants <= checked


def _set_zero_points(value, scheduler):
    """Those of symmetric layers, which only oneDNN reads."""
    layer = scheduler.tp_worker.model_runner.model.model.layers[0].mlp.down_proj.base_layer
    scales = layer.quant_method.slot.weight().only.tensor("scales")
    onednn._symmetric_zero_points(scales.shape, scales.device).fill_(value)


def test_the_comparison_fails_when_it_is_broken(engine):
    engine.flush_cache()
    engine.in_workers(functools.partial(_set_zero_points, 7))
    result = engine.compare(["a", None])
    engine.in_workers(functools.partial(_set_zero_points, 8))
    engine.flush_cache()
    assert min(result.errors) > TOLERANCE


def _be_wrong_in_decode_steps():
    """The self-check's process does not inherit this."""
    right = imitation._int4_matmul

    def product(x, *others):
        return right(x, *others) * (1.05 if len(x) <= 4 else 1)

    imitation.IMITATIONS.update({name: product for name, each in imitation.IMITATIONS.items() if each is right})


@pytest.mark.full
def test_the_comparison_fails_when_it_is_wrong_in_replays_alone():
    made = quantised.compressed(quantised.llama(), "w4a16")
    with serve(made.folder, dtype="float16", setup=_be_wrong_in_decode_steps, **DEFAULT_GRAPHS) as engine:
        prefill, decode = (engine.compare([None], model=made.twin, new_tokens=count).error for count in (1, 6))
    assert prefill < TOLERANCE < decode


@pytest.mark.full
@pytest.mark.parametrize(
    ("scheme", "dtype", "config"),
    [("w4a16-act-order", "bfloat16", {}), ("w4a16-channel", "float16", {"attention_bias": True})],
)
def test_other_formats_and_a_quantised_head(scheme, dtype, config):
    made = quantised.compressed(model := quantised.llama(**config), scheme, also=["lm_head"])
    adapters = {"a": models.adapter(model, target_modules=[*models.LINEAR, "lm_head"])}
    with serve(made.folder, adapters=adapters, dtype=dtype, **DEFAULT_GRAPHS) as engine, engine.recording() as ran:
        result = engine.compare(["a", None], model=made.twin)
        assert provider(engine) == "onednn" and fused(engine.since_launch())
    limit = TOLERANCE if dtype == "float16" else reference.bound(made.twin, dtype)
    assert ran.replays and result.error < limit < result.effect


@pytest.mark.full
def test_our_kernels_take_over_if_it_is_wrong_only_for_wide_layers(tmp_path):
    made = quantised.compressed(quantised.llama(intermediate_size=576), "w4a16")
    env = faults.environment("onednn=wide", tmp_path)
    with serve(made.folder, dtype="float16", setup=faults.plant, env=env) as engine:
        assert engine.compare([None], model=made.twin).error < TOLERANCE
        assert "onednn implementation of quant.int4 failed the self-check" in engine.log
        assert provider(engine) == "triton"
