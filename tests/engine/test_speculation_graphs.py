"""The steps of speculation run in graphs by default, and give way to eager steps if their check fails."""

import functools

import pytest

from tests.engine.test_graphs import (
    LENIENT,
    NO_FLAG,
    _in_use,
    _lose_the_adapters_in_a_replay,
    _round_differently_in_a_replay,
    decode_graphs,
    gemma3,
    mild_adapter,
)
from tests.engine.test_qwen3_5 import POOL, VISION
from tests.harness import TOLERANCE, TORCH, drafts, in_child, models, reference, serve
from tests.harness.arguments import resolved
from tools.models.common import GENERATIVE

full = pytest.mark.full
PROMPTS = [reference.prompt(37), reference.prompt(9, seed=1), reference.prompt(5, seed=2)]
GEMMA_4 = next(name for name in GENERATIVE if name.startswith("Gemma 4"))


def mtp(model, shape=drafts.CHAIN):
    return {"speculative_algorithm": "NEXTN", **shape, **POOL}


def eagle3_chain(model):
    return drafts.eagle3(model) | drafts.CHAIN


@pytest.mark.parametrize("route", ["Engine", "command line"])
def test_none_leaves_graphs_and_adapters_on(route):
    options = {"speculative_algorithm": "none", "enable_lora": True, "max_lora_rank": 8}
    options["lora_target_modules"] = "q_proj" if route == "command line" else ["q_proj"]
    fields = ["speculative_algorithm", "cuda_graph_config", "enable_lora", "max_running_requests"]
    values, _ = in_child(resolved, route, models.llama(), options, fields)
    assert values.pop("cuda_graph_config").decode.backend == "full"
    assert values == {"speculative_algorithm": None, "enable_lora": True, "max_running_requests": None}


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("draft", "more", "named"),
    [(drafts.standalone, {}, "STANDALONE"), (eagle3_chain, {"speculative_adaptive": True}, "--speculative-adaptive")],
)
def test_speculation_that_the_check_cannot_follow_runs_eagerly(draft, more, named):
    backend, log = decode_graphs(draft(models.llama()) | more)
    assert backend == "disabled" and f"speculation with {named}" in log


@pytest.mark.parametrize(
    ("build", "draft", "graphs"),
    [
        pytest.param(models.qwen3_5_with_draft, mtp, 3, id="MTP"),
        pytest.param(models.llama, drafts.ngram, 1, id="NGRAM", marks=full),
        pytest.param(models.llama, drafts.eagle3, 3, id="EAGLE3 tree", marks=full),
        pytest.param(models.llama, drafts.eagle, 3, id="EAGLE tree", marks=full),
        pytest.param(models.llama, drafts.dflash, 2, id="DFLASH", marks=full),
        pytest.param(gemma3, drafts.ngram, 1, id="NGRAM in a window", marks=full),
        pytest.param(
            models.qwen3_5_with_draft, functools.partial(mtp, shape=drafts.TREE), 3, id="MTP tree", marks=full
        ),
        pytest.param(lambda: models.published(GEMMA_4), drafts.gemma4_assistant, 2, id="assistant", marks=full),
    ],
)
def test_with_no_flag_rounds_are_replayed_and_the_check_leaves_no_trace(build, draft, graphs):
    model = build()
    with serve(model, env=TORCH, context_length=128, **draft(model), **NO_FLAG) as engine:
        assert "decode runs in graphs" in engine.log and "graph-check" not in engine.log
        ((used, cached),) = engine.in_workers(_in_use)
        assert used == [0, 0] and cached in (0, (0, 0))
        with engine.recording() as ran:  # the second time, n-grams draft the first time's answers
            results = [engine.compare([None] * 3, PROMPTS, new_tokens=6, score_prompt=False) for _ in range(2)]
    rounds = sum(max(output["meta_info"]["spec_verify_ct"] for output in result.outputs) for result in results)
    assert max(result.error for result in results) < 3 * TOLERANCE and ran.replays >= graphs * rounds > 0
    if draft is drafts.ngram:
        assert results[1].outputs[0]["meta_info"]["spec_verify_ct"] < 4, "most drafts were accepted"


