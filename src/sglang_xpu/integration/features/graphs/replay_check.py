"""Checks decode graphs on the loaded model: runs the same requests eagerly and in graphs, and compares their logits.

The check runs in the scheduler before any request arrives, and leaves the KV cache and the prefix cache empty.
"""

import contextlib
import functools
import itertools
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_lora
from sglang.srt.sampling.sampling_params import SamplingParams
from torch import Tensor

from sglang_xpu.errors import brief

# The prompt lengths of each batch. They differ from the length 1 at which graphs are captured, and the second batch
# needs a row of padding.
BATCHES = ((259,), (3, 66, 33))
STEPS = 2  # decode steps; the second reads the KV cache that the first wrote
# The allowed L2 error of a row of logits, relative to the norm of that row about its mean. The limits are loose because
# eager steps and replays round differently, and so may route a token to different experts.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}
# An adapter may change the logits by less than the tolerance, so a replay that drops it could pass. So if a row with an
# adapter has an error above this share of the tolerance, we also measure the adapter's effect on each path.
SUSPECT_SHARE = 1 / 20
# A replay must keep this share of an adapter's effect. If the effect is only rounding, a correct one keeps about half.
MIN_EFFECT_KEPT = 0.25
# Each try uses different tokens. A dropped adapter shows in every try, but a change of expert by rounding does not.
TRIES = 3

Decode = Callable[..., Tensor]  # `_decode`, with its first arguments already bound


def turn_off_graphs(runner: Any) -> None:
    runner.decode_cuda_graph_runner = None
    if runner.lora_manager:
        runner.lora_manager.max_bs_in_decode_cuda_graph = 0  # or LoRA would still prepare each batch for a graph


@contextlib.contextmanager
def eagerly(runner: Any) -> Iterator[None]:
    graphs, max_bs = runner.decode_cuda_graph_runner, getattr(runner.lora_manager, "max_bs_in_decode_cuda_graph", 0)
    turn_off_graphs(runner)
    try:
        yield
    finally:
        runner.decode_cuda_graph_runner = graphs
        if runner.lora_manager:
            runner.lora_manager.max_bs_in_decode_cuda_graph = max_bs


