"""What the cases of the fused ops cannot show."""

import pytest
import torch

from sglang_xpu import ops
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.fused import cases
from sglang_xpu.ops.fused.spec import FusedQkv, FusedSwiglu, Projection
from sglang_xpu.weights.codecs.int4 import Int4
from tests.harness import rig


def layer(name, codec, dtype):
    out_proj = Projection.of(128, (128,), codec, rank=8)
    if name == "qkv":
        return FusedQkv(dtype, 128, 0.0, out_proj, 1, Projection.of(128, (32, 32, 32), codec, rank=8), 32, 32)
    return FusedSwiglu(dtype, 128, 0.0, out_proj, 1, Projection.of(128, (96, 96), codec, rank=8))


def with_a_large_update(make, spec, tokens, ranks):
    """The output projection's update is 2,000 times the rest of the row, and the norm's gain is about 16."""
    given = cases.build(make, spec, tokens, ranks)
    x, out_proj, residual, _ = given["pending"]
    x *= 2**-6
    residual *= 2**-6
    out_proj.a.mul_(2**6)
    out_proj.b.mul_(2**6 * 1.375)
    given["norm"].weight.mul_(2**5)
    return given | {"norm": given["norm"]._replace(eps=1e-6)}


def launches(name, arguments):
    found = []
    with launch.intercept(found.append):
        ops.declared()[f"fused.{name}"].triton(**arguments)
    return found


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("codec", "tokens"), [(None, 2), (Int4(128), 1), (Int4(128), 2)], ids=str)
@pytest.mark.parametrize("name", ["qkv", "swiglu"])
def test_a_large_update_is_finite_as_it_is_unfused(name, codec, tokens, dtype, device):
    op, large = (
        ops.declared()[f"fused.{name}"],
        cases.case(layer(name, codec, dtype), tokens, (8,), with_a_large_update),
    )
    assert all(result.isfinite().all() for result in op.reference(**large.build(Maker("cpu", dtype))))
    assert compare(op, large, op.triton, device) <= 1


@pytest.mark.parametrize(("dtype", "owners"), [(torch.float16, 1), (torch.bfloat16, 8)], ids=str)
def test_float16_takes_no_more_launches_and_bfloat16_still_shares_a_row(dtype, owners):
    shrink, norm, rope = launches("qkv", cases.build(Maker("meta", dtype), layer("qkv", None, dtype), 1, (8,)))
    assert [each.kernel.name for each in (shrink, norm, rope)] == ["fused_shrink", "fused_norm", "fused_rope"]
    assert norm.constants["OWNERS"] == owners


def test_another_provider_s_matmul_keeps_every_other_fusion():
    op, spec, segments = ops.declared()["fused.swiglu"], layer("swiglu", Int4(128), torch.float32), []

    def matmul(x, segment):
        segments.append(segment.outputs)
        return ops.declared()["quant.int4"].torch(x, segment)

    assert (
        compare(
            op, cases.case(spec, 2, (8,)), lambda **given: op.triton(**cases.with_matmul(given, matmul)), rig.DEVICE
        )
        <= 1
    )
    assert segments == [128, 192]
    found = launches("swiglu", cases.with_matmul(cases.build(Maker(rig.DEVICE, spec.dtype), spec, 2, (8,)), matmul))
    assert [each.kernel.name for each in found] == ["fused_shrink", "fused_norm", "fused_swiglu"]
