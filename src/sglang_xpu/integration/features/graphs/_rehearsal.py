"""Runs the same requests with eager steps and with replays, and compares their logits. It leaves the caches empty."""

import contextlib
import itertools
import random
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_lora
from sglang.srt.sampling.sampling_params import SamplingParams
from torch import Tensor

from sglang_xpu.providers.selfcheck.trial import brief

# Each batch's prompts. Graphs are captured on prompts of one token, and the second batch needs a row of padding.
BATCHES = ((259,), (3, 66, 33))
STEPS = 2  # the second reads what the first wrote
# A row's error as a share of the spread of its logits. The two paths round differently, and so may pick another expert.
LIMITS = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}


def turn_off_graphs(runner: Any) -> None:
    runner.decode_cuda_graph_runner = None
    if runner.lora_manager:
        runner.lora_manager.max_bs_in_decode_cuda_graph = 0  # or LoRA would still prepare each batch for a graph


@contextlib.contextmanager
def _eagerly(runner: Any) -> Iterator[None]:
    graphs, most = runner.decode_cuda_graph_runner, getattr(runner.lora_manager, "max_bs_in_decode_cuda_graph", 0)
    turn_off_graphs(runner)
    try:
        yield
    finally:
        runner.decode_cuda_graph_runner = graphs
        if runner.lora_manager:
            runner.lora_manager.max_bs_in_decode_cuda_graph = most


def failure(scheduler: Any) -> str | None:
    runner = scheduler.tp_worker.model_runner
    rows = min(runner.decode_cuda_graph_runner.max_bs, scheduler.max_running_requests)
    longest = min(scheduler.max_req_input_len, runner.max_total_num_tokens // 4) - STEPS
    for batch in BATCHES:
        lengths = [max(min(length, longest), 1) for length in batch[:rows]]
        try:
            with _eagerly(runner):
                right = _decode(scheduler, lengths, replays=False)
            replayed = _decode(scheduler, lengths, replays=True)
        except Exception as error:
            return f"comparing them with eager steps raised {brief(error)}"
        error_share = float(((replayed - right).norm(dim=1) / (right - right.mean(1, keepdim=True)).norm(dim=1)).max())
        if not error_share <= LIMITS[runner.dtype]:
            return f"for a batch of {len(lengths)}, a replay's logits are {error_share:.0%} off an eager step's"
    return None


def _requests(scheduler: Any, prompts: Sequence[list[int]]) -> list[Req]:
    """They take the adapters that are loaded in turn, as far as the pool has room, and the last takes none."""
    manager = scheduler.tp_worker.model_runner.lora_manager
    loaded = sorted(manager.loras, key=lambda uid: not manager.lora_refs[uid].pinned) if manager else []
    adapters = itertools.cycle([*loaded[: min(2, get_lora().max_device_loras - 1)], None])
    requests = []
    for index, prompt in enumerate(prompts):
        settings = SamplingParams(temperature=0, max_new_tokens=STEPS + 1)
        requests.append(Req(f"graph-check-{index}", "", array("q", prompt), settings, lora_id=next(adapters)))
        requests[-1].logprob_start_len = -1
        requests[-1].init_next_round_input(scheduler.tree_cache)
        requests[-1].extend_end = len(prompt)
    return requests


@torch.no_grad()
def _decode(scheduler: Any, lengths: Sequence[int], replays: bool) -> Tensor:
    """The logits of each row at each step. The tokens are fixed, so that no difference changes what follows."""
    runner, chance = scheduler.tp_worker.model_runner, random.Random(0)
    words = range(min(runner.model_config.vocab_size // 2, 20_000))  # special tokens come later
    pools = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator, scheduler.tree_cache

    def forward(batch: ScheduleBatch, tokens: list[int]) -> Any:
        batch.input_ids = torch.tensor(tokens, device=runner.device)
        return runner.forward(ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False))

    try:
        prompts = [chance.choices(words, k=length) for length in lengths]
        batch = ScheduleBatch.init_new(
            _requests(scheduler, prompts), *pools, runner.model_config, scheduler.spec_algorithm
        )
        batch.prepare_for_extend()
        forward(batch, [*itertools.chain(*prompts)])
        logits = []
        for _ in range(STEPS):
            tokens = chance.choices(words, k=len(lengths))
            for request, token in zip(batch.reqs, tokens, strict=True):
                request.output_ids.append(token)
            batch.prepare_for_decode()
            result = forward(batch, tokens)
            if result.can_run_graph != replays:
                raise RuntimeError("the step did not take the path that it was meant to")
            logits.append(result.logits_output.next_token_logits.float().cpu())
        return torch.cat(logits).nan_to_num(nan=torch.nan, neginf=0.0)  # a model may rule some tokens out
    finally:
        if not scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("the caches could not be emptied")
