"""Seeded traffic for a soak: requests, aborts, and adapters that come, go or are refused."""

import asyncio
import collections
import random
from typing import NamedTuple

from tests.harness import ON_GPU, reference

PATIENCE_SECONDS = 60 if ON_GPU else 300  # after which a request counts as lost
GREEDY = {"temperature": 0}
FILTERS = [
    GREEDY,
    {"temperature": 1.0},
    {"temperature": 0.8, "top_k": 5},
    {"temperature": 1.0, "top_p": 0.5},
    {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.3},
]


class Mix(NamedTuple):
    requests: int
    clients: int
    longest: int  # answer
    sampled: bool = False
    long_prompt: tuple[int, int] | None = None  # the least and most tokens of every sixteenth prompt


class Answer(NamedTuple):
    folder: str | None  # its adapter's
    prompt: list[int]
    filters: dict
    tokens: list[int]
    logprobs: list[float]


class Traffic:
    """Runs beside the engine. The seed fixes what is asked; how it interleaves is up to the machine."""

    def __init__(self, engine, folders, bad, seed, mix):
        self.engine, self.folders, self.bad = engine, folders, bad
        self.seed, self.mix = seed, mix
        self.events = collections.Counter()
        self.answers = []
        self.guest = asyncio.Lock()

    async def ask(self, dice, name, folder, abort=False, long=False):
        # Few beginnings, so that different adapters keep meeting each other's prefixes in the cache.
        prompt = reference.prompt(16, seed=dice.randrange(4)) + reference.prompt(dice.randint(1, 4), dice.random())
        if long and self.mix.long_prompt:
            prompt = reference.prompt(dice.randint(*self.mix.long_prompt), seed=dice.randrange(4)) + prompt
        tokens, rid = 200 if abort else dice.randint(2, self.mix.longest), f"{dice.getrandbits(64):x}"
        filters = dice.choice(FILTERS) if self.mix.sampled else GREEDY
        sampling = filters | {"max_new_tokens": tokens, "ignore_eos": True}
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
            logprobs = [row[0] for row in output["meta_info"]["output_token_logprobs"]]
            self.answers.append(Answer(folder, prompt, filters, output["output_ids"], logprobs))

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
        await self.ask(dice, name, folder, long=number % 16 == 1)

    async def run(self):
        numbers = iter(range(self.mix.requests))

        async def client():
            for number in numbers:
                await asyncio.wait_for(self.step(number), PATIENCE_SECONDS)

        await asyncio.gather(*(client() for _ in range(self.mix.clients)))


def send(engine, folders, bad, seed, mix):
    traffic = Traffic(engine, folders, bad, seed, mix)
    engine.loop.run_until_complete(traffic.run())
    return traffic.events, traffic.answers, len(engine.tokenizer_manager.rid_to_state)