def failure(scheduler: Any, run: Decode | None = None, new_tokens: int = STEPS) -> str | None:
    """Returns how graph replays differ from eager steps, or None if they agree.

    `run` takes the place of `_decode` for another kind of step, whose requests may grow by `new_tokens`.
    """
    runner, run = scheduler.tp_worker.model_runner, run or functools.partial(_decode, scheduler)
    max_requests = min(runner.decode_cuda_graph_runner.max_bs, scheduler.max_running_requests)
    longest = min(scheduler.max_req_input_len, runner.max_total_num_tokens // 4) - new_tokens  # 3 prompts fit
    for batch in BATCHES:
        lengths = [max(min(length, longest), 1) for length in batch[:max_requests]]
        adapters = _adapters(runner.lora_manager, len(lengths))
        decode = functools.partial(run, lengths, adapters)
        try:
            if why := _difference(decode, [uid is not None for uid in adapters], TOLERANCES[runner.dtype]):
                return f"for a batch of {len(lengths)}, {why}"
        except Exception as error:
            why = f"comparing them with eager steps raised {brief(error)}"
            if not scheduler.is_fully_idle():  # it still holds the check's requests, so it cannot serve
                raise RuntimeError(
                    f"sglang-xpu: graphs failed their check: {why}. Launch with `--cuda-graph-backend-decode disabled`."
                ) from error
            return why
    return None


def _difference(decode: Decode, has_adapter: Sequence[bool], tolerance: float) -> str | None:
    """Only the first try is held to `tolerance`. Later ones retest `suspects`: rows whose adapter may be dropped."""
    suspects = torch.tensor(has_adapter)
    for seed in range(TRIES):
        eager, replayed = decode(seed, in_graph=False), decode(seed, in_graph=True)
        spread = (eager - eager.mean(-1, keepdim=True)).norm(dim=-1)
        errors = (replayed - eager).norm(dim=-1) / spread
        if seed == 0 and not errors.max() <= tolerance:
            return f"a replay's logits are {errors.max():.0%} off an eager step's"
        suspects &= (errors > SUSPECT_SHARE * tolerance).all(0)
        if suspects.any():
            base = (decode(seed, in_graph=in_graph, with_adapters=False) for in_graph in (False, True))
            suspects &= _loses_adapter(eager, replayed, *base).all(0)
        if not suspects.any():
            return None
    return "a replay loses a request's adapter"


def _loses_adapter(eager: Tensor, replayed: Tensor, base: Tensor, base_replayed: Tensor) -> Tensor:
    """Returns, for each step and row, whether the replay keeps less than MIN_EFFECT_KEPT of the adapter's effect.

    `base` and `base_replayed` are the two paths' logits without adapters. Each path is compared with its own base, so
    most rounding differences between the paths cancel. The two bases differ by rounding alone, so an adapter's effect
    counts only if it is well above that difference.
    """
    effect, replayed_effect = eager - base, replayed - base_replayed
    kept = (effect * replayed_effect).sum(-1) / effect.square().sum(-1)  # the projection onto the eager effect
    return (kept < MIN_EFFECT_KEPT) & (effect.norm(dim=-1) > 2 * (base_replayed - base).norm(dim=-1))


def _adapters(manager: Any, rows: int) -> list[str | None]:
    """Returns each row's adapter. Rows cycle through up to two adapters, pinned first, and None, which takes a slot."""
    loaded = sorted(manager.loras, key=lambda uid: not manager.lora_refs[uid].pinned) if manager else []
    slots = get_lora().max_device_loras
    cycle = [*loaded[: min(2, max(slots - 1, 1))], None][:slots]
    return [cycle[row % len(cycle)] for row in range(rows)]


def _ordinary_tokens(runner: Any) -> range:
    return range(min(runner.model_config.vocab_size // 2, 20_000))  # special tokens have higher ids


def random_prompts(runner: Any, lengths: Sequence[int], rng: random.Random) -> list[list[int]]:
    return [rng.choices(_ordinary_tokens(runner), k=length) for length in lengths]


def new_requests(prompts: Sequence[list[int]], adapters: Sequence[str | None], new_tokens: int) -> list[Req]:
    requests = []
    for index, (prompt, adapter) in enumerate(zip(prompts, adapters, strict=True)):
        params = SamplingParams(temperature=0, max_new_tokens=new_tokens, ignore_eos=True)
        params.normalize(None)
        requests.append(Req(f"graph-check-{index}", "", array("q", prompt), params, lora_id=adapter))
        requests[-1].logprob_start_len = -1
    return requests


@torch.no_grad()
def _decode(
    scheduler: Any,
    lengths: Sequence[int],
    adapters: Sequence[str | None],
    seed: int,
    in_graph: bool,
    with_adapters: bool = True,
) -> Tensor:
    """Runs a prefill and `STEPS` decode steps, and returns the decode logits as [steps, rows, vocabulary].

    Every input token comes from `seed` and not from sampling, so both paths see the same inputs. If `with_adapters` is
    false, the requests drop their adapters after the prefill.
    """
    runner, rng = scheduler.tp_worker.model_runner, random.Random(seed)
    pools = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator, scheduler.tree_cache

    def forward(batch: ScheduleBatch, tokens: list[int]) -> Any:
        batch.input_ids = torch.tensor(tokens, device=runner.device)
        with contextlib.nullcontext() if in_graph else eagerly(runner):
            return runner.forward(ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False))

    try:
        prompts = random_prompts(runner, lengths, rng)
        requests = new_requests(prompts, adapters, STEPS + 1)
        for request, length in zip(requests, lengths, strict=True):
            request.init_next_round_input(scheduler.tree_cache)
            request.extend_end = length
        batch = ScheduleBatch.init_new(requests, *pools, runner.model_config, scheduler.spec_algorithm)
        batch.prepare_for_extend()
        forward(batch, [*itertools.chain(*prompts)])
        logits = []
        for _ in range(STEPS):
            tokens = rng.choices(_ordinary_tokens(runner), k=len(lengths))
            for request, token in zip(batch.reqs, tokens, strict=True):
                request.output_ids.append(token)
                request.lora_id = request.lora_id if with_adapters else None
            batch.prepare_for_decode()
            result = forward(batch, tokens)
            if result.can_run_graph != in_graph:
                raise RuntimeError("a step ran eagerly when it should have replayed a graph, or the reverse")
            logits.append(result.logits_output.next_token_logits.float().cpu())
        return torch.stack(logits).nan_to_num(nan=torch.nan, neginf=0.0)  # a model may mask some tokens with -inf
    finally:
        if not scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("the caches could not be emptied")
