"""The memory defaults and `check` count what speculation takes."""

import pytest

from sglang_xpu.check.examination import Examination
from tests.harness import TORCH, child, drafts, in_child, models, serve
from tests.harness.arguments import resolved
from tools.cards import sizes
from tools.models import trying

pytestmark = pytest.mark.simulator

GIB = 1 << 30


def surveyed(model, options, scratch):
    """Returns what `check` says of the launch's memory."""
    child.fork_server()
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    examination = Examination(str(model), flags, scratch, lambda step: None)
    found = list(examination.survey())
    assert examination.facts, found[0].detail
    return examination.facts["memory"]


def test_the_reserve_counts_the_draft_tokens_that_sglang_chooses(tmp_path):
    model, fields = (
        trying.write(sizes.MODELS["Llama 3.1 8B"], tmp_path),
        ["mem_fraction_static", "max_running_requests"],
    )
    chosen, given, fewer = (
        in_child(resolved, "Engine", model, {"speculative_algorithm": "NGRAM"} | flags, fields)[0]
        for flags in ({}, {"speculative_num_draft_tokens": 12}, {"speculative_num_draft_tokens": 4})
    )
    assert chosen == given and chosen["max_running_requests"] < fewer["max_running_requests"] < 48


@pytest.mark.full
def test_qwen3_5_9b_in_int4_has_room_to_speculate_on_a_b580(tmp_path):
    model = trying.write(sizes.MODELS["Qwen3.5 9B"], tmp_path / "model")
    plain, speculating = (
        surveyed(model, {"quantization": "int4", "speculative_algorithm": name}, tmp_path) for name in ("none", "NEXTN")
    )
    print(plain, speculating)
    assert 0.1 < speculating["weights_gib"] - plain["weights_gib"] < 0.5  # one layer, and no embedding or head
    assert 16384 < speculating["cache_tokens"] < plain["cache_tokens"]


def _weights_bytes(scheduler):
    both = scheduler.tp_worker.model_runner.model, scheduler.draft_worker.draft_worker.draft_runner.model
    return sum({weight.data_ptr(): weight.nbytes for model in both for weight in model.parameters()}.values())


@pytest.mark.full
@pytest.mark.parametrize("draft", [drafts.eagle, drafts.eagle3, drafts.standalone])
def test_check_counts_the_weights_that_the_server_holds(draft, tmp_path):
    model = models.llama(vocab_size=50_000, num_hidden_layers=2)
    with serve(model, env=TORCH, **draft(model)) as engine:
        (held,) = engine.in_workers(_weights_bytes)
    counted = surveyed(model, draft(model) | {"dtype": "float32"}, tmp_path)["weights_gib"] * GIB
    assert counted == pytest.approx(held, rel=0.02)
