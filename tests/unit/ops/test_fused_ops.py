"""What the cases of the fused ops cannot show."""

import pytest
import torch

from sglang_xpu import ops
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.cases import Maker, case
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.fused import cases
from sglang_xpu.ops.fused.spec import Projection
from sglang_xpu.weights.codecs.int4 import Int4


def with_a_large_update(make, name, form, tokens):
    """The update of the layer before the norm is 2,000 times the rest of the row, and the norm's gain is about 16."""
    layers = {"before": Projection(128, form, rank=8), "after": Projection(96, form, rank=8)}
    heads = {"heads": (1, 1)} if name == "qkv" else {}
    given = cases.BUILDS[name](make, tokens=tokens, width=128, ranks=(8,), **layers, **heads)
    given["x"] *= 2**-6
    given["residual"] *= 2**-6
    given["before"].a.mul_(2**6)
    given["before"].b.mul_(2**6 * 1.375)
    given["gain"].weight.mul_(2**5)
    return given | {"gain": given["gain"]._replace(eps=1e-6)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("form", "tokens"), [(None, 2), (Int4(128), 1), (Int4(128), 2)], ids=str)
@pytest.mark.parametrize("name", ["qkv", "swiglu"])
def test_a_large_update_is_finite_as_it_is_unfused(name, form, tokens, dtype, device):
    op, large = ops.declared()[f"fused.{name}"], case(with_a_large_update, dtype, name=name, form=form, tokens=tokens)
    assert all(result.isfinite().all() for result in op.reference(**large.build(Maker("cpu", dtype))))
    assert compare(op, large, op.triton, device) <= 1


def test_float16_takes_no_more_launches_and_bfloat16_still_shares_a_row():
    def launches(dtype):
        found = []
        with launch.intercept(found.append):
            ops.declared()["fused.qkv"].triton(**with_a_large_update(Maker("meta", dtype), "qkv", None, 1))
        return {each.kernel.name: each.constants.get("OWNERS") for each in found}

    assert launches(torch.float16) == {"fused_shrink": None, "fused_norm": 1, "fused_rope": 1}
    assert launches(torch.bfloat16) == {"fused_shrink": None, "fused_norm": 8, "fused_rope": 8}
