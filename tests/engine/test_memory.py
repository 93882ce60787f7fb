"""Memory defaults follow from the model, and a launch that cannot fit says by how much."""

import dataclasses
import re

import pytest

from sglang_xpu.bench import checkpoints, shapes
from tests.harness import TOLERANCE, EngineError, in_child, models, serve
from tests.harness.arguments import resolved

pytestmark = pytest.mark.simulator

UNSIZED = dict.fromkeys(("max_total_tokens", "max_running_requests", "mem_fraction_static"))
FIELDS = ["mem_fraction_static", "chunked_prefill_size"]


def defaults(folder, shape, **flags):
    return in_child(resolved, "Engine", str(checkpoints.write_model(folder, shape, layers=32)), flags, FIELDS)[0]


def test_an_8b_model_leaves_four_fifths_of_12_gib_to_weights_and_cache(tmp_path):
    found = defaults(tmp_path / "model", shapes.LLAMA_8B)
    assert 0.8 <= found["mem_fraction_static"] < 11 / 12 and found["chunked_prefill_size"] == 2048


def test_a_wider_model_takes_shorter_chunks_and_a_flag_stays_and_is_counted(tmp_path):
    wide = dataclasses.replace(shapes.LLAMA_8B, hidden=8192, intermediate=28672)
    usual, long = defaults(tmp_path / "a", wide), defaults(tmp_path / "b", wide, chunked_prefill_size=8192)
    assert (usual["chunked_prefill_size"], long["chunked_prefill_size"]) == (1024, 8192)
    assert long["mem_fraction_static"] < usual["mem_fraction_static"] - 0.2
    assert defaults(tmp_path / "c", wide, mem_fraction_static=0.5)["mem_fraction_static"] == 0.5


def _limits(scheduler):
    rows = scheduler.tp_worker.model_runner.model.logits_processor.input_logprob_processor.logprobs_chunk_size
    return scheduler.max_running_requests, rows


def test_a_large_vocabulary_limits_the_requests_and_the_rows_of_logprobs():
    model = models.llama(vocab_size=128256, num_hidden_layers=1)
    with serve(model, **UNSIZED) as engine:
        assert engine.in_workers(_limits) == [(88, 88)]
        assert engine.compare([None]).error < TOLERANCE


def test_weights_that_do_not_fit_are_refused_with_the_shortfall_and_a_flag(tmp_path):
    model = checkpoints.write_model(tmp_path / "model", shapes.LLAMA_8B, layers=32)
    words = r"this model needs (\S+) GiB more than .*the weights take 15\.0.*"
    with (
        pytest.raises(EngineError, match=words) as caught,
        serve(model, load_format="dummy", dtype="float16", **UNSIZED),
    ):
        pass
    message = re.search(words, str(caught.value))
    assert (
        4.5 < float(message[1]) < 6 and "--tp-size 2" in message[0] and re.search("--cpu-offload-gb [56] ", message[0])
    )
    assert (
        "--quantization fp8 rounds the weights to 8.0" in message[0] and "int4 rounds the weights to 4.8" in message[0]
    )


@pytest.mark.full
def test_quantised_weights_that_do_not_fit_are_counted_with_their_head_in_8_bits(tmp_path):
    """Each layer takes 0.203 GiB, the embedding 0.98 and the head 0.49. The card fills only as the last two come."""
    model = checkpoints.write_model(tmp_path / "model", shapes.LLAMA_8B, layers=54)
    with (
        pytest.raises(EngineError, match=r"the weights take 12\.4"),
        serve(model, load_format="dummy", dtype="float16", quantization="fp8", **UNSIZED),
    ):
        pass


@pytest.mark.full
def test_weights_that_leave_no_cache_are_refused_too_and_offloading_serves():
    model, tight = models.llama(vocab_size=100_000), UNSIZED | {"mem_fraction_static": 0.003}
    with pytest.raises(EngineError, match=r"this model needs 0\.3 GiB more"), serve(model, **tight):
        pass
    with serve(models.llama(), cpu_offload_gb=1, cuda_graph_backend_decode=None) as engine:
        assert engine.compare([None]).error < TOLERANCE
