"""Decode graphs are the default where the evidence supports them, and give way to eager steps if a check fails."""

import pytest
import torch

from sglang_xpu import simulator
from tests.harness import TOLERANCE, faults, in_child, models, reference, serve
from tests.harness.arguments import resolved

NO_FLAG = {"cuda_graph_backend_decode": None, "max_running_requests": 4}
LENIENT = {"SGLANG_XPU_STRICT": "0"}


def decode_graphs(options, card="B580", version=None):
    def resolve(model):
        simulator.fit(getattr(simulator, card))
        if version:
            torch.__version__ = torch.torch_version.TorchVersion(version)
        import logging

        logging.getLogger("sglang_xpu").setLevel(logging.INFO)
        values, log = resolved("Engine", model, options, ["cuda_graph_config"])
        return values["cuda_graph_config"].decode.backend, log

    return in_child(resolve, models.llama())


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("launch", "backend", "words"),
    [
        (({},), "full", ""),
        (({}, "A770"), "disabled", "not known to be right on Intel(R) Arc(TM) A770"),
        (({}, "B580", "2.9.1"), "disabled", "need torch 2.14"),
        (({"tp_size": 2},), "disabled", "several cards"),
        (({"speculative_algorithm": "NGRAM"},), "full", ""),
        (({"speculative_algorithm": "NGRAM"}, "A770"), "disabled", "not known to be right on"),
        (({"disable_decode_cuda_graph": True},), "disabled", "as the flags say"),
        (({"cuda_graph_backend_decode": "full"}, "A770"), "full", "as the flags say"),
        (({"cuda_graph_backend_decode": "full", "tp_size": 2},), "full", "can replay as NaN"),
    ],
)
def test_the_default_follows_the_evidence_and_a_flag_wins(launch, backend, words):
    found, log = decode_graphs(*launch)
    assert found == backend and words in log


def _in_use(scheduler):
    pools = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
    return [pool.size - pool.available_size() for pool in pools], scheduler.tree_cache.total_size()


def gemma3():
    import transformers

    kinds = ["sliding_attention", "full_attention"]
    return models.tiny(
        transformers.Gemma3TextConfig(
            **models.SIZES | {"tie_word_embeddings": True}, head_dim=32, sliding_window=32, layer_types=kinds
        )
    )


@pytest.mark.parametrize(
    "build",
    [
        models.llama,
        *(pytest.param(build, marks=pytest.mark.full) for build in (models.qwen3_5, gemma3, models.qwen3_moe)),
    ],
)
def test_with_no_flag_decode_is_replayed_and_the_check_leaves_no_trace(build):
    adapters = {"a": models.adapter(build(), target_modules=["q_proj", "o_proj"])}
    with serve(build(), adapters=adapters, **NO_FLAG) as engine:
        assert "decode runs in graphs" in engine.log
        ((used, cached),) = engine.in_workers(_in_use)
        assert used == [0, 0] and cached in (0, (0, 0))
        with engine.recording() as ran:
            result = engine.compare(["a", None])
    assert ran.replays and result.error < TOLERANCE < result.effect


def _lose_the_adapters_in_a_replay():
    """The tables that graphs read stay as the capture left them, which no capture on dummy rows would show."""
    from sglang_xpu.ops.lora.layout import StaticRouting

    update = StaticRouting.update
    StaticRouting.update = lambda self, runs: update(self, [run._replace(rank=0) for run in runs])


def _raise_in_capture():
    from sglang.srt.layers.layernorm import RMSNorm

    from sglang_xpu import device

    norm = RMSNorm.forward_xpu

    def forward(*args, **kwargs):
        if device.module().is_current_stream_capturing():
            raise RuntimeError("planted")
        return norm(*args, **kwargs)

    RMSNorm.forward_xpu = forward


@pytest.mark.parametrize(
    ("setup", "planted", "cause"),
    [
        (_lose_the_adapters_in_a_replay, "", "a replay's logits are"),
        pytest.param(faults.plant, "capture=crash", "it crashed (Segmentation fault)", marks=pytest.mark.full),
        pytest.param(_raise_in_capture, "", "the capture raised", marks=pytest.mark.full),
    ],
    ids=["wrong replay", "crash", "error"],
)
def test_a_fault_ends_in_a_server_that_answers_rightly_and_warns(setup, planted, cause, tmp_path):
    model, env = models.llama(), faults.environment(planted, tmp_path) if planted else LENIENT
    with serve(model, adapters={"a": models.adapter(model)}, setup=setup, env=env, **NO_FLAG) as engine:
        with engine.recording() as ran:
            result = engine.compare(["a", None])
        (warning,) = [line for line in engine.log.splitlines() if "graphs failed their check" in line]
    assert cause in warning and "decode runs eagerly" in warning
    assert result.error < TOLERANCE < result.effect and not ran.replays and ran.kernels["lora_shrink_expand_row"]


def mild_adapter(model, seed=0):
    """It moves logprobs by about a third, and a step's logits by less than bfloat16's limit for a replay."""
    return models.adapter(model, seed=seed, std=0.012)


def _round_differently_in_a_replay():
    """As other kernels and splits would on a GPU: a graph's attention is off by up to two roundings."""
    from sglang.srt.layers.radix_attention import RadixAttention

    from sglang_xpu import device

    attend = RadixAttention.forward

    def forward(*args, **kwargs):
        out = attend(*args, **kwargs)
        if not device.module().is_current_stream_capturing():
            return out
        return (out.float() * (1 + (out.float() * 1e4).sin() / 128)).to(out.dtype)

    RadixAttention.forward = forward


def _lose_them_and_round_differently():
    _lose_the_adapters_in_a_replay()
    _round_differently_in_a_replay()


def _swap_the_adapters_in_a_replay():
    from sglang_xpu.ops.lora.layout import StaticRouting

    update = StaticRouting.update
    StaticRouting.update = lambda self, runs: update(self, [*runs[1::-1], *runs[2:]])


@pytest.mark.parametrize(
    ("setup", "slots"),
    [
        pytest.param(_lose_them_and_round_differently, None, id="lost"),
        pytest.param(_lose_the_adapters_in_a_replay, 1, id="lost from the only slot", marks=pytest.mark.full),
        pytest.param(_swap_the_adapters_in_a_replay, None, id="swapped", marks=pytest.mark.full),
    ],
)
def test_a_replay_that_loses_a_mild_adapter_is_caught_in_bfloat16(setup, slots):
    model = models.llama()
    adapters = {"a": mild_adapter(model), "b": mild_adapter(model, seed=1)}
    options = {"dtype": "bfloat16", "max_device_loras": slots} | NO_FLAG
    with serve(model, adapters=adapters, setup=setup, env=LENIENT, **options) as engine, engine.recording() as ran:
        result = engine.compare(["a"], new_tokens=8)
        log = engine.log
    assert not ran.replays and "a replay loses a request's adapter" in log
    assert result.error < reference.bound(model, "bfloat16") < result.effect


@pytest.mark.full
@pytest.mark.parametrize("std", [0.0, 0.002, 0.012])
@pytest.mark.parametrize("build", [models.llama, models.qwen3_moe])
def test_rounding_is_not_taken_for_a_lost_adapter_however_weak_that_is(build, std):
    targets = ["q_proj", "v_proj", "o_proj"]
    adapters = {name: models.adapter(build(), seed, std, target_modules=targets) for seed, name in enumerate("ab")}
    with serve(build(), adapters=adapters, setup=_round_differently_in_a_replay, dtype="bfloat16", **NO_FLAG) as engine:
        assert "decode runs in graphs" in engine.log
