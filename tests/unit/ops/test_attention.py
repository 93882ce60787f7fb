"""What the declared cases of attention cannot show: sizes, copies, memory, and refusals."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sglang_xpu.ops.attention import fallback, reference
from sglang_xpu.ops.attention.kernels import dispatch
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.comparison import TOLERANCE, distance
from sglang_xpu.ops.dit import reference as unfused
from sglang_xpu.ops.dit.kernels import dispatch as fused
from tests.harness import DEVICE


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def agree(got, want):
    distance(got.cpu(), want.cpu(), TOLERANCE[want.dtype])


def on_host(*tensors):
    return [tensor.cpu() for tensor in tensors]


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def test_many_queries_on_few_keys():
    q, k, v = normal(1, 4096, 1, 64), normal(1, 77, 1, 64), normal(1, 77, 1, 64)
    agree(dispatch.dense(q, k, v, 0.2, False), reference.dense(*on_host(q, k, v), 0.2, False))


@given(st.lists(st.sampled_from([0, 0, 1, 63, 64, 127, 128, 129, 200]), min_size=1, max_size=5), st.booleans())
def test_any_packing(lengths, causal):
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    q, k, v = normal(sum(lengths), 3, 1, 32).unbind(1)
    want = reference.packed(*on_host(q, k, v), bounds, None, 0.3, causal)
    agree(dispatch.packed(q, k, v, bounds.to(DEVICE), None, 0.3, causal), want)


def test_a_sequence_of_nan_does_not_reach_its_neighbours():
    """H3 pads with rows that nothing has defined."""
    qkv, bounds = normal(100, 3, 2, 72), torch.tensor([0, 30, 60, 100], dtype=torch.int32, device=DEVICE)
    want = dispatch.packed(*qkv.unbind(1), bounds, None, 0.1, False)
    qkv[30:60] = torch.nan
    got = dispatch.packed(*qkv.unbind(1), bounds, None, 0.1, False)
    assert torch.equal(got[:30], want[:30]) and torch.equal(got[60:], want[60:])


@pytest.mark.parametrize("shape, dim", [((50, 3, 4, 128), 1), ((50, 4, 3, 128), 2), ((3, 50, 4, 33), 0)])
def test_views_reach_the_kernel_uncopied(shape, dim):
    views, launches = normal(*shape).unbind(dim), []
    with launch.intercept(launches.append):
        dispatch.packed(*views, torch.tensor([0, 50, 50], dtype=torch.int32, device=DEVICE), None, 0.1, False)
    [only] = launches
    assert [x.data_ptr() for x in only.args[:3]] == [x.data_ptr() for x in views]


def test_other_lengths_take_the_same_binary():
    launches = []
    with launch.intercept(launches.append):
        for batch, queries, keys in ((1, 1, 16), (2, 33, 1), (3, 256, 77)):
            q, k = (normal(batch, 2, tokens, 64).transpose(1, 2) for tokens in (queries, keys))
            dispatch.dense(q, k, k, 0.1, False)
    assert len({each.binding for each in launches}) == 1


@pytest.mark.parametrize("chunk", [dispatch.chunk, fallback.chunk])
def test_no_tensor_holds_all_the_scores(chunk):
    tokens = 1 << 15
    q = torch.empty(1, tokens, 2, 64, dtype=torch.bfloat16, device="meta")
    with launch.intercept(lambda _: None), LargestTensor() as largest:
        chunk(q, q, q, 0.1, True)
    assert q.nbytes <= largest.bytes <= (q.nbytes if chunk is dispatch.chunk else 4 * fallback.SCORES_AT_ONCE)


def test_the_fallback_joins_its_steps(monkeypatch):
    monkeypatch.setattr(fallback, "SCORES_AT_ONCE", 500)
    q, k, v = normal(1, 30, 4, 32), normal(1, 17, 2, 32), normal(1, 17, 2, 32)
    wanted = reference.chunk(*on_host(q, k, v), 0.3, True)
    for got, want in zip(fallback.chunk(q, k, v, 0.3, True), wanted, strict=True):
        distance(got.cpu(), want, TOLERANCE[torch.float16])


@pytest.mark.parametrize(
    "q, k, dtype, cause",
    [
        ((1, 4, 3, 32), (1, 4, 2, 32), torch.float16, "do not fit"),
        ((2, 4, 2, 32), (1, 4, 2, 32), torch.float16, "do not fit"),
        ((1, 4, 1, 512), (1, 4, 1, 512), torch.float16, "up to 256"),
        ((1, 4, 1, 32), (1, 4, 1, 32), torch.float32, "16-bit"),
    ],
)
def test_what_the_kernel_cannot_take_is_refused(q, k, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        dispatch.dense(normal(*q, dtype=dtype), normal(*k, dtype=dtype), normal(*k, dtype=dtype), 0.1, False)


@pytest.mark.gpu
def test_memory_beyond_the_output_is_linear():
    def extra(tokens):
        q, k, v = normal(1, tokens, 3, 2, 128).unbind(2)
        torch.cuda.reset_peak_memory_stats()
        out = dispatch.chunk(q, k, v, 0.1, False)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), out[0].nbytes

    (small, _), (large, output) = extra(8192), extra(32768)
    assert large <= 4 * small and large < output / 20


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["descriptors", "pointers"])
def test_attention_past_two_billion_elements(offset):
    """Both within one sequence and at the start of a later one."""
    rows, split = 180_000, 179_000
    whole = torch.empty(rows, 12_288, dtype=torch.bfloat16, device=DEVICE)
    qkv = whole[:, offset : offset + 384].normal_().unflatten(1, (3, 1, 128))
    qkv[-2000:, 1] *= 2  # so that the far keys are the ones that count
    q, k, v = qkv.unbind(1)
    got = dispatch.packed(q, k, v, torch.tensor([0, split, rows], dtype=torch.int32, device=DEVICE), None, 0.2, False)
    for keys in (slice(0, split), slice(split, rows)):
        want = reference.dense(*on_host(q[None, keys][:, -20:], k[None, keys], v[None, keys]), 0.2, False)
        agree(got[keys][-20:], want[0])


@pytest.mark.gpu
def test_fusions_past_two_billion_elements():
    rows, width = 180_000, 12_288
    x, table = normal(rows, width, dtype=torch.bfloat16), normal(3, width, dtype=torch.bfloat16)
    index, cos_sin = torch.arange(rows, device=DEVICE) % 3, normal(rows, 96, dtype=torch.bfloat16)

    def steps(code, x, index, cos_sin):
        yield code.norm_modulate(x, table[0], 1e-5, table, table, index, False)[-4:]
        yield code.gated_residual(x, table, x, index, False)[-4:]
        yield code.silu_mul(x, False)[-4:]
        code.qk_norm_rope(*x.view(len(x), 2, -1, 128).unbind(1), table[0, :128], table[1, :128], cos_sin, 1e-5)
        yield x[-4:]

    wanted = steps(unfused, x[-4:].clone(), index[-4:], cos_sin[-4:])
    for got, want in zip(steps(fused, x, index, cos_sin), wanted, strict=True):
        agree(got, want)
