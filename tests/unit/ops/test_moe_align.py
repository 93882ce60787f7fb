"""Both aligns and the token-to-adapter map, against plain loops."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_xpu import ops
from sglang_xpu.ops import expert_lora, moe
from sglang_xpu.ops.core.cases import Case, Maker, case
from sglang_xpu.ops.core.compare import compare

pytestmark = pytest.mark.parametrize("provider", ["triton", "torch"])


def check(name, provider, device, build, **sizes):
    op = ops.declared()[name]
    compare(op, case(build, torch.float32, **sizes), getattr(op, provider), device)


def check_with(name, provider, device, build, sizes, **given_values):
    """The same, with some of the random inputs replaced."""

    def replaced(make):
        inputs = build(make, **sizes)
        return inputs | {key: make.put(value) for key, value in given_values.items()}

    op = ops.declared()[name]
    compare(op, Case(str(sizes), torch.float32, replaced), getattr(op, provider), device)


@st.composite
def batches(draw):
    """Routes that crowd on a few ids, valid or not, in batches on both sides of the one-launch limit."""
    experts, top_k = draw(st.sampled_from([(1, 1), (7, 3), (40, 8)]))
    tokens = draw(st.integers(0, 12) | st.integers(240 // top_k, 700 // top_k))
    ids = torch.tensor(draw(st.lists(st.integers(-1, experts), min_size=1, max_size=12)), dtype=torch.int32)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    sizes = {"tokens": tokens, "top_k": top_k, "experts": experts, "block": draw(st.sampled_from([1, 3, 16, 64]))}
    routes = ids[torch.randint(len(ids), (tokens, top_k), generator=generator)]
    return sizes, routes, torch.randint(-1, 2, (tokens,), generator=generator, dtype=torch.int32)


@given(batch=batches())
def test_the_plain_align_equals_a_loop(provider, device, batch):
    check_with("moe.align", provider, device, moe.cases.build_align, batch[0], routes=batch[1])


@given(batch=batches())
def test_the_lora_align_equals_a_loop(provider, device, batch):
    sizes, routes, slots = batch[0] | {"slots": 2}, *batch[1:]
    check_with(
        "expert_lora.align", provider, device, expert_lora.cases.build_align, sizes, routes=routes, token_slots=slots
    )


@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 1, 2, 130]), max_size=9),
    ranks=st.lists(st.sampled_from([0, 8]), min_size=1, max_size=4),
    spare=st.integers(0, 3),
)
def test_the_token_map_equals_a_loop(provider, device, lengths, ranks, spare):
    build = expert_lora.cases.build_token_slots
    check("expert_lora.token_slots", provider, device, build, lengths=lengths, ranks=ranks, spare=spare)


def test_the_token_map_takes_more_requests_than_a_program_has_lanes(provider, device):
    lengths = [1] * 600
    check(
        "expert_lora.token_slots",
        provider,
        device,
        expert_lora.cases.build_token_slots,
        lengths=lengths,
        ranks=(0, 4, 4),
    )


@pytest.mark.parametrize(("slots", "tokens"), [(4, 200), (64, 130)])
def test_each_adapted_pair_appears_once_in_its_own_block(provider, device, slots, tokens):
    """Every slot is in use, and some tokens have no adapter."""
    inputs = expert_lora.cases.build_align(Maker(device, torch.float32), tokens, 3, experts=5, slots=slots, block=4)
    rows, owners, totals = (t.tolist() for t in getattr(ops.declared()["expert_lora.align"], provider)(**inputs))
    routes, token_slots = inputs["routes"].flatten().tolist(), inputs["token_slots"].tolist()
    assert set(token_slots) == set(range(-1, slots))
    placed = [
        (pair, slot, owners[slot][cell // 4])
        for slot in range(slots)
        for cell, pair in enumerate(rows[slot][: totals[slot]])
        if pair != len(routes)
    ]
    expected = [(pair, token_slots[pair // 3], expert) for pair, expert in enumerate(routes)]
    assert sorted(placed) == [item for item in expected if item[1] >= 0]


@pytest.mark.parametrize("ids", [(-1, 3, 7, 0, 7, -1, 6), (-1,)])
@pytest.mark.parametrize("tokens", [7, 280])
def test_no_expert_gets_a_pair_with_an_invalid_id(provider, device, ids, tokens):
    routes = torch.tensor(list(itertools.islice(itertools.cycle(ids), 2 * tokens)), dtype=torch.int32).view(-1, 2)
    sizes = {"tokens": tokens, "top_k": 2, "experts": 7, "block": 16}
    check_with("moe.align", provider, device, moe.cases.build_align, sizes, routes=routes)
    check_with(
        "expert_lora.align", provider, device, expert_lora.cases.build_align, sizes | {"slots": 1}, routes=routes
    )

    inputs = moe.cases.build_align(Maker(device, torch.float32), **sizes) | {"routes": routes.to(device)}
    getattr(ops.declared()["moe.align"], provider)(**inputs)
    owners, flat = inputs["owners"].tolist(), routes.flatten().tolist()
    computed = {pair for cell, pair in enumerate(inputs["rows"].tolist()) if owners[cell // 16] >= 0} - {len(flat)}
    assert computed == {pair for pair, expert in enumerate(flat) if 0 <= expert < 7}


@pytest.mark.parametrize(
    ("experts", "tokens"),
    [(1, 9), (7, 9), (1, 0), (2048, 9), *(pytest.param(*s, marks=pytest.mark.full) for s in [(1024, 9), (2048, 0)])],
)
def test_any_number_of_experts(provider, device, experts, tokens):
    sizes = {"tokens": tokens, "top_k": 2, "experts": experts, "block": 4}
    check("moe.align", provider, device, moe.cases.build_align, **sizes)
    check("expert_lora.align", provider, device, expert_lora.cases.build_align, slots=1, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts", "slots"), [(3, 2048, 64), (5000, 2048, 64), (65536, 128, 8), (9, 1024, 2)]
)
def test_the_largest_sizes(provider, device, tokens, experts, slots):
    sizes = {"tokens": tokens, "top_k": 8, "experts": experts, "block": 64, "strays": True}
    check("moe.align", provider, device, moe.cases.build_align, **sizes)
    check("expert_lora.align", provider, device, expert_lora.cases.build_align, slots=slots, **sizes)


@pytest.mark.parametrize("tokens", [6, 270])
def test_a_graph_follows_its_inputs(provider, device, tokens):
    """Capture would fail on any copy to the host."""
    module, declared = getattr(torch, device), ops.declared()
    make = Maker(device, torch.float32)
    mapping = expert_lora.cases.build_token_slots(make, (tokens // 3,) * 3, ranks=(0, 0, 0))
    plain = moe.cases.build_align(make, tokens, 2, experts=5, block=4)

    def step(kind, mapping, plain):
        getattr(declared["expert_lora.token_slots"], kind)(**mapping)
        getattr(declared["moe.align"], kind)(**plain)
        aligned = getattr(declared["expert_lora.align"], kind)(plain["routes"], mapping["out"], 5, 3, 4)
        return *aligned, plain["rows"], plain["owners"], plain["total"], mapping["enabled"]

    step(provider, mapping, plain)
    graph = module.XPUGraph() if device == "xpu" else module.CUDAGraph()
    with module.graph(graph):
        outputs = step(provider, mapping, plain)
    for ranks in (8, 8, 8), (0, 8, 0):
        mapping["ranks"].copy_(torch.tensor(ranks))
        plain["routes"].copy_(moe.cases.random_routes(make, tokens, 2, 5, strays=True))
        graph.replay()
        on_host = ({k: v.cpu() if torch.is_tensor(v) else v for k, v in part.items()} for part in (mapping, plain))
        assert [t.tolist() for t in outputs] == [t.tolist() for t in step("reference", *on_host)]
