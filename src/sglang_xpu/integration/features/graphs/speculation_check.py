"""Checks the graphs of speculation: serves the same requests eagerly and in graphs, and compares each step of a round.

A round has up to three steps. The draft proposes tokens, the model verifies them, and the draft extends its own KV
cache with those that were accepted. Rounding can change a proposed or an accepted token, after which two runs have
nothing in common. So the first run of a batch records the outputs of each step, and in a later run each step's outputs
are compared and then overwritten with the recorded ones.
"""

import collections
import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.runtime_context import get_schedule
from sglang.srt.sampling.verify_rows import VerifyRows
from torch import Tensor

from sglang_xpu.integration.core.seam import relies_on
from sglang_xpu.integration.features.graphs import replay_check
from sglang_xpu.integration.features.graphs.replay_check import STEPS, TOLERANCES

# A replay must propose this share of the eager draft's tokens. Rounding changes a few, and all that follow from those.
MIN_DRAFTS_KEPT = 0.25


def _draft_graphs(scheduler: Any) -> list[tuple[Any, str]]:
    """Returns each attribute that holds graphs of the draft, with its owner. N-grams have no draft model."""
    if (draft := scheduler.draft_worker.draft_worker) is None:
        return []
    if scheduler.spec_algorithm.is_dflash():
        return [(draft.model_runner, "decode_cuda_graph_runner")]
    return [(draft, "cuda_graph_runner"), (draft, "cuda_graph_runner_for_draft_extend")]


def turn_off_draft_graphs(scheduler: Any) -> None:
    for owner, name in _draft_graphs(scheduler):
        setattr(owner, name, None)


def failure(scheduler: Any) -> str | None:
    """Returns how rounds in graphs differ from eager rounds, or None if they agree."""
    rounds = _Rounds(scheduler)
    return replay_check.failure(scheduler, rounds.run, rounds.max_new_tokens) or rounds.draft_failure()


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).copy()
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


