"""Many adapters churn through a few slots, with graphs on, and peft checks every answer."""

import gc
import itertools
import math
import random

import pytest
import torch

from tests.engine.traffic import Mix, send
from tests.harness import NO_FLAGS, ON_GPU, TOLERANCE, expert_adapters, models, quantised, reference, serve
from tests.unit.adapters.samples import DAMAGED_FILES, REFUSED

SLOTS = 4
BAD = ["dora", "nan", "rank-too-high", "wider-model", "truncated-weights"]
TARGETS = [models.LINEAR, ["v_proj", "down_proj"], [*models.LINEAR, "embed_tokens", "lm_head"], ["up_proj", "lm_head"]]
POOL = {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["all"], "log_level": "error"}


def ranks(count):
    return enumerate(random.Random(0).choices([1, 4, 7, 8, 16], k=count))


def llama(count):
    """The model that is served, the one that scores it, the adapters and the flags."""
    model = models.llama()
    adapters = [
        models.adapter(model, seed, std=0.1, r=rank, lora_alpha=rank, target_modules=TARGETS[seed % 4])
        for seed, rank in ranks(count)
    ]
    flags = {"graphs": True, "cuda_graph_bs_decode": [2, 4, 8] if ON_GPU else [4], "enable_lora_overlap_loading": True}
    flags |= {"page_size": 16}  # the length of the beginnings that short prompts share, so that the cache keeps them
    return model, model, adapters, flags | {"max_device_loras": SLOTS, "max_host_loras": 2 * SLOTS}


def int4_moe(count):
    """One layer, so that a tie in the router changes no token but its own."""
    model = quantised.qwen3_moe(num_experts=8, moe_intermediate_size=64, max_position_embeddings=16384)
    adapters = [
        expert_adapters.fused(
            model, expert_adapters.FUSED[: seed % 3], models.LINEAR[:4], seed=seed, r=rank, lora_alpha=2 * rank
        )
        for seed, rank in ranks(count)
    ]
    return *quantised.compressed(model, "w4a16"), adapters, NO_FLAGS | {"dtype": None if ON_GPU else "float32"}


def _other_side_of_ties(router, inputs, routed):
    logits = routed[0]
    top, experts = logits.topk(3)
    experts[:, 1] = experts[:, 2].where(top[:, 1] - top[:, 2] < TOLERANCE / 4, experts[:, 1])
    return logits, logits.gather(1, experts[:, :2]).softmax(1), experts[:, :2]


@torch.no_grad()
def _distances(network, answer):
    """For each token, how far its logprob is from this network's, or lies below the least that the filters keep."""
    filters, tokens = answer.filters, torch.tensor(answer.tokens)[:, None]
    ids = torch.tensor([answer.prompt + answer.tokens[:-1]])
    logits = network(input_ids=ids, logits_to_keep=len(tokens)).logits[0]
    scores = (logits / (filters["temperature"] or 1)).log_softmax(1)
    own, ranked = scores.gather(1, tokens), scores.sort(1, descending=True).values
    above = ranked.exp().cumsum(1) - ranked.exp()
    kept = above <= filters.get("top_p", 1) * (1 + TOLERANCE)
    kept &= ranked >= ranked[:, :1] + math.log(filters.get("min_p", 1e-30)) - TOLERANCE
    kept[:, filters.get("top_k", kept.shape[1]) if filters["temperature"] else 1 :] = False
    least = ranked.where(kept, math.inf).amin(1)
    return torch.maximum((own[:, 0] - torch.tensor(answer.logprobs)).abs(), least - own[:, 0])


def distance(network, answer):
    """Where two experts tie within the engine's rounding, either is right."""
    found = _distances(network, answer)
    routers = [module for name, module in network.named_modules() if name.endswith("mlp.gate")]
    if routers and found.max() >= TOLERANCE / 4:
        with routers[0].register_forward_hook(_other_side_of_ties):
            found = found.minimum(_distances(network, answer))
    return found.max()


def check(model, answers):
    """Each answer's distance from its own adapter, and each short one's from another."""
    networks = {folder: reference.load_network(model, folder) for folder in dict.fromkeys(a.folder for a in answers)}
    neighbours = dict(itertools.pairwise([*networks, next(iter(networks))]))
    own = [distance(networks[answer.folder], answer) for answer in answers]
    other = [distance(networks[neighbours[each.folder]], each) for each in answers if len(each.prompt) < 30]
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
    ("build", "count", "mix"),
    [
        pytest.param(llama, 10, Mix(16, 6, 3), id="short"),
        pytest.param(int4_moe, 10, Mix(24, 6, 3, True, (100, 200)), id="short-moe", marks=pytest.mark.full),
        pytest.param(llama, 32, Mix(2000, 16, 8), id="long", marks=pytest.mark.gpu),
        pytest.param(int4_moe, 32, Mix(2000, 24, 8, True, (1000, 10000)), id="long-moe", marks=pytest.mark.gpu),
    ],
)
def test_soak(build, count, mix, tmp_path):
    served, model, adapters, flags = build(count)
    folders = {f"adapter-{number}": folder for number, folder in enumerate(adapters)}
    bad = [(REFUSED | DAMAGED_FILES)[name].write(models.llama(), tmp_path / name) for name in BAD]
    with serve(served, **POOL, **flags) as engine:
        for name, folder in folders.items():
            assert engine.load_lora_adapter(name, folder).success
        allocated(engine)  # one short request, as the server sends to itself
        warm = engine.since_launch()
        if ON_GPU:  # its libraries take their workspaces at first use
            engine.call(send, folders, bad, "warm-up", mix._replace(requests=100))
        before = allocated(engine)
        with engine.recording() as ran:
            events, answers, unanswered = engine.call(send, folders, bad, "soak", mix)
        growth, everything = allocated(engine) - before, engine.since_launch()
    errors, others = check(model, answers)
    seen = (others > TOLERANCE).float().mean()
    print(
        f"{dict(events)}, {ran.replays} replays, error {errors.max():.1e}, {seen:.1%} told apart, {growth} bytes more"
    )
    assert (len(answers), unanswered) == (mix.requests, 0)
    assert errors.max() < TOLERANCE
    assert seen > 0.95, "another adapter's answer would often pass"
    assert ran.replays and all(events[kind] for kind in ("aborts", "refusals", "unloads"))
    assert everything.others and not (everything.others | everything.variants) - (warm.others | warm.variants)
    # A leak of 512 bytes a request would show.
    assert growth < 512 * mix.requests
