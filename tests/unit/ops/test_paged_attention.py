"""What the declared cases of paged attention cannot show."""

import contextlib
import dataclasses

import pytest
import torch

from sglang_xpu import device as devices
from sglang_xpu import ops
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.paged_attention import cases, reference
from sglang_xpu.ops.paged_attention.kernels import dispatch, sdpa
from sglang_xpu.ops.paged_attention.layout import Batch, Cache
from sglang_xpu.ops.paged_attention.spec import E4M3, E5M2, PagedAttention
from tests.harness import ON_GPU

INVARIANT = PagedAttention(torch.bfloat16 if ON_GPU else torch.float32, 2, 1, 64, 64, invariant=True)
LLAMA = PagedAttention(torch.bfloat16, 32, 8, 128, 128)


def launches(op, arguments):
    found = []
    with launch.intercept(found.append):
        op(**arguments)
    return found


def test_invariant_decode_gives_the_same_bits_alone_and_in_a_batch(device):
    lengths = (9000, 40, 700, *[3000] * 60) if ON_GPU else (530, 40)
    given = cases.build_decode(Maker(device, INVARIANT.dtype), INVARIANT, lengths, longest=131072)
    together, batch = dispatch.decode(**given), given["batch"]
    for request, length in enumerate(lengths[:3]):
        one = slice(request, request + 1)
        alone = {name: given[name][one] for name in ("q", "k", "v", "slots")}
        alone["batch"] = Batch(batch.table, batch.firsts[one], batch.cached[one], length)
        assert torch.equal(dispatch.decode(**given | alone), together[one])


@pytest.fixture
def exact_rows():
    """The interpreter's `tl.dot` is the CPU's BLAS, which rounds a row by its place. The form without it does not."""
    with contextlib.nullcontext() if ON_GPU else devices.assume(devices.FAMILIES["dg2"]):
        yield


@pytest.mark.parametrize("window", [0, 21])
def test_invariant_prefill_gives_the_same_bits_wherever_a_chunk_begins(device, window, exact_rows):
    layer, tokens = dataclasses.replace(INVARIANT, window=window), 1500 if ON_GPU else 50
    given = cases.build_extend(Maker(device, layer.dtype), layer, (tokens,), (0,), stored=True)
    whole, batch = dispatch.prefill(**given), given["batch"]
    for begin, end in (0, 23), (23, tokens), (tokens - 1, tokens):
        starts = batch.starts.new_tensor([0, end - begin])
        chunk = Batch(batch.table, batch.firsts, batch.cached + begin, begin, starts, (end - begin,))
        assert torch.equal(dispatch.prefill(**given | {"q": given["q"][begin:end], "batch": chunk}), whole[begin:end])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_8_bit_value_is_read_and_stored_exactly(device, dtype):
    """A request's only key gets all the weight, so the result is its value. Then come ties, and values too large."""
    layer = PagedAttention(torch.float32, 1, 1, 256, 256, cache_dtype=dtype)
    every = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0)
    halfway = (every + every.roll(-1)) / 2
    rows = torch.stack([every, halfway, every * 1e4, every.sign() * torch.inf]).nan_to_num(0, torch.inf, -torch.inf)
    pools = [torch.zeros(4, 1, 256, dtype=torch.uint8, device=device) for _ in range(2)]
    cache, slots = Cache(*(pool.view(dtype) for pool in pools)), torch.arange(4, device=device)
    dispatch.store(layer, *[rows[:, None].to(device)] * 2, cache, slots)
    largest = torch.finfo(dtype).max
    assert torch.equal(pools[1][:, 0].cpu(), rows.clamp(-largest, largest).to(dtype).view(torch.uint8))
    batch = Batch(slots, slots[:1], slots[:1], 0)
    read = dispatch.decode(layer, torch.zeros(1, 1, 256, device=device), None, None, cache, batch, 1.0, None, slots)
    assert torch.equal(read[0].cpu(), every)