def _observed(owner: Any, name: str, observe: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Passes each result of a method to `observe`, which may change it in place."""
    method = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        observe(result)
        return result

    return _replaced(owner, name, call)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class _Rounds:
    """Serves the check's batches through the scheduler, which keeps the state that a round needs."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        self.worker, self.draft = scheduler.draft_worker, scheduler.draft_worker.draft_worker
        self.max_new_tokens = STEPS * self.worker.speculative_num_draft_tokens + 1
        self.records: dict[Any, list[Tensor]] = collections.defaultdict(list)  # by prompt lengths and seed
        self.drafts_kept: list[bool] = []
        self.state_errors: list[Tensor] = []
        self._record: list[Tensor] = []
        self._position = itertools.count()  # of the next output in `_record`
        self._with_adapters = True
        self._verified: tuple[Tensor, bool] | None = None  # the last verify step's logits, and whether it was a replay

    def draft_failure(self) -> str | None:
        if self.state_errors and not (error := torch.cat(self.state_errors).max()) <= TOLERANCES[self.runner.dtype]:
            return f"a replay of the draft's extend step is {error:.0%} off an eager step"
        if sum(self.drafts_kept) < MIN_DRAFTS_KEPT * len(self.drafts_kept):
            return "a replay of the draft proposes other tokens than an eager step"
        return None

    @torch.no_grad()
    def run(
        self,
        lengths: Sequence[int],
        adapters: Sequence[str | None],
        seed: int,
        in_graph: bool,
        with_adapters: bool = True,
    ) -> Tensor:
        """Runs a prefill and `STEPS` rounds. Returns the verify logits as [rounds, requests, drafts x vocabulary]."""
        scheduler = self.scheduler
        self._record, self._position = self.records[tuple(lengths), seed], itertools.count()
        self._with_adapters = with_adapters
        prompts = replay_check.random_prompts(self.runner, lengths, random.Random(seed))
        requests = replay_check.new_requests(prompts, adapters, self.max_new_tokens)
        logits: dict[Any, list[Tensor]] = {request: [] for request in requests}
        with self._watching(in_graph), scheduler.device_module.StreamContext(scheduler.schedule_stream):
            for request in requests:
                scheduler._add_request_to_queue(request)
            while batch := self._next_batch():
                for request in batch.reqs:
                    if request.output_ids and not with_adapters:
                        request.lora_id = None
                    if len(logits[request]) == STEPS - 1:  # its last round
                        request.sampling_params.max_new_tokens = len(request.output_ids) + 1
                for request, rows in self._step(batch, in_graph):
                    logits[request].append(rows)
        if not scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("the caches could not be emptied")
        by_round = torch.stack([torch.stack(rounds) for rounds in logits.values()], dim=1)
        return by_round.nan_to_num(nan=torch.nan, neginf=0.0)  # a model may mask some tokens with -inf

    def _next_batch(self) -> Any:
        scheduler = self.scheduler
        plan = scheduler.get_next_batch_to_run(running_batch=scheduler.running_batch, last_batch=scheduler.last_batch)
        scheduler.running_batch, scheduler.last_batch = plan.running_batch, plan.batch_to_run
        return plan.batch_to_run

    def _step(self, batch: Any, in_graph: bool) -> list[tuple[Any, Tensor]]:
        """Runs a prefill or a round to its end. For a round, returns each request with its verify logits."""
        is_round, requests = batch.forward_mode.is_decode(), list(batch.reqs)
        result = self.scheduler.run_batch(batch)
        self.scheduler.process_batch_result(batch.copy() if get_schedule().launches_before_result else batch, result)
        if not is_round:
            return []
        if self._verified is None or self._verified[1] != in_graph:
            raise RuntimeError("a step ran eagerly when it should have replayed a graph, or the reverse")
        return list(zip(requests, self._verified[0].view(len(requests), -1), strict=True))

    @contextlib.contextmanager
    def _watching(self, in_graph: bool) -> Iterator[None]:
        """Observes each step, and keeps the check's requests from the detokenizer, the log and the metrics."""
        scheduler, draft = self.scheduler, self.draft
        changes = [
            _replaced(type(scheduler.output_streamer), "_stream_output_generation", _ignore),
            _replaced(scheduler.metrics_reporter, "report_prefill_stats", _ignore),
            _replaced(scheduler.metrics_reporter, "report_decode_stats", _ignore),
            _observed(self.runner, "forward", self._after_forward),
        ]
        if not in_graph:
            changes.append(replay_check.eagerly(self.runner))
            changes += [_replaced(owner, name, None) for owner, name in _draft_graphs(scheduler)]
        if scheduler.spec_algorithm.is_dflash():
            changes.append(_observed(VerifyRows, "block", self._after_block_draft))
        elif draft:
            changes.append(_observed(self.worker, "forward_batch_generation", self._after_extend))
            changes.append(_observed(draft, "draft_forward", self._after_draft))
            if draft.cuda_graph_runner:
                changes.append(_observed(draft.cuda_graph_runner, "execute", self._after_draft))
        with contextlib.ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            yield

    def _follow(self, output: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """Records `output` in the first run. Later, overwrites it with the record, and returns (its own, recorded)."""
        if output is None:
            return None
        own, position = output.to("cpu", copy=True), next(self._position)
        if position == len(self._record):
            self._record.append(own)
            return None
        output.copy_(self._record[position])
        return own, self._record[position]

    def _after_forward(self, result: Any) -> None:
        """Records or overwrites the logits of the model's prefill and verify steps."""
        output = result.logits_output
        self._verified = output.next_token_logits.to("cpu", torch.float32, copy=True), result.can_run_graph
        self._follow(output.next_token_logits)

    def _after_draft(self, result: tuple[Tensor, ...]) -> None:
        parents, order, tokens, *_ = result
        self._follow(parents)
        self._follow(order)
        self._follow_drafts(tokens, given=self.worker.topk)  # the extend step chose the first ones

    def _after_block_draft(self, rows: Any) -> None:
        self._follow_drafts(rows.draft_tokens, given=1)  # a block starts with the last accepted token

    def _follow_drafts(self, tokens: Tensor, given: int) -> None:
        """`tokens` has a row for each request. The first `given` of a row are inputs of the step, and prove nothing."""
        if (both := self._follow(tokens)) and self._with_adapters:
            for own, recorded in zip(*(each.tolist() for each in both), strict=True):
                self.drafts_kept += [token in recorded for token in own[given:]]

    def _after_extend(self, result: Any) -> None:
        state = result.next_draft_input
        self._follow(state.topk_p)
        self._follow(state.topk_index)
        if (both := self._follow(state.hidden_states)) and self._with_adapters:
            own, recorded = (each.float() for each in both)
            self.state_errors.append((own - recorded).norm(dim=-1) / recorded.norm(dim=-1))


_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
SEAMS = (
    relies_on(f"{_SCHEDULER}._add_request_to_queue", "self, req, is_retracted", "Queues the check's requests."),
    relies_on(f"{_SCHEDULER}.get_next_batch_to_run", "self, running_batch, last_batch", "Schedules them."),
    relies_on(
        "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer._stream_output_generation",
        None,
        "It would send their answers to the detokenizer, which did not ask for them.",
    ),
)