@full
def test_the_check_runs_on_a_multimodal_model_with_a_tokenizer():
    model = models.qwen3_5_with_images()
    with serve(model, env=TORCH, context_length=128, **drafts.ngram(model), **VISION, **NO_FLAG) as engine:
        assert "decode runs in graphs" in engine.log and "graph-check" not in engine.log
        assert engine.compare([None], score_prompt=False).error < TOLERANCE


@full
def test_our_kernels_are_right_in_the_graphs_of_a_round():
    model = models.qwen3_5_with_draft()
    with serve(model, context_length=32, **mtp(model), **NO_FLAG | {"max_running_requests": 2}) as engine:
        assert "decode runs in graphs" in engine.log and engine.since_launch().ops["paged_attention.verify"]
        with engine.recording() as ran:
            result = engine.compare([None] * 2, new_tokens=5, score_prompt=False)
    assert result.error < TOLERANCE and ran.replays


@full
@pytest.mark.parametrize("draft", [drafts.ngram, drafts.eagle3])
def test_rounding_is_not_taken_for_a_fault(draft):
    model, options = models.llama(), {"dtype": "bfloat16", "setup": _round_differently_in_a_replay, "env": TORCH}
    adapters = {"a": mild_adapter(model)}
    with serve(model, adapters=adapters, context_length=128, **options, **draft(model), **NO_FLAG) as engine:
        assert "decode runs in graphs" in engine.log


def _spoil_the_draft_s_replays():
    from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner as Runner

    execute = Runner.execute

    def spoilt(*args):
        parents, order, tokens, probabilities = execute(*args)
        tokens[:, 1:] = 0
        return parents, order, tokens, probabilities

    Runner.execute = spoilt


def _spoil_the_extend_step_s_replays():
    from sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner import EAGLEDraftExtendCudaGraphRunner as Runner

    execute = Runner.execute

    def spoilt(*args):
        output = execute(*args)
        output.hidden_states = output.hidden_states.roll(1, dims=-1)
        return output

    Runner.execute = spoilt


def _spoil_the_block_draft_s_replays():
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

    init = DFlashWorkerV2.init_cuda_graphs

    def init_and_spoil(worker):
        init(worker)

        def forward(*args, **kwargs):
            result = ModelRunner.forward(worker.draft_model_runner, *args, **kwargs)
            if result.can_run_graph:
                result.logits_output.hidden_states.zero_()
                if worker._draft_sampler:
                    worker._draft_sampler.out.zero_()
            return result

        worker.draft_model_runner.forward = forward

    DFlashWorkerV2.init_cuda_graphs = init_and_spoil


def _wait_for_the_device_in_the_draft_s_capture():
    from sglang.srt.models.llama_eagle3 import LlamaModel

    forward = LlamaModel.forward

    def waiting(self, input_ids, *args, **kwargs):
        input_ids.sum().item()
        return forward(self, input_ids, *args, **kwargs)

    LlamaModel.forward = waiting


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        pytest.param(_lose_the_adapters_in_a_replay, "a replay's logits are", id="verify"),
        pytest.param(_spoil_the_draft_s_replays, "proposes other tokens", id="draft", marks=full),
        pytest.param(_spoil_the_block_draft_s_replays, "proposes other tokens", id="DFLASH", marks=full),
        pytest.param(_spoil_the_extend_step_s_replays, "the draft's extend step is", id="extend", marks=full),
        pytest.param(_wait_for_the_device_in_the_draft_s_capture, "the draft's capture raised", id="wait", marks=full),
    ],
)
def test_a_broken_step_ends_in_a_server_that_answers_rightly_and_warns(setup, cause):
    model, env = models.llama(), LENIENT | {"SGLANG_XPU_PROVIDER": "torch,lora=triton"}
    options = {"adapters": {"a": models.adapter(model, target_modules=["o_proj"])}, "context_length": 64}
    draft = drafts.dflash if setup is _spoil_the_block_draft_s_replays else eagle3_chain
    with serve(model, setup=setup, env=env, **options, **draft(model), **NO_FLAG) as engine:
        with engine.recording() as ran:
            result = engine.compare(["a", None], score_prompt=False)
        (warning,) = [line for line in engine.log.splitlines() if "graphs failed their check" in line]
    assert cause in warning and "--speculative-algorithm none" in warning
    assert result.error < TOLERANCE < result.effect and not ran.replays
