"""Two launches share a compile exactly when Triton would give them one binary."""

import pytest
import torch
import triton.language as tl

from tests.intel import planted
from tools.intel.source import Modules
from tools.intel.variant import specialise

X = torch.empty(64, device="meta")


def variant(x=X, steps=3, **changes):
    return specialise(planted.square.jit, (x, X, steps), {"SIZE": 16, "HOW": "twice"} | changes)[0]


@pytest.mark.parametrize("change", [{"steps": 1}, {"steps": 32}, {"x": X[4:]}])
def test_what_triton_ignores_makes_no_new_variant(change):
    assert variant(**change) == variant()


@pytest.mark.parametrize("change", [{"x": X[1:]}, {"x": X.half()}, {"SIZE": 32}, {"num_warps": 8}])
def test_alignment_types_constants_and_options_do(change):
    assert variant(**change) != variant()


def test_a_constant_that_only_a_helper_reads_is_part_of_the_source(monkeypatch):
    before = Modules().add(planted.square.jit.fn)
    monkeypatch.setattr(planted, "TWO", tl.constexpr(2.5))
    assert Modules().add(planted.square.jit.fn) != before
