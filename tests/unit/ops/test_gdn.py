"""What the declared cases of the gated delta ops cannot say: exact bits, long runs, hard inputs, large offsets."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from sglang_xpu import ops
from sglang_xpu.ops.conv import cases as conv_cases
from sglang_xpu.ops.core import tiles
from sglang_xpu.ops.core.cases import Maker, case
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.gdn import cases, reference
from sglang_xpu.ops.gdn.layout import Ring
from sglang_xpu.ops.gdn.spec import GatedDelta

OPS = ops.declared()
LAYER = {"heads": (1, 2), "sizes": (32, 16)}
QWEN = {"heads": (16, 32), "sizes": (128, 128)}
TOKENS = "q", "k", "v", "a", "b"
providers = pytest.mark.parametrize("provider", ["triton", "torch"])


def run(name, provider, arguments):
    return getattr(OPS[name], provider)(**arguments)


def on_host(arguments):
    return {name: x.cpu().clone() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


@providers
@pytest.mark.parametrize(("name", "build"), [("gdn.decode", cases.decode), ("gdn.step", cases.step)])
def test_padding_changes_no_other_slot_by_a_bit(device, provider, name, build):
    arguments = build(Maker(device, torch.float32), slots=(0, -1, 3), **LAYER)
    before, right = on_host(arguments), on_host(arguments)
    out = run(name, provider, arguments).cpu()
    distance(out[[0, 2]], OPS[name].reference(**right)[[0, 2]], TOLERANCE[torch.float32])
    assert out[1].isfinite().all()
    for pool in {"pool", "conv_pool"} & arguments.keys():
        changed = (arguments[pool].cpu() != before[pool]).flatten(1).any(1)
        assert changed.tolist() == [True, False, False, True, False]


@providers
@pytest.mark.parametrize(
    ("name", "build", "batch"),
    [
        ("gdn.decode", cases.decode, {"slots": (2, 0)}),
        ("gdn.verify", cases.verify, {"slots": (1,), "tree": True}),
        ("gdn.prefill", cases.prefill, {"lengths": (5, 20)}),
    ],
)
def test_strided_gates_and_mixed_types_equal_contiguous_float32(device, provider, name, build, batch):
    mixed = build(Maker(device, torch.float16), bias=torch.bfloat16, **batch, **LAYER)
    assert not (mixed["a"].is_contiguous() or mixed["pool"].is_contiguous())
    plain = {
        name: x.to(torch.float32, memory_format=torch.contiguous_format, copy=True) if x.is_floating_point() else x
        for name, x in mixed.items()
    }
    got, want = run(name, provider, mixed), run(name, provider, plain)
    distance(got.float().cpu(), want.cpu(), TOLERANCE[torch.float16])
    distance(mixed["pool"].cpu(), plain["pool"].cpu(), TOLERANCE[torch.float16])


@providers
def test_prefill_lengths_around_a_chunk_with_nan_behind_each_tensor(device, provider):
    op = OPS["gdn.prefill"]
    lengths = case(cases.prefill, torch.float32, lengths=(1, 5, 63, 64, 65, 69, 133), marked=True, **LAYER)
    assert compare(op, lengths, getattr(op, provider), device) < 1


@providers
@hypothesis.settings(max_examples=6)
@hypothesis.given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=5).filter(sum))
def test_any_packing(device, provider, lengths):
    for name, build, sizes in (
        ("gdn.prefill", cases.prefill, {"heads": (1, 1), "sizes": (16, 16), "marked": True}),
        ("conv.prefill", conv_cases.prefill, {"channels": 8}),
    ):
        op = OPS[name]
        assert compare(op, case(build, torch.float32, lengths=lengths, **sizes), getattr(op, provider), device) < 1


@providers
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_prefill_of_a_repeated_key_at_any_size_of_value(device, provider, size):
    """The worst system to invert: equal keys, full strength, no decay. float16 holds neither extreme size."""
    arguments = cases.prefill(Maker(device, torch.bfloat16), lengths=(100,), **LAYER)
    arguments["k"][1:] = arguments["k"][0]
    arguments["b"].fill_(9)
    arguments["a"].fill_(-20)
    arguments["v"] *= size
    arguments["pool"] *= size
    right = on_host(arguments)
    distance(run("gdn.prefill", provider, arguments).cpu(), reference.prefill(**right), TOLERANCE[torch.bfloat16])
    distance(arguments["pool"].cpu(), right["pool"], TOLERANCE[torch.bfloat16])


def decode_all(arguments, provider, ring_length):
    """One sequence, a token at a time. With a ring, the cursors move as SGLang moves them."""
    pool, tokens = arguments["pool"], len(arguments["v"])
    fixed = {name: arguments[name] for name in ("log_rate", "bias", "pool", "slots")}
    count, heads, value_size, key_size = pool.shape
    shapes = (heads, ring_length, value_size), (arguments["k"].shape[1], ring_length, key_size), (heads, ring_length)
    buffers = [pool.new_full((count, *shape), torch.nan) for shape in shapes]
    cursors = torch.arange(ring_length, dtype=torch.int32, device=pool.device)[:, None].unbind()
    outs = []
    for token, inputs in enumerate(zip(*(arguments[name].split(1) for name in TOKENS), strict=True)):
        step = dict(zip(TOKENS, inputs, strict=True)) | fixed
        if ring_length:
            forced = torch.ones_like(cursors[0]) if token == tokens - 1 else None
            step["ring"] = Ring(*buffers, cursors[token % ring_length], forced)
        outs.append(run("gdn.buffered" if ring_length else "gdn.decode", provider, step))
    return torch.cat(outs).cpu()


@providers
def test_buffered_decode_through_flushes_is_the_recurrence(device, provider):
    arguments = cases.prefill(Maker(device, torch.float32), lengths=(11,), **LAYER)
    right = on_host(arguments)
    distance(decode_all(arguments, provider, 4), reference.prefill(**right), TOLERANCE[torch.float32])
    distance(arguments["pool"].cpu(), right["pool"], TOLERANCE[torch.float32])


def test_due_tokens_go_first_and_none_is_lost(device):
    """A ring of two leaves every other row due, some in a second stretch of 128, and one of them is padding."""
    slots = tuple(-1 if token == 4 else token for token in range(131))
    batch = case(cases.buffered, torch.float32, slots=slots, ring=2, heads=(1, 1), sizes=(16, 8))
    assert compare(OPS["gdn.buffered"], batch, OPS["gdn.buffered"].triton, device) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("ring", [0, 16])
def test_heads_that_share_a_history_never_race(device, ring):
    """Whichever of a group's programs comes last, a thousand steps from one state all give the same bits."""
    arguments = cases.step(Maker(device, torch.bfloat16), slots=(2, 0, 1), ring=ring, **QWEN)
    before = {name: arguments[name].clone() for name in ("pool", "conv_pool")}

    def step():
        for name, values in before.items():
            arguments[name].copy_(values)
        return torch.cat([run("gdn.step", "triton", arguments).flatten(), arguments["conv_pool"].flatten()])

    first = step()
    assert all(torch.equal(step(), first) for _ in range(1000))


