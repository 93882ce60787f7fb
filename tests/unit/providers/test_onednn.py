"""oneDNN's int4 matmul, as the simulator imitates it: when it serves, and that it reads our weights."""

import pytest
import torch

from sglang_xpu import device as devices
from sglang_xpu import ops, providers
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.cases import Maker, case
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.comparison import Mismatch
from sglang_xpu.ops.matmul import cases
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.providers import onednn
from sglang_xpu.providers.selfcheck import trial
from sglang_xpu.weights.codecs.int4 import Int4

pytestmark = pytest.mark.simulator

OP, INT4 = ops.declared()[onednn.OP], Int4(128)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(providers.registry(), "rejected", {})
    monkeypatch.setattr(providers.registry(), "preferred", {})
    devices.replan()
    yield
    invariance.want(False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", [INT4, Int4(), Int4(64, zeros=True, ordered=True)], ids=str)
def test_it_agrees_with_the_reference(form, dtype, device):
    each = case(cases.build, dtype, rows=3, outputs=24, columns=256, form=form, bias=True, gap=1)
    assert compare(OP, each, onednn.linear, device) <= 1


def test_it_refuses_to_run_just_what_it_declines(device):
    for each in OP.edge_cases:
        arguments = each.build(Maker(device, each.dtype))
        if onednn.declines(each):
            with pytest.raises(RuntimeError, match="oneDNN's int4 matmul needs"):
                onednn.linear(**arguments)
        else:
            assert onednn.linear(**arguments).isfinite().all()


@pytest.mark.parametrize(
    ("layer", "provider", "why"),
    [
        (QuantMatmul(torch.float16, 64, 4096, INT4), "onednn", "the default"),
        (QuantMatmul(torch.float32, 64, 4096, INT4), "triton", "only 16-bit inputs"),
        (QuantMatmul(torch.float16, 64, 2880, INT4), "triton", "whole groups"),
        (QuantMatmul(torch.float16, 64, 4096, Int4(32)), "triton", "groups of 64"),
    ],
)
def test_it_is_the_default_for_the_layers_that_it_takes(layer, provider, why):
    providers.fit(OP.name, (layer,))
    assert providers.choice(OP.name).provider == provider and why in providers.choice(OP.name).why


def checks(layer, run=onednn.linear):
    return list(trial.entries(OP, onednn.NAME, run, (layer,), edges=False))


@pytest.mark.parametrize("place", [(0, 0), (-1, -1), (1000, 200)], ids=str)
@pytest.mark.parametrize("error", [1.0, -1.0, torch.nan])
def test_the_self_check_sees_one_wrong_result_of_a_long_prefill(place, error, device):
    def wrong(x, weight):
        out = onednn.linear(x, weight)
        out[place] += error
        return out

    layer = QuantMatmul(torch.bfloat16, 300, 128, Int4(64, zeros=True, ordered=True), bias=True)
    (op, _, right, longest), spoilt = checks(layer)[-1], checks(layer, wrong)[-1].run
    assert compare(op, longest, right, device) <= 1
    with pytest.raises(Mismatch):
        compare(op, longest, spoilt, device)


def test_the_self_check_of_the_largest_head_is_small_on_the_cpu():
    layer, shapes = QuantMatmul(torch.bfloat16, 262144, 5376, INT4), []

    def note(x, weight):
        shapes.append((len(x), weight.outputs, weight.columns))
        raise NotImplementedError

    for entry in checks(layer, note):
        with pytest.raises(NotImplementedError):
            entry.run(**entry.case.build(make := Maker("meta", layer.dtype)))
        assert sum(tensor.nbytes for tensor in make.made) < 1 << 20
    assert {shape[1:] for shape in shapes} == {(262144, 5376)} and max(shapes)[0] * 262144 * 2 == 128 << 20


def test_ours_serves_once_it_has_measured_faster():
    providers.prefer(OP.name, "triton")
    assert providers.choice(OP.name).provider == "triton"


def test_ours_serves_deterministic_inference():
    invariance.want(True)
    assert providers.choice(OP.name).provider == "triton"
