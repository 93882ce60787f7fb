"""Many adapters churn through four slots, with graphs and overlap loading on, and peft checks every answer."""

import asyncio
import collections
import gc
import itertools
import random

import pytest
import torch

from tests.harness import ON_GPU, TOLERANCE, models, reference, serve
from tests.unit.adapters.samples import DAMAGED_FILES, REFUSED

SLOTS = 4
PATIENCE_SECONDS = 60 if ON_GPU else 300  # after which a request counts as lost
BAD = ["dora", "nan", "rank-too-high", "wider-model", "truncated-weights"]
TARGETS = [models.LINEAR, ["v_proj", "down_proj"], [*models.LINEAR, "embed_tokens", "lm_head"], ["up_proj", "lm_head"]]
GRAPHS = {"graphs": True, "cuda_graph_bs_decode": [2, 4, 8] if ON_GPU else [4]}


class Traffic:
    """Runs beside the engine. The seed fixes what is asked; how it interleaves is up to the machine."""

    def __init__(self, engine, folders, bad, seed, longest):
        self.engine, self.folders, self.bad = engine, folders, bad
        self.seed, self.longest = seed, longest
        self.events = collections.Counter()
        self.answers = []  # (the adapter's folder, prompt, output)
        self.guest = asyncio.Lock()

    async def ask(self, dice, name, folder, abort=False):
        # Few beginnings, so that different adapters keep meeting each other's prefixes in the cache.
        prompt = reference.prompt(3, seed=dice.randrange(4)) + reference.prompt(dice.randint(1, 4), dice.random())
        tokens, rid = 200 if abort else dice.randint(2, self.longest), f"{dice.getrandbits(64):x}"
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        stream = await self.engine.async_generate(
            input_ids=prompt, sampling_params=sampling, lora_path=name, return_logprob=True, rid=rid, stream=True
        )
        async for output in stream:  # noqa: B007 (the last one is the answer)
            if abort:
                self.engine.tokenizer_manager.abort_request(rid)
        reason = output["meta_info"]["finish_reason"]["type"]
        assert reason == "abort" if abort else (reason, len(output["output_ids"])) == ("length", tokens)
        self.events["aborts" if abort else "answers"] += 1
        if not abort:
            self.answers.append((folder, prompt, output))

    async def step(self, number):
        dice = random.Random(f"{self.seed} {number}")
        # Mostly one of six that are in fashion, which keeps batches full; otherwise any.
        choices = [(None, None), *self.folders.items()]
        name, folder = choices[(number // 20 + dice.randrange(6 if dice.random() < 0.8 else 99)) % len(choices)]
        match number % 16:
            case 3:
                result = await self.engine.async_load_lora_adapter(name or "bad", dice.choice(self.bad))
                assert not result.success and "is refused" in result.error_message
                self.events["refusals"] += 1
            case 6:
                await self.ask(dice, name, folder, abort=True)
            case 9 | 13 if name:
                # It fails if the host has evicted the adapter already. Either way a request loads it again.
                self.events["unloads"] += (await self.engine.async_unload_lora_adapter(name)).success
            case 11 if folder:
                async with self.guest:
                    assert (await self.engine.async_load_lora_adapter("guest", folder, dice.random() < 0.3)).success
                    await self.ask(dice, "guest", folder)
                    self.events["unloads"] += (await self.engine.async_unload_lora_adapter("guest")).success
                return
        await self.ask(dice, name, folder)

    async def run(self, requests, clients):
        numbers = iter(range(requests))

        async def client():
            for number in numbers:
                await asyncio.wait_for(self.step(number), PATIENCE_SECONDS)

        await asyncio.gather(*(client() for _ in range(clients)))


def send(engine, folders, bad, seed, requests, clients, longest):
    traffic = Traffic(engine, folders, bad, seed, longest)
    engine.loop.run_until_complete(traffic.run(requests, clients))
    return traffic.events, traffic.answers, len(engine.tokenizer_manager.rid_to_state)


@torch.no_grad()
def distances(network, answers):
    """For each answer, the largest difference between its logprobs and this network's."""
    rows = [torch.tensor(prompt + output["output_ids"]) for _, prompt, output in answers]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # no token sees the padding after it
    logits = network(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    for scores, (_, prompt, output) in zip(
        logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]), answers, strict=True
    ):
        served = torch.tensor([row[0] for row in output["meta_info"]["output_token_logprobs"]])
        yield (scores[len(prompt) - 1 :, 0][: len(served)] - served).abs().max()


def check(model, answers):
    """Each answer's distance from its own adapter, and from another."""
    networks = {folder: reference.load_network(model, folder) for folder in {answer[0]: None for answer in answers}}
    own, other = [], []
    for folder, neighbour in itertools.pairwise([*networks, next(iter(networks))]):
        its = [answer for answer in answers if answer[0] == folder]
        own += distances(networks[folder], its)
        other += distances(networks[neighbour], its)
    return torch.stack(own), torch.stack(other)


def allocated(engine):
    """Recent batches and the radix cache hold tensors, so each reading follows the same request and flushes."""

    def measure(scheduler):
        gc.collect()
        torch.get_device_module().synchronize()
        return torch.get_device_module().memory_allocated()

    sampling = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    assert engine.flush_cache().success
    engine.generate(input_ids=reference.prompt(4), sampling_params=sampling, return_logprob=True)
    assert engine.flush_cache().success
    return engine.in_workers(measure)[0]


@pytest.mark.parametrize(
    ("requests", "adapters", "clients", "longest"),
    [pytest.param(16, 10, 6, 3, id="short"), pytest.param(2000, 32, 16, 8, id="long", marks=pytest.mark.gpu)],
)
def test_soak(requests, adapters, clients, longest, tmp_path):
    model = models.llama()
    folders = {
        f"adapter-{seed}": models.adapter(
            model, seed, std=0.1, r=rank, lora_alpha=rank, target_modules=TARGETS[seed % 4]
        )
        for seed, rank in enumerate(random.Random(0).choices([1, 4, 7, 8, 16], k=adapters))
    }
    bad = [(REFUSED | DAMAGED_FILES)[name].write(model, tmp_path / name) for name in BAD]
    pool = {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["all"], "max_device_loras": SLOTS}
    pool |= {"enable_lora_overlap_loading": True, "max_host_loras": 2 * SLOTS}
    with serve(model, log_level="error", **pool, **GRAPHS) as engine:
        for name, folder in folders.items():
            assert engine.load_lora_adapter(name, folder).success
        if ON_GPU:  # its libraries take their workspaces at first use
            engine.call(send, folders, bad, "warm-up", 100, clients, longest)
        before = allocated(engine)
        with engine.recording() as ran:
            events, answers, unanswered = engine.call(send, folders, bad, "soak", requests, clients, longest)
        growth = allocated(engine) - before
    errors, others = check(model, answers)
    seen = (others > TOLERANCE).float().mean()
    print(
        f"{dict(events)}, {ran.replays} replays, error {errors.max():.1e}, {seen:.1%} told apart, {growth} bytes more"
    )
    assert (len(answers), unanswered) == (requests, 0)
    assert errors.max() < TOLERANCE
    assert seen > 0.95, "another adapter's answer would often pass"
    assert ran.replays and all(events[kind] for kind in ("aborts", "refusals", "unloads"))
    # A leak of 512 bytes a request would show.
    assert growth < 512 * requests
