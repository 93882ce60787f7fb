"""Every declared op against its reference."""

import dataclasses

import pytest

from sglang_xpu import device as devices
from sglang_xpu import ops
from sglang_xpu.ops.core import launch
from sglang_xpu.ops.core.compare import compare
from sglang_xpu.ops.core.comparison import Mismatch
from sglang_xpu.weights.gguf import blocks

MODELS = ops.examples()
OPS = list(ops.declared().values())
EDGES = [pytest.param(op, case, id=f"{op.name} {case.name}") for op in OPS for case in op.edge_cases]
EDGES += [
    pytest.param(op, case, id=f"{op.name} {case.name}", marks=pytest.mark.full)
    for op in OPS
    for case in op.cases.more_edge_cases
]
EACH_OP = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def tiles_of(gpu_family, op):
    """This device, planned for as one of `gpu_family`."""
    imagined = devices.FAMILIES[gpu_family]
    if reason := op.declines(imagined):
        pytest.skip(reason)
    return devices.assume(dataclasses.replace(imagined, kind=devices.current().kind))


@pytest.mark.parametrize(("op", "case"), EDGES)
def test_the_kernels_agree_with_the_reference(op, case, device):
    assert compare(op, case, op.triton, device) <= 1


@pytest.mark.parametrize(("op", "case"), EDGES)
def test_the_fallback_agrees_with_the_reference(op, case, device):
    assert compare(op, case, op.torch, device) <= 1


@pytest.mark.full
@pytest.mark.parametrize("gpu_family", devices.FAMILIES)
@pytest.mark.parametrize(("op", "case"), EDGES)
def test_every_gpu_family_s_tiles_give_the_right_values(op, case, gpu_family, device):
    with tiles_of(gpu_family, op):
        assert compare(op, case, op.triton, device) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_family", devices.FAMILIES)
@pytest.mark.parametrize(
    ("op", "model"),
    [
        pytest.param(op, model, id=f"{op.name} {model}")
        for op in OPS
        for model in MODELS
        if op.checked_cases(MODELS[model])
    ],
)
def test_real_models_shapes(op, model, gpu_family, device):
    with tiles_of(gpu_family, op):
        for case in op.checked_cases(MODELS[model]):
            compare(op, case, op.triton, device)  # compiles, through Triton's own launch
            assert compare(op, case, op.triton, device) <= 1


@EACH_OP
def test_a_kernel_that_never_runs_is_caught(op, device):
    dropped = []
    with launch.intercept(dropped.append), pytest.raises(Mismatch):
        for case in op.edge_cases:
            compare(op, case, op.triton, device)
    assert dropped


@EACH_OP
def test_a_real_model_uses_each_op(op):
    """The example models have only two of the formats that GGUF files hold."""
    in_gguf_files = {f"quant.{each.codec.name}" for each in blocks.TYPES.values()}
    assert op.name in in_gguf_files or any(map(op.checked_cases, MODELS.values()))