@providers
def test_prefill_of_values_that_outgrow_float16_s_range_midway(device, provider):
    """Each stretch is compared on its own, so that the large values do not hide an error in the small ones."""
    arguments = cases.prefill(Maker(device, torch.bfloat16), lengths=(128,), **LAYER)
    arguments["v"][64:] *= 1e9
    right = on_host(arguments)
    got, want = run("gdn.prefill", provider, arguments).cpu(), reference.prefill(**right)
    for tokens in slice(0, 64), slice(64, 128):
        distance(got[tokens], want[tokens], TOLERANCE[torch.bfloat16])
    distance(arguments["pool"].cpu(), right["pool"], TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_no_drift_in_100_000_steps(device):
    def build():
        arguments = cases.prefill(Maker(device, torch.bfloat16), lengths=(100_000,), heads=(1, 2), sizes=(128, 128))
        arguments["bias"][0] = -12  # a head that all but never forgets
        return arguments

    right = on_host(build())
    right["pool"] = right["pool"].double()
    reference.prefill(**right)
    for ring_length in 0, 16:
        decode_all(arguments := build(), "triton", ring_length)
        errors = (arguments["pool"][1].cpu() - right["pool"][1]).norm(dim=(1, 2)) / right["pool"][1].norm(dim=(1, 2))
        print(f"relative error by head, with a ring of {ring_length}:", errors.tolist())
        assert errors.max() < 1e-4


@providers
def test_chain_windows_that_overlap_in_memory(device, provider):
    """SGLang keeps a chain's windows as one sliding row for each channel."""
    arguments = conv_cases.verify(Maker(device, torch.float32), slots=(1, 0), tree=False, channels=8)
    right = on_host(arguments)
    OPS["conv.verify"].reference(**right)
    arguments["scratch"] = torch.full((3, 8, 8), torch.nan, device=device).unfold(2, 3, 1).transpose(1, 2)
    run("conv.verify", provider, arguments)
    assert torch.equal(arguments["scratch"][1:].cpu(), right["scratch"][1:])


@pytest.mark.parametrize(("skipped", "gap"), [(1, 8), (0, 3)], ids=["first token", "later tokens"])
def test_prefill_of_values_that_do_not_start_on_16_bytes(device, skipped, gap):
    arguments = cases.prefill(Maker(device, torch.float16), lengths=(5, 20), heads=(1, 2), sizes=(32, 32))
    right, v = OPS["gdn.prefill"].reference(**on_host(arguments)), arguments["v"]
    moved = v.new_zeros(len(v), 64 + gap)[:, skipped : skipped + 64].unflatten(1, (2, 32)).copy_(v)
    distance(run("gdn.prefill", "triton", arguments | {"v": moved}).cpu(), right, TOLERANCE[torch.float16])


def test_a_transposed_pool_and_too_few_slots_are_refused(device):
    arguments = cases.decode(Maker(device, torch.float32), slots=(0,), heads=(1, 1), sizes=(16, 16))
    with pytest.raises(ValueError, match="must be contiguous"):
        run("gdn.decode", "triton", arguments | {"pool": arguments["pool"].mT})
    with pytest.raises(ValueError, match="needs as many slots"):
        run("gdn.decode", "triton", arguments | {"slots": arguments["slots"][:0]})


def spread(x):
    """The same values, with the last row past element 2^31."""
    pitch = (2**31 // (len(x) - 1) // 16 + 1) * 16
    far = x.new_empty((len(x) - 1) * pitch + x[0].numel()).as_strided(x.shape, (pitch, *x[0].contiguous().stride()))
    return far.copy_(x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "build", "sizes", "far"),
    [
        ("gdn.decode", cases.decode, {"slots": (0, 3, 1), **QWEN}, ("pool", "v")),
        ("gdn.buffered", cases.buffered, {"slots": (3, 0, 1), "ring": 16, **QWEN}, ("pool", "k")),
        ("gdn.step", cases.step, {"slots": (0, 3, 1), **QWEN}, ("pool", "conv_pool", "qkvz")),
        ("gdn.verify", cases.verify, {"slots": (3, 0), "tree": True, **QWEN}, ("scratch", "q")),
        ("gdn.prefill", cases.prefill, {"lengths": (3, 70), **QWEN}, ("pool", "k", "v")),
        ("conv.decode", conv_cases.decode, {"slots": (0, 3, 1), "channels": 256}, ("pool", "x")),
        ("conv.prefill", conv_cases.prefill, {"lengths": (3, 70), "channels": 256}, ("pool", "x")),
    ],
)
def test_offsets_past_32_bits(device, name, build, sizes, far):
    """One tensor at a time, as each takes gigabytes."""
    sizes = sizes | {"kept": torch.bfloat16}
    for key in far:
        near, moved = (build(Maker(device, torch.bfloat16), **sizes) for _ in range(2))
        if "pool" in key and name != "gdn.prefill" and name != "conv.prefill":
            moved[key], near[key] = moved[key][:4], near[key][:4]  # so that the last slot is one in use
        moved[key] = spread(moved[key])
        distance(run(name, "triton", moved).cpu(), run(name, "triton", near).cpu(), 0)
        distance(moved[key].cpu(), near[key].cpu(), 0)
        del moved
        torch.cuda.empty_cache()


@providers
@pytest.mark.parametrize(("dtype", "kept"), [(torch.float32, torch.float16), (torch.float16, torch.bfloat16)])
def test_the_self_check_accepts_a_state_coarser_than_the_model(device, provider, dtype, kept):
    layer = GatedDelta(dtype, heads=(1, 2), sizes=(32, 32), conv_width=4, state_dtype=kept)
    for op in (op for op in OPS.values() if op.family == "gdn"):
        assert max(compare(op, shaped, getattr(op, provider), device) for shaped in op.checked_cases([layer])) < 1


@pytest.mark.full
@pytest.mark.parametrize(("value_heads", "chunk"), [(16, 16), (48, 16), (32, 32)])
def test_prefill_in_float16_passes_the_self_check_of_real_models_with_room_to_spare(device, value_heads, chunk):
    op, layer = OPS["gdn.prefill"], GatedDelta(torch.float16, heads=(16, value_heads), sizes=(128, 128), conv_width=4)
    with tiles.trying({"gdn.prefill:strips": {"CHUNK": chunk, "ROWS": 64}}):
        assert max(compare(op, shaped, op.triton, device) for shaped in op.checked_cases([layer])) < 0.75