def test_a_short_decode_step_is_one_launch_and_a_long_one_fills_the_device():
    def grids(*cached):
        return [
            item.grid
            for item in launches(dispatch.decode, cases.build_decode(Maker("meta", LLAMA.dtype), LLAMA, cached))
        ]

    assert grids(300, 5) == [(8, 2, 1)]
    (programs, _, splits), _ = grids(32768)
    assert programs == 8 and splits >= 8


@pytest.mark.parametrize(
    ("changes", "wide", "load"),
    [
        ({"page_size": 64}, False, "block"),
        ({"page_size": 48}, False, "block"),
        ({"page_size": 64, "cache_dtype": E4M3}, False, "pairs"),
        ({"page_size": 64}, True, "gather"),
        ({"page_size": 8}, False, "gather"),
        ({"page_size": 64, "head_size": 80, "value_size": 80}, False, "gather"),
    ],
)
def test_intel_takes_block_loads_where_a_tile_is_aligned_and_within_a_page(changes, wide, load):
    layer = dataclasses.replace(LLAMA, **changes)
    with devices.assume(devices.FAMILIES["bmg"]):
        (found,) = launches(dispatch.decode, cases.build_decode(Maker("meta", layer.dtype), layer, (100,), wide))
    assert found.constants["LOAD"] == load
    assert load == "gather" or layer.page_size % found.constants["KEYS"] == 0


PREFILLS = [ops.declared()[f"paged_attention.{member}"] for member in ("prefill", "prompt")]


@pytest.mark.parametrize(
    ("op", "case"), [pytest.param(op, case, id=f"{op.name} {case.name}") for op in PREFILLS for case in op.edge_cases]
)
def test_sdpa_agrees_with_the_reference_a_few_queries_at_a_time(op, case, device, monkeypatch):
    def run(cache=None, mask=None, **arguments):
        return sdpa.prefill(cache=cache, mask=mask, **arguments)

    monkeypatch.setattr(sdpa, "SCORES_AT_ONCE", 1000)
    assert compare(op, case, run, device) <= 1


@pytest.mark.parametrize(
    ("gpu_family", "new", "invariant", "kernel"),
    [("dg2", 2048, False, False), ("dg2", 1, False, True), ("dg2", 2048, True, True), ("bmg", 2048, False, True)],
)
def test_only_a_long_prefill_on_the_a_series_leaves_our_kernel(gpu_family, new, invariant, kernel):
    layer = dataclasses.replace(LLAMA, invariant=invariant)
    given = cases.build_extend(Maker("meta", layer.dtype), layer, (new,), (30720,))
    with devices.assume(devices.FAMILIES[gpu_family]):
        assert bool(launches(dispatch.prefill, given)) == kernel


def test_a_long_prefill_on_the_a_series_needs_bounded_memory():
    """Even if SDPA keeps all of its scores, no call has more than a fixed number of them."""
    layer, scores = dataclasses.replace(LLAMA, page_size=64), []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                scores.append(args[0].shape[:-1].numel() * args[1].shape[-2])
            return function(*args, **kwargs or {})

    given = cases.build_prompt(Maker("meta", layer.dtype), layer, (8192,))
    with devices.assume(devices.FAMILIES["dg2"]), Counting():
        dispatch.prompt(**given)
    assert max(scores) <= 1 << 25
    assert 0.5 < sum(scores) / (layer.heads * 8192**2) < 0.6  # keys after a call's last query are left out


@pytest.mark.gpu
def test_slots_past_2_to_the_31_elements(device):
    given, far = cases.build_decode(Maker(device, LLAMA.dtype), LLAMA, (700, 3)), 2**21
    right = reference.decode(**cases.build_decode(Maker("cpu", LLAMA.dtype), LLAMA, (700, 3)))
    pools = [torch.cat([pool.new_empty(far, 8, 128), pool]) for pool in given["cache"][:2]]
    batch = given["batch"]._replace(table=given["batch"].table + far)
    got = dispatch.decode(**given | {"cache": Cache(*pools), "batch": batch, "slots": given["slots"] + far})
    assert distance(got.cpu(), right, TOLERANCE[LLAMA.dtype]) <= 1
    assert torch.equal(pools[1][given["slots"] + far], given["v"])
