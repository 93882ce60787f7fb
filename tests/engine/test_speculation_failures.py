"""Inputs on which speculation has failed in other engines on Intel GPUs. Each test names the report.

A wait for the device during a capture (vllm#56917) is in `test_speculation_graphs`.
"""

import pytest
import torch

from sglang_xpu import ops
from sglang_xpu.ops.core.cases import Case
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.paged_attention import cases
from sglang_xpu.ops.paged_attention.spec import PagedAttention
from tests.engine import draws
from tests.engine.test_graphs import NO_FLAG
from tests.engine.test_qwen3_5 import POOL
from tests.harness import TOLERANCE, TORCH, drafts, models, reference, serve

pytestmark = pytest.mark.full

CHUNK, VERIFIED = 64, 5
FOUR_DRAFTS = {"speculative_num_steps": 4, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": VERIFIED}
WARNING = "the model accepted no draft"


def _state_address(scheduler):
    return scheduler.req_to_token_pool.mamba_pool.mamba_cache.temporal.data_ptr()


class TestAHybridModelWithFourDraftsInGraphs:
    """vllm#54785 is about four drafts in graphs."""

    @pytest.fixture(scope="class")
    def engine(self):
        options = {"chunked_prefill_size": CHUNK, "enable_mixed_chunk": True, "context_length": 256} | POOL | NO_FLAG
        with serve(
            models.qwen3_5_with_draft(), env=TORCH, speculative_algorithm="NEXTN", **FOUR_DRAFTS, **options
        ) as engine:
            assert "decode runs in graphs" in engine.log
            yield engine

    def test_requests_that_speculate_beside_those_that_do_not(self, engine):
        """vllm-xpu-kernels#510. One request decodes while another's chunks arrive, and a third ends at its prefill."""
        prompts = [reference.prompt(length, seed) for seed, length in enumerate((7, 3 * CHUNK + 9, 11))]
        settings = [{"temperature": 0}] * 3
        lengths = [settings[0] | {"max_new_tokens": count} for count in (16, 6, 1)]
        outputs = draws.generate(engine, prompts, lengths, 0)
        assert draws.departures(engine.model, prompts, settings, outputs) == 0
        assert [bool(output["meta_info"].get("spec_verify_ct")) for output in outputs] == [True, True, False]

    @pytest.mark.parametrize("length", [VERIFIED, CHUNK + VERIFIED])
    def test_a_last_chunk_as_long_as_a_verify_step_is_not_replayed_as_one(self, engine, length):
        """vllm-xpu-kernels#548."""
        engine.flush_cache()
        assert engine.compare([None], [reference.prompt(length)], new_tokens=6, score_prompt=False).error < TOLERANCE

    def test_its_drafts_are_accepted(self, engine):
        """vllm#52107."""
        with engine.recording() as ran:
            result = engine.compare([None], new_tokens=24, score_prompt=False)
        assert result.error < TOLERANCE and ran.replays
        assert result.outputs[0]["meta_info"]["spec_verify_ct"] < 23 and WARNING not in engine.log

    @pytest.mark.simulator
    def test_its_states_have_addresses_above_2_to_the_63(self, engine):
        """vllm#48109. SGLang commits the accepted tokens' states through a table of addresses."""
        assert engine.in_workers(_state_address)[0] >= 1 << 63
        assert engine.compare([None] * 2, new_tokens=8, score_prompt=False).error < TOLERANCE


def test_drafts_that_are_never_accepted_are_reported_once():
    """vllm#52107."""
    model = models.llama(vocab_size=20_000, num_hidden_layers=1)
    with serve(model, env=TORCH, **drafts.eagle(model) | drafts.CHAIN) as engine:
        assert engine.compare([None] * 8, new_tokens=36, score_prompt=False).error < TOLERANCE
        assert engine.log.count(WARNING) == 1


def test_attention_verifies_drafts_after_160_000_tokens(device):
    """vllm#55425. Only the kernel runs, because the simulator cannot prefill so long a prompt."""
    layer, op = (
        PagedAttention(torch.float16, 2, 1, 64, 64, drafts=3, page_size=64),
        ops.declared()["paged_attention.verify"],
    )
    case = Case("a long context", layer.dtype, lambda make: cases.build_extend(make, layer, (3,), (160_000,)))
    assert compare(op, case, op.triton, device) <= 1
